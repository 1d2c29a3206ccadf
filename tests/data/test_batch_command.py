"""`dalsegno batch` against what a callback saw in training."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from composer import Callback

from dalsegno.commands.batch_rows import describe_batch
from llm.errors import UserError
from llm.stores import open_store
from tests.checkpoint.test_stored_examples import EXAMPLES
from tests.data.stored import stored_rows
from tests.harness import ROOT, Launch, assert_identical, command, prepare, train_rank
from tests.hooks import Poison, rank, stop_after


class RecordBatches(Callback):
    """Appends each rank's sequences of each step to a file, so that steps which were rolled back stay in it."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)

    def batch_start(self, state, logger):
        rows = zip(state.batch["input_ids"].tolist(), state.batch["lengths"].tolist(), strict=True)
        line = [int(state.timestamp.batch) + 1, [token_ids[:length] for token_ids, length in rows]]
        with open(self.folder / f"{rank()}.jsonl", "a") as file:
            print(json.dumps(line), file=file)

    def in_order(self):
        """Return (step, global batch) for each step that was begun."""
        by_rank = [map(json.loads, path.read_text().splitlines()) for path in sorted(self.folder.glob("*.jsonl"))]
        return [(lines[0][0], [row for _, rows in lines for row in rows]) for lines in zip(*by_rank, strict=True)]


def tokens_at(run, step, *arguments):
    return [row["tokens"] for row in describe_batch(str(run), step, *arguments)["rows"]]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def numbered_rows(name, numbers):
    return "".join(f"{name} row {number:07}\n" for number in numbers)


@pytest.fixture
def staged(tmp_path):
    """Three steps of one source, and then two sources at twice the length."""
    for name in ("web", "art"):
        (tmp_path / f"{name}.txt").write_text(numbered_rows(name, range(200)))
        prepare([tmp_path / f"{name}.txt"], tmp_path / name, eos=False, shard_size=1000)
    sources = f"{{web: {{path: {tmp_path / 'web'}, weight: 1}}, art: {{path: {tmp_path / 'art'}, weight: 0}}}}"
    long = "{name: long, max_seq_len: 32, global_train_batch_size: 4, weights: {web: 1, art: 1}}"
    return (
        f"data={{sources: {sources}, num_canonical_nodes: 2, shuffle_block_size: 8}}",
        f"stages=[{{name: short, duration: 3ba}}, {long}]",
        "callbacks.nan_guard={max_skips: 2, extra_batches: 1}",
        "max_duration=7ba",
        "save_num_checkpoints_to_keep=-1",
    )


def test_it_equals_training_across_a_stage_boundary_a_rollback_and_a_branch(new_run, staged, tmp_path):
    seen = RecordBatches(tmp_path / "seen")
    # Steps 3 and 4, one on each side of the boundary, are not finite.
    run = new_run(*staged).train(ranks=2, hooks=[seen, Poison({24, 36})])
    batches = seen.in_order()
    assert [step for step, _ in batches] == [1, 2, 3, 4, 3, 4, 5, 6, 7]
    before = contents(run.folder)
    for step, rows in dict(batches).items():
        assert tokens_at(run.folder, step) == rows
    for step, rows in batches[:4]:
        assert tokens_at(run.folder, step, 1) == rows
    assert [(len(rows), len(rows[0])) for _, rows in batches[4:6]] == [(12, 16), (4, 32)]
    lines = [line for _, rows in batches for row in rows for line in bytes(row).splitlines()]
    assert len(set(lines)) == len(lines)

    for row in describe_batch(str(run.folder), 5)["rows"]:
        assert row["text"] == numbered_rows(row["source"], [piece["row"] for piece in row["pieces"]])
        assert row["row"] == row["pieces"][0]["row"]
    assert contents(run.folder) == before

    # Step 2 was saved before the rollback. A branch from it knows of that all the same, also on another mixture.
    branch = (*staged, f"load_path={run.folder}/checkpoints/step-2")
    assert_identical(new_run(*branch).train(ranks=2), run)
    other = RecordBatches(tmp_path / "other")
    stages = "stages=[{name: short, duration: 2ba}, {name: cool, weights: {web: 3, art: 1}}]"
    cooled = new_run(*branch, stages).train(hooks=[other])
    for step, rows in [*batches[:2], *other.in_order()]:
        assert tokens_at(cooled.folder, step) == rows
    ruled_out = {line for _, rows in batches[2:4] for row in rows for line in bytes(row).splitlines()}
    assert not ruled_out & {bytes(row).strip() for step in range(3, 18) for row in tokens_at(cooled.folder, step)}


def test_it_shows_the_future_of_a_remote_run_on_raw_files_without_torch(new_run, corpus, tmp_path, url):
    shutil.copy(corpus, raw := tmp_path / "raw.jsonl")
    masks = "target_mask_left: 46, target_mask_individual: 256, squash_mask_left: true"
    run = new_run(f"data={{path: {raw}, prepare: {{tokenizer: bytes}}, {masks}}}", url=url)
    run.train(hooks=stop_after(2), code=75)
    future = tokens_at(url, 6)
    seen = RecordBatches(tmp_path / "seen")
    run.train(hooks=[seen])
    assert dict(seen.in_order())[6] == future

    shutil.rmtree(tmp_path / "cache/data")  # as on another machine
    arguments = [sys.executable, "-X", "importtime", "-m", "dalsegno", "batch", url, "--step", "6", "--json"]
    process = subprocess.run(arguments, capture_output=True, text=True, cwd=ROOT, check=True)
    assert [row["tokens"] for row in json.loads(process.stdout)["rows"]] == future
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "composer", "streaming"}

    raw.write_text(raw.read_text().replace("cat", "cow"))
    assert len(tokens_at(url, 1_000_000)) == 12  # from the cache
    shutil.rmtree(tmp_path / "cache/data")
    with pytest.raises(UserError, match="does not hold the data that the run had as the source main"):
        tokens_at(url, 6)
    with pytest.raises(UserError, match="No attempt 3 has trained"):
        tokens_at(url, 6, 3)
    with pytest.raises(UserError, match="There is no run at"):
        tokens_at(tmp_path, 1)


def test_a_run_of_release_1_keeps_its_rows_when_it_gains_a_stage(tmp_path):
    run = shutil.copytree(EXAMPLES / "run", tmp_path / "run")
    moved = [str(EXAMPLES / "shards")]
    expected = {step: tokens_at(run, step, None, moved) for step in (1, 3, 4)}
    assert all(row in stored_rows(EXAMPLES / "shards/train") for row in expected[1])
    assert "0. main, row " in command("batch", run, "--step", 3, "--data", *moved).stdout

    seen = RecordBatches(tmp_path / "seen")
    stages = "stages=[{name: main, duration: 4ba}, {name: small, global_train_batch_size: 2}]"
    settings = [str(run / "config.yaml"), f"save_folder={run}", f"data.path={moved[0]}", "max_duration=6ba", stages]
    Launch(tmp_path, train_rank, (settings, [seen])).expect()
    batches = dict(seen.in_order())
    assert (batches[3], batches[4]) == (expected[3], expected[4])
    assert all(tokens_at(run, step) == rows for step, rows in (batches | expected).items())
    assert tokens_at(run, 1, 1) == expected[1]
    assert open_store(run).read_json("stream.json")["segments"][0]["order_version"] == 1


def test_rows_that_are_appended_are_taken_up_on_resume_also_by_a_run_of_release_1(tmp_path):
    run = shutil.copytree(EXAMPLES / "run", tmp_path / "run")
    data = shutil.copytree(EXAMPLES / "shards", tmp_path / "data")
    old_rows = stored_rows(data / "train")
    past = [tokens_at(run, step, None, [str(data)]) for step in (1, 2)]
    (tmp_path / "more.txt").write_text(numbered_rows("new", range(6)))
    command("prepare", tmp_path / "more.txt", "--out", data, "--append")
    rows = stored_rows(data / "train")
    assert len(rows) > len(old_rows)

    settings = [str(run / "config.yaml"), f"save_folder={run}", f"data.path={data}", "max_duration=3ba"]
    launch = Launch(tmp_path, train_rank, (settings, []))
    launch.expect()
    assert f"The source main has grown by {len(rows) - len(old_rows)} rows" in launch.output
    assert [tokens_at(run, step) for step in (1, 2)] == past
    read = [row for step in range(1, 30) for row in describe_batch(str(run), step)["rows"]]
    first_pass = [row["row"] for row in read if row["pass"] == 1]
    assert sorted(first_pass) == list(range(len(rows)))
