"""Real runs in stages: killed around their boundaries, edited on resume, and branched into a cool-down."""

import json
import math
import re
import shlex
import shutil

import pytest
import torch
import torch.nn.functional as F
from composer import Callback

from dalsegno.config.load import load_config
from dalsegno.models.exporting import export
from dalsegno.models.loaded import load_model
from llm.config.rope import YarnScaling
from llm.model.transformer import Transformer
from tests.checkpoint.test_stored_examples import EXAMPLES, EXPECTED
from tests.harness import ADAM, FSDP, TENSOR, Launch, Run, assert_close, assert_identical, prepare, train_rank
from tests.hooks import At, Poison, RecordRows, kill, stop_after, terminate

RAMP = "{name: ramp, duration: 3ba, global_train_batch_size: 4}"
MIX = "{name: mix, duration: 3ba, global_train_batch_size: 8, weights: {words: 1, digits: 1}}"
LONG = (
    "{name: long, max_seq_len: 32, global_train_batch_size: 4, rope_theta: 50, rope_scaling: {name: yarn, factor: 2}}"
)
THREE_STAGES = (f"stages=[{RAMP}, {MIX}, {LONG}]", "max_duration=9ba", "device_train_microbatch_size=2")
COOLDOWN = "{name: cooldown, weights: {words: 1, digits: 3}}"


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    lines = [json.dumps({"text": str(7**power)}) for power in range(20, 70)]
    (folder / "in.jsonl").write_text("\n".join(lines))
    prepare([folder / "in.jsonl"], folder / "data", shard_size=1000)
    return folder / "data"


@pytest.fixture(scope="module")
def sources(dataset, digits):
    return f"data={{sources: {{words: {{path: {dataset}, weight: 7}}, digits: {{path: {digits}, weight: 3}}}}}}"


class RecordBatches(Callback):
    """Stores each step's batch on one rank, and the shapes of the microbatches in training and in validation."""

    def __init__(self, folder):
        self.folder = folder

    def batch_start(self, state, logger):
        torch.save(state.batch, self.folder / f"batch-{int(state.timestamp.batch) + 1}.pt")

    def before_forward(self, state, logger):
        self._note("train", int(state.timestamp.batch) + 1, state)

    def eval_before_forward(self, state, logger):
        self._note("eval", int(state.timestamp.batch), state)

    def _note(self, kind, step, state):
        with (self.folder / f"{kind}-{step}").open("a") as file:
            print(*state.batch["input_ids"].shape, sep="x", file=file)

    def shapes(self, kind, step):
        return (self.folder / f"{kind}-{step}").read_text().split()


@pytest.fixture(scope="module")
def staged(dataset, sources, tmp_path_factory):
    """The three stages under SGD without dropout, on one rank, keeping only the newest periodic checkpoint."""
    folder = tmp_path_factory.mktemp("staged")
    sampling = "callbacks.sampling={interval: 6ba, num_samples: 1}"
    run = Run(folder, dataset, (sources, *THREE_STAGES, "save_num_checkpoints_to_keep=1"))
    run.rows = RecordRows(folder)
    run.batches = RecordBatches(folder)
    return run.train(sampling, hooks=[run.rows, run.batches])


def test_killed_at_and_around_each_boundary_it_ends_as_the_unbroken_run(new_run, reference, sources):
    settings = (*ADAM, sources, *THREE_STAGES)
    run = new_run(*settings)
    for hooks, code in [
        ([At(3, kill)], -9),
        (stop_after(3), 75),
        ([At(4, kill)], -9),
        ([At(6, kill)], -9),
        ([At(6, terminate, "eval_batch_start")], 75),  # so the resume validates, in the stage that has ended
        ([At(6, kill, "before_dataloader")], -9),  # while the boundary's checkpoint is being written
        (stop_after(7), 75),
        ([At(8, kill)], -9),
    ]:
        run.train(hooks=hooks, code=code)
    unbroken = reference(*settings)
    assert_identical(run.train(), unbroken)
    assert run.metrics("loss/train/source/digits") == unbroken.metrics("loss/train/source/digits")
    assert {3, 6} <= set(run.saved_steps())


def test_on_other_numbers_of_ranks_it_sees_the_same_rows(new_run, staged, sources, tmp_path):
    rows = RecordRows(tmp_path)
    run = new_run(sources, *THREE_STAGES)
    run.train(FSDP, ranks=2, hooks=[rows, *stop_after(4)], code=75)
    run.train(ranks=4, hooks=[rows, *stop_after(7)], code=75)
    run.train(*TENSOR, ranks=2)
    assert rows.by_step() == {step: batch for step, batch in staged.rows.by_step().items() if step <= 7}
    assert_close(run, staged)
    for key in ("loss/train/source/words", "loss/train/source/digits"):
        assert run.metrics(key) == pytest.approx(staged.metrics(key), rel=1e-5)


def test_microbatches_validation_and_counts_follow_the_stage(staged):
    assert [staged.batches.shapes("train", step) for step in (3, 4, 7)] == [["2x16"] * 2, ["2x16"] * 4, ["1x32"] * 4]
    assert [set(staged.batches.shapes("eval", step)) for step in (6, 9)] == [{"2x16"}, {"1x32"}]
    batches = [torch.load(staged.root / f"batch-{step}.pt") for step in range(1, 10)]
    assert staged.metrics("tokens")[9] == sum(int(batch["lengths"].sum()) for batch in batches)

    net = load_model(staged.location, "cpu").net
    mfu = staged.metrics("throughput/mfu")
    speed = staged.metrics("throughput/tokens_per_sec")
    flops_ratio = net.flops_per_token(32) / net.flops_per_token(16)
    assert (mfu[7] / speed[7]) / (mfu[6] / speed[6]) == pytest.approx(flops_ratio) and flops_ratio > 1


def test_each_boundary_is_kept_with_the_length_and_rope_that_it_was_trained_in(staged):
    assert staged.saved_steps() == [3, 6, 9]
    before = load_model(f"{staged.folder}/checkpoints/step-6", "cpu").net
    after = load_model(staged.location, "cpu").net
    assert (before.max_seq_len, before.config.rope_theta, before.config.rope_scaling) == (16, 10_000, None)
    assert (after.max_seq_len, after.config.rope_theta) == (32, 50)
    assert after.config.rope_scaling == YarnScaling(factor=2, original_max_seq_len=16)


def test_an_export_has_the_length_and_rope_of_the_last_stage(staged, tmp_path):
    export(staged.location, str(tmp_path / "hf"))
    exported = load_model(str(tmp_path / "hf"), "cpu").net
    assert json.loads((tmp_path / "hf/config.json").read_text())["max_position_embeddings"] == 32
    assert exported.config.rope_theta == 50
    assert (exported.config.rope_scaling.factor, exported.config.original_seq_len) == (2, 16)


def test_a_run_of_release_1_goes_on_into_a_new_stage(tmp_path):
    run = shutil.copytree(EXAMPLES / "run", tmp_path / "run")
    stages = "stages=[{name: old, duration: 3ba}, {name: new, global_train_batch_size: 2}]"
    overrides = [f"save_folder={run}", f"data.path={EXAMPLES / 'shards'}", "max_duration=4ba", stages]
    Launch(tmp_path, train_rank, ([str(run / "config.yaml"), *overrides], [])).expect()
    records = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [record["loss/train/total"] for record in records[:3]] == pytest.approx(EXPECTED["losses"][:3], abs=1e-5)
    assert records[3]["tokens"] - records[2]["tokens"] == 32


def test_a_stages_first_step_has_the_losses_of_a_model_built_with_its_rope(staged):
    old = load_model(f"{staged.folder}/checkpoints/step-6", "cpu").net
    new = Transformer(load_model(staged.location, "cpu").net.config, 32)
    new.load_state_dict(old.state_dict())
    batch = torch.load(staged.root / "batch-7.pt")

    def loss(net, rows):
        logits = net(batch["input_ids"], documents=batch.get("documents"))
        return F.cross_entropy(logits[rows].flatten(0, 1), batch["targets"][rows].flatten()).item()

    logged = staged.metrics("loss/train/total")[7]
    assert logged == pytest.approx(loss(new, slice(None)), abs=1e-5)
    assert logged != pytest.approx(loss(old, slice(None)), abs=1e-3)
    is_digits = (batch["input_ids"] == ord("1")).any(dim=1)
    assert staged.metrics("loss/train/source/digits")[7] == pytest.approx(loss(new, is_digits), abs=1e-5)
    assert staged.metrics("loss/train/source/words")[7] == pytest.approx(loss(new, ~is_digits), abs=1e-5)


def test_the_summary_and_the_run_folder_have_the_table_of_stages(staged):
    assert "long: steps 7 to 9" in staged.output and "RoPE base 50, yarn RoPE scaling by 2" in staged.output
    table = json.loads(staged.store.read("stages.json"))
    assert [(row["name"], row["end_step"]) for row in table["stages"]] == [("ramp", 3), ("mix", 6), ("long", 9)]
    for name, source in table["sources"].items():
        assert source["tokens"] == pytest.approx(staged.metrics(f"tokens/{name}")[9], abs=3 * 32)
        assert source["passes"] == pytest.approx(source["tokens"] / source["size"])


def test_a_branched_cooldown_equals_one_that_was_planned_from_the_start(new_run, dataset, sources):
    """The parent has no stages and knows only one of the two sources."""
    parent = new_run(*ADAM, f"data={{sources: {{words: {{path: {dataset}}}}}}}", "scheduler={name: wsd, t_warmup: 2ba}")
    parent.train("max_duration=20ba", hooks=stop_after(5), code=75)
    cooldown = (
        *ADAM,
        sources,
        f"stages=[{{name: stable, duration: 4ba, weights: {{words: 1}}}}, {COOLDOWN}]",
        "scheduler={name: wsd, t_warmup: 2ba, t_decay: 4ba}",
        "max_duration=8ba",
    )
    branch = new_run(*cooldown, f"load_path={parent.folder}/checkpoints/step-4").train()
    assert_identical(branch, new_run(*cooldown).train())
    assert list(branch.metrics("lr").values())[4:] == pytest.approx([0.01, 0.0075, 0.005, 0.0025])


def test_a_cooldown_from_a_cosine_decays_from_the_rate_reached_also_after_a_resume(new_run):
    parent = new_run("scheduler={name: cosine, alpha_f: 0}", "max_duration=8ba").train(hooks=stop_after(2), code=75)
    branch = new_run(f"load_path={parent.folder}", "scheduler={name: wsd, t_decay: 4ba}", "max_duration=6ba")
    branch.train(hooks=stop_after(4), code=75).train()
    reached = 0.3 * (1 + math.cos(math.pi * 2 / 8)) / 2
    assert list(branch.metrics("lr").values())[2:] == pytest.approx([reached * left for left in (1, 0.75, 0.5, 0.25)])
    too_short = new_run(f"load_path={parent.folder}", "scheduler={name: constant}", "max_duration=1ba")
    assert "counts the steps before" in too_short.train(code=2).output


def test_an_edit_to_the_past_is_refused_and_the_stages_that_it_shows_are_taken(new_run, reference, digits):
    run = new_run("scheduler={name: constant}", "max_duration=4ba", "save_num_checkpoints_to_keep=1").train()
    edits = ("global_train_batch_size=4", "model.rope_theta=500", "max_duration=7ba")
    output = run.train(*edits, code=2).output
    assert "global_train_batch_size: 12 -> 4, in steps 1 to 4" in output and "load_weights_only" not in output
    run.train(*edits, re.search(r"'(stages=.*)'", output)[1])

    stages = "stages=[{name: a, duration: 4ba}, {name: b, global_train_batch_size: 4, rope_theta: 500}]"
    assert "applied: stages: None -> main, main-2" in run.output
    planned = reference("scheduler={name: constant}", "max_duration=7ba", stages)
    assert run.metrics("loss/train/total") == planned.metrics("loss/train/total")
    assert run.saved_steps() == [4, 7]  # the old end has become a boundary

    advice = run.train(f"data.path={digits}", code=2).output.splitlines()[-1].replace("NEW_PATH", str(digits))
    run.train(*edits, "max_duration=8ba", *shlex.split(advice))
    assert run.metrics("tokens/new")[8] == 4 * 16


def test_a_rollback_across_a_boundary_skips_the_bad_batches_and_so_does_a_branch_from_before_it(new_run, tmp_path):
    """Steps 3, 4 and 5 are not finite. They start at the positions 8, 12 and 20, and the last ends at 28."""
    stages = f"stages=[{RAMP}, {{name: rest, global_train_batch_size: 8, rope_theta: 50}}]"
    rows = RecordRows(tmp_path)
    run = new_run(stages, "save_num_checkpoints_to_keep=-1").train(hooks=[Poison({8, 12, 20}), rows])
    assert "before step 3, and leaving out 3 batches" in run.output
    positions = [[position for position, _ in batch] for _, batch in sorted(rows.by_step().items())]
    assert [len(batch) for batch in positions] == [4, 4, 4, 8, 8, 8]
    assert [position for batch in positions for position in batch] == [*range(8), *range(28, 56)]
    assert_identical(new_run(stages, f"load_path={run.folder}/checkpoints/step-2").train(), run)


def test_a_validation_subset_is_the_same_tokens_whatever_the_batch_size(new_run):
    settings = ("eval_subset_num_batches=1", "eval_first=true", "optimizer.lr=1e-20")
    run = new_run(f"stages=[{RAMP}, {{name: rest, global_train_batch_size: 12}}]", *settings).train()
    losses = run.metrics("loss/eval")
    assert losses == pytest.approx(dict.fromkeys((0, 3, 6), losses[0]), abs=1e-6)


def test_a_longer_run_leaves_a_passed_boundary_where_it_is(new_run):
    stages = "stages=[{name: a, duration: 0.5dur}, {name: b, duration: 0.25dur, global_train_batch_size: 4}, {name: c}]"
    run = new_run(stages, "max_duration=8ba").train(hooks=stop_after(5), code=75)
    run.train("max_duration=16ba", hooks=stop_after(6), code=75)
    assert [row["end_step"] for row in json.loads(run.store.read("stages.json"))["stages"]] == [4, 8, 16]


def test_a_config_that_takes_its_model_from_load_path_is_the_same_in_every_stage(new_run, staged):
    run = new_run(*staged.overrides, f"load_path={staged.folder}", "model={}")
    run.config.write_text(run.config.read_text().replace('"max_seq_len": 16, ', ""))
    branch = load_config(run.config, run.overrides)
    assert (branch.max_seq_len, branch.model.rope_theta) == (16, 10_000)
    warm_start = load_config(run.config, [*run.overrides, "load_weights_only=true"])
    assert (warm_start.max_seq_len, warm_start.model.rope_theta) == (32, 50)
    shutil.copytree(staged.folder, run.folder)  # as if the warm start had come so far
    assert load_config(run.config, [*run.overrides, "load_weights_only=true"]).max_seq_len == 16


def test_a_start_that_reads_rows_again_says_so(new_run, staged):
    assert "longer than its data" not in staged.output
    run = new_run(f"load_path={staged.folder}", "load_weights_only=true").train()
    assert re.search(r"Warning: .*main.* again", run.output)
    assert "The run is longer than its data: main is seen" in run.output


def test_the_same_data_under_another_name_is_not_read_again_in_silence(new_run, reference, dataset):
    stages = "stages=[{name: old, duration: 6ba, weights: {main: 1}}, {name: new, weights: {web: 1}}]"
    branch = new_run(f"load_path={reference().folder}", "max_duration=7ba")
    assert "is now called web" in branch.train(f"data={{sources: {{web: {{path: {dataset}}}}}}}", code=2).output
    branch.train(f"data={{sources: {{main: {{path: {dataset}}}, web: {{path: {dataset}/train}}}}}}", stages)
    assert "Warning: The sources main and web are the same data" in branch.output


def test_a_first_stages_rope_scaling_starts_from_the_length_of_load_path_also_on_resume(new_run, reference):
    stages = "stages=[{name: long, rope_scaling: {name: yarn, factor: 2}}]"
    run = new_run(f"load_path={reference().folder}", "load_weights_only=true", "max_seq_len=32", stages)
    run.train(hooks=stop_after(2), code=75)
    assert load_model(run.location, "cpu").net.config.original_seq_len == 16
    assert load_config(run.config, run.overrides).first_stage.rope_scaling.original_max_seq_len == 16
