"""`--overwrite` and `--append`: whenever they are interrupted, the old data set or the new one is whole."""

import errno
import json
import shutil
import uuid
from pathlib import Path

import pytest

from dalsegno.commands.inspection import inspect
from llm.config.data import PrepareConfig
from llm.data import dataset as dataset_module
from llm.data.dataset import open_dataset
from llm.data.prepare.append import append
from llm.data.prepare.merge import merge
from llm.data.stream.shards import ShardReader
from llm.errors import RunError, UserError
from llm.stores import open_store
from tests.data.chats import chat_tokenizer, dialogue, stored_examples, write_chats, write_records
from tests.data.stored import shard_bytes, stored_documents
from tests.harness import command, prepare
from tests.hooks import stop_after

SMALL = {"shard_size": 500, "val_fraction": 0.3}


def write_texts(path, name, count=16):
    path.parent.mkdir(exist_ok=True)
    return write_records(path, [{"text": f"{name} number {number}"} for number in range(count)])


def add(inputs, out, seq_len=None, val=(), **settings):
    config = PrepareConfig(**{"shard_size": 500} | settings)
    return append(list(map(str, inputs)), str(out), config, seq_len, list(map(str, val)))


def contents(location):
    """All that a run reads from a data set. Each shard is verified."""
    assert inspect(str(location))["ok"]
    splits = open_dataset(str(location))
    return [
        split and (split.fingerprint, split.description["tokens"], split.tokenizer().fingerprint) for split in splits
    ]


def leftovers(location):
    """The files that the data set at `location` has no use for."""
    used = {"train/inputs.json"}
    for name, split in zip(("train", "val"), open_dataset(str(location)), strict=True):
        for shard in split.shards if split else ():
            folder = Path(name, shard.raw.basename).parent
            used.add(f"{name}/{shard.raw.basename}")
            for file in ("index.json", "dataset.json", "tokenizer.json", "inputs.json"):
                used |= {f"{name}/{file}", f"{folder}/{file}"}
    return sorted(set(open_store(str(location)).list()) - used)


def states_during(change, location, monkeypatch):
    """Run `change`, and return the set's files after each write or deletion: all that a kill could leave."""
    store = open_store(str(location))
    store_class = type(store)
    files = {key: store.read(key) for key in store.list()}
    states = []
    write, upload, delete = store_class.write, store_class.upload, store_class.delete

    def record(key, data):
        if data is not None:
            files[key] = data
        elif files.pop(key, None) is None:
            return
        states.append(dict(files))

    def recorded_write(self, key, data):
        write(self, key, data)
        record(key, data)

    def recorded_upload(self, key, source):
        upload(self, key, source)
        record(key, source.read_bytes())

    def recorded_delete(self, keys):
        for key in list(keys):
            delete(self, [key])
            record(key, None)

    with monkeypatch.context() as patch:
        patch.setattr(store_class, "write", recorded_write)
        patch.setattr(store_class, "upload", recorded_upload)
        patch.setattr(store_class, "delete", recorded_delete)
        change(location)
    assert set(files) == set(store.list())
    return states


def check_every_kill(change, location, tmp_path, monkeypatch, rerun_every=3):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)  # hundreds of tiny files are written
    old = contents(location)
    states = states_during(change, location, monkeypatch)
    new = contents(location)
    assert old != new and not leftovers(location)

    outcomes = []
    for number, files in enumerate(states):
        killed = tmp_path / uuid.uuid4().hex
        for key, data in files.items():
            (killed / key).parent.mkdir(parents=True, exist_ok=True)
            (killed / key).write_bytes(data)
        outcomes.append(contents(killed))
        if number % rerun_every == 0:
            change(killed)
            assert contents(killed) == new
            assert [key for key in leftovers(killed) if "/next/" not in key] == []
    num_old = outcomes.count(old)
    assert num_old > 3 and outcomes == [old] * num_old + [new] * (len(states) - num_old)


@pytest.mark.parametrize(("old_fraction", "new_fraction"), [(0.3, 0.3), (0, 0.3), (0.3, 0)])
def test_a_kill_at_any_point_of_overwrite_leaves_the_old_set_or_the_new(
    tmp_path, monkeypatch, old_fraction, new_fraction
):
    prepare([write_texts(tmp_path / "old.jsonl", "old")], tmp_path / "out", shard_size=500, val_fraction=old_fraction)
    path = write_texts(tmp_path / "new.jsonl", "new")
    settings = {"shard_size": 500, "val_fraction": new_fraction, "tokenizer": chat_tokenizer(tmp_path / "tokenizer")}
    check_every_kill(
        lambda out: prepare([path], out, overwrite=True, **settings), tmp_path / "out", tmp_path, monkeypatch
    )
    prepare([path], tmp_path / "fresh", **settings)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


@pytest.mark.slow
def test_a_kill_at_any_point_of_overwrite_in_an_object_store(url, tmp_path, monkeypatch):
    prepare([write_texts(tmp_path / "old.jsonl", "old")], url, **SMALL)
    path = write_texts(tmp_path / "new.jsonl", "new")
    check_every_kill(lambda out: prepare([path], out, overwrite=True, **SMALL), url, tmp_path, monkeypatch, 100)


@pytest.mark.slow
@pytest.mark.parametrize(("old_parts", "new_parts"), [(2, 2), (3, 2), (1, 2), (2, 1)])
def test_a_set_stays_whole_until_the_parts_that_replace_it_are_merged(tmp_path, monkeypatch, old_parts, new_parts):
    def prepare_in_parts(path, out, total):
        for number in range(1, total + 1):
            prepare([path], out, part=(number, total), overwrite=True, **SMALL)
        if total > 1:
            merge(str(out))

    prepare_in_parts(write_texts(tmp_path / "old.jsonl", "old", 8), tmp_path / "out", old_parts)
    path = write_texts(tmp_path / "new.jsonl", "new", 8)
    check_every_kill(lambda out: prepare_in_parts(path, out, new_parts), tmp_path / "out", tmp_path, monkeypatch, 11)


@pytest.mark.parametrize("failing_file", ["shard.", "next/index.json"])
def test_a_full_disk_keeps_the_old_set(tmp_path, monkeypatch, failing_file):
    prepare([write_texts(tmp_path / "old.jsonl", "old")], tmp_path / "out", **SMALL)
    old = contents(tmp_path / "out")
    path = write_texts(tmp_path / "new.jsonl", "new")
    real_open = Path.open

    def open_on_full_disk(self, mode="r", *arguments, **options):
        if "w" in mode and failing_file in str(self):
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_open(self, mode, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "open", open_on_full_disk)
        prepare([path], tmp_path / "out", overwrite=True, **SMALL)
    assert contents(tmp_path / "out") == old


def test_bad_input_keeps_the_old_set_and_overwrite_repairs_a_damaged_one(tmp_path):
    path = write_texts(tmp_path / "old.jsonl", "old")
    prepare([path], tmp_path / "out", **SMALL)
    old = contents(tmp_path / "out")
    (tmp_path / "bad.jsonl").write_text(path.read_text() + "{broken\n")
    with pytest.raises(UserError, match="line 17"):
        prepare([tmp_path / "bad.jsonl"], tmp_path / "out", overwrite=True, **SMALL)
    assert contents(tmp_path / "out") == old
    for name in ("train/index.json", "train/dataset.json", "val/index.json"):
        (tmp_path / "out" / name).write_text("{")
        prepare([path], tmp_path / "out", overwrite=True, **SMALL)
        assert contents(tmp_path / "out") == old and not leftovers(tmp_path / "out")


def test_a_shard_that_vanished_before_the_index_is_written_is_noticed(tmp_path, monkeypatch):
    store_class = type(open_store(str(tmp_path)))
    monkeypatch.setattr(store_class, "upload", lambda self, key, source: None)
    with pytest.raises(RunError, match="is missing or has changed, so no index was written"):
        prepare([write_texts(tmp_path / "in.jsonl", "a")], tmp_path / "out")


def test_append_adds_only_new_files_and_keeps_every_shard_and_the_validation_split(tmp_path):
    out = tmp_path / "out"
    write_texts(tmp_path / "corpus/b.jsonl", "old")
    before = prepare([tmp_path / "corpus"], out, bos=False, **SMALL)
    old_shards = shard_bytes(out)
    old_val = {path.name: path.read_bytes() for path in (out / "val").iterdir()}
    old_documents = stored_documents(out / "train")
    held_out = stored_documents(out / "val")
    running = open_dataset(str(out)).train
    reader = ShardReader([running], None, 1)

    # The new file sorts before the old one, and repeats a validation document.
    write_records(tmp_path / "corpus/a.jsonl", [{"text": text} for text in ["x" * 200, held_out[1], "y"]])
    report = add([tmp_path / "corpus"], out)
    assert stored_documents(out / "train") == [*old_documents, "x" * 200, "y"]
    assert (report["documents"], report["held_out_copies"]) == (before["documents"] + 2, 1)
    assert report["tokens"] == report["tokens_in"] == before["tokens"] + 203
    assert old_shards.items() < shard_bytes(out).items()
    assert {path.name: path.read_bytes() for path in (out / "val").iterdir()} == old_val
    assert open_dataset(str(out)).train.has_fingerprint(running.fingerprint, running.num_shards)
    assert sum(len(reader.row(running, row).token_ids) for row in range(running.rows)) == running.description["tokens"]

    assert add([tmp_path / "corpus"], out) == report
    with pytest.raises(UserError, match="--append to add"):
        prepare([tmp_path / "corpus"], out, **SMALL)


def test_a_kill_at_any_point_of_append_leaves_the_old_set_or_the_new(tmp_path, monkeypatch):
    prepare([write_texts(tmp_path / "old.jsonl", "old")], tmp_path / "out", **SMALL)
    path = write_texts(tmp_path / "new.jsonl", "new")
    check_every_kill(lambda out: add([path], out), tmp_path / "out", tmp_path, monkeypatch, rerun_every=1)


def test_a_set_may_grow_between_a_readers_two_reads(tmp_path, monkeypatch):
    prepare([write_texts(tmp_path / "old.jsonl", "old")], tmp_path / "out", **SMALL)
    read_index = dataset_module.read_index

    def read_index_then_append(store):
        monkeypatch.setattr(dataset_module, "read_index", read_index)
        index = read_index(store)
        add([write_texts(tmp_path / "new.jsonl", "new")], tmp_path / "out")
        return index

    monkeypatch.setattr(dataset_module, "read_index", read_index_then_append)
    assert dataset_module.open_split(str(tmp_path / "out/train")).fingerprint == contents(tmp_path / "out")[0][0]


def test_the_first_commands_run_again_drop_nothing_that_was_appended(tmp_path):
    path = write_texts(tmp_path / "old.jsonl", "old")
    for number in (1, 2):
        prepare([path], tmp_path / "out", part=(number, 2), **SMALL)
    merge(str(tmp_path / "out"))
    report = add([path, write_texts(tmp_path / "new.jsonl", "new")], tmp_path / "out")
    assert report["documents"] == 32
    prepare([path], tmp_path / "out", part=(1, 2), **SMALL)
    assert merge(str(tmp_path / "out")) == report and inspect(str(tmp_path / "out"))["ok"]


def test_conversations_are_appended_with_the_sets_template_and_packing(tmp_path):
    conversations = [dialogue(str(number), "a") for number in range(20)]
    tokenizer = chat_tokenizer(tmp_path / "tokenizer")
    old = write_chats(tmp_path / "old.jsonl", [*conversations[:10], []])
    prepare([old], tmp_path / "out", 128, tokenizer=tokenizer, pack=True, **SMALL)
    held_out = stored_examples(tmp_path / "out/val")
    report = add([write_chats(tmp_path / "new.jsonl", [*conversations, []])], tmp_path / "out")
    assert (report["held_out_copies"], report["no_assistant_turn"]) == (len(held_out), 2)
    assert report["rows"] < 12 and not any(example in held_out for example in stored_examples(tmp_path / "out/train"))
    with pytest.raises(UserError, match="plain documents and conversations cannot share"):
        add([write_texts(tmp_path / "text.jsonl", "a")], tmp_path / "out")


def test_append_refuses_what_would_not_fit_or_would_repeat_documents(tmp_path):
    out = tmp_path / "out"
    old = write_texts(tmp_path / "old.jsonl", "old")
    new = write_texts(tmp_path / "new.jsonl", "new")
    with pytest.raises(UserError, match="holds none"):
        add([new], out)
    prepare([old], out, **SMALL)
    before = contents(out)
    with pytest.raises(
        UserError, match=r"--seq-len \(it has 16\), --tokenizer \(it has bytes.*--no-eos, --val-fraction"
    ):
        add([new], out, 32, tokenizer=chat_tokenizer(tmp_path / "tokenizer"), eos=False, val_fraction=0.5)
    with pytest.raises(UserError, match=r"new\.jsonl is for validation"):
        add([old], out, val=[new])
    with pytest.raises(UserError, match=r"old\.jsonl has changed"):
        add([write_texts(old, "old", 17)], out)
    assert contents(out) == before


def test_a_set_of_release_1_grows_through_the_command(tmp_path):
    out = shutil.copytree(Path(__file__).parents[1] / "checkpoint/examples/version-1/shards", tmp_path / "out")
    before = open_dataset(str(out)).train
    with pytest.raises(UserError, match="Name only the new files"):
        add(before.description["job"]["inputs"], out)
    process = command("prepare", write_texts(tmp_path / "new.jsonl", "new"), "--out", out, "--append", "--json")
    assert json.loads(process.stdout)["splits"]["train"]["documents"] == before.description["documents"] + 16
    after = open_dataset(str(out)).train
    assert after.description["version"] == 1 and after.has_fingerprint(before.fingerprint, before.num_shards)


@pytest.mark.slow
def test_a_run_on_raw_files_moves_to_a_set_that_has_grown_from_them(new_run, tmp_path):
    old = write_texts(tmp_path / "corpus/old.jsonl", "old", count=24)
    run = new_run(f"data.path={old.parent}", "data.prepare={tokenizer: bytes, val_fraction: 0.3}")
    run.train(hooks=stop_after(1), code=75)
    new = write_texts(tmp_path / "corpus/new.jsonl", "NEW", count=24)
    assert "--append" in run.train(code=2).output

    prepare([old], tmp_path / "out", val_fraction=0.3)
    add([new.parent], tmp_path / "out")
    run.train(f"data.path={tmp_path / 'out'}")
    shown = command("batch", run.location, "--step", 5, "--json").stdout
    assert any("NEW" in row["text"] for row in json.loads(shown)["rows"])
