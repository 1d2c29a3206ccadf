"""A run that release 1 began on raw files resumes on the same sequences, though those files are now read otherwise."""

import json
from pathlib import Path

import pytest
import yaml

from dalsegno.training.input_rules import with_stored_rules
from llm.config.data import DataConfig, PrepareConfig
from llm.data.dataset import open_dataset
from llm.data.prepare.job import PrepareJob
from llm.errors import UserError
from tests.data import token_writers as writers
from tests.data.stored import shard_bytes, stored_documents
from tests.harness import assert_identical, prepare

RELEASE_1_CONFIG = Path(__file__).parents[1] / "checkpoint/examples/version-1/run/config.yaml"


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


SPLITS = {f"{split}.jsonl": lines({"text": f"{split} {n}"} for n in range(90)) for split in ("train", "val", "test")}
# Release 1 read each of these in a way that the current rules do not.
FILES = {
    **SPLITS,
    **writers.megatron([[1, 2, 3], [4, 5]], "int32"),
    **writers.datatrove([[6, 7, 256]]),
    "padded.jsonl": lines({"input_ids": [n, 9, 0, 0], "attention_mask": [1, 1, 0, 0]} for n in range(9)),
    "cut.jsonl": lines([{"text": "cut \ud83d"}, {"text": "whole"}]),
    "metadata.json": '{"text": "about"}',
    "unmarked.txt": "“Hello”, she said.\n".encode("utf-16-le"),
}
SETTINGS = {"tokenizer": "bytes", "skip_bad_records": True, "val_fraction": 0.2}
# What release 1's `prepare` recorded for them, with sequences of 16.
KEY = "9141c7d44253687bd57d506481631cfe"
FINGERPRINTS = ["4612f2989dd0546cd471d2fc9853e81f", "4386a846f520061c4616256b5e51e4fe"]


def test_rules_1_give_the_shards_and_the_cache_key_of_release_1(tmp_path):
    folder = writers.save(tmp_path / "in", FILES)
    prepare([folder], tmp_path / "out", input_rules=1, **SETTINGS)
    assert [split.fingerprint for split in open_dataset(str(tmp_path / "out"))] == FINGERPRINTS
    assert PrepareJob([str(folder)], 16, PrepareConfig(input_rules=1, **SETTINGS)).key == KEY


def test_the_same_command_keeps_a_data_set_of_release_1(tmp_path):
    folder = writers.save(tmp_path / "in", FILES)
    prepare([folder], tmp_path / "out", input_rules=1, **SETTINGS)
    description_file = tmp_path / "out/train/dataset.json"
    description = json.loads(description_file.read_text())
    del description["job"]["input_rules"]
    description_file.write_text(json.dumps(description))

    shards = shard_bytes(tmp_path / "out")
    prepare([folder], tmp_path / "out", **SETTINGS)
    assert shard_bytes(tmp_path / "out") == shards
    with pytest.raises(UserError, match="both text and token ids"):
        prepare([folder], tmp_path / "out", overwrite=True, **SETTINGS)


def test_rules_1_take_the_only_text_field_beside_a_conversation(tmp_path):
    row = {"summary": "a greeting", "messages": [{"role": "user", "content": "hello"}]}
    prepare([writers.save(tmp_path / "in", {"a.jsonl": lines([row])})], tmp_path / "out", input_rules=1)
    assert stored_documents(tmp_path / "out/train") == ["a greeting"]


def test_only_the_sources_that_release_1_read_keep_its_rules():
    def rules(data):
        return {name: (source.prepare or data.prepare).input_rules for name, source in data.named_sources.items()}

    stored = yaml.safe_load(RELEASE_1_CONFIG.read_text())["data"]
    assert rules(with_stored_rules(DataConfig(path="a"), stored)) == {"main": 1}
    grown = DataConfig(sources={"main": {"path": "a", "prepare": {"bos": True}}, "new": {"path": "b"}})
    resumed = with_stored_rules(grown, stored)
    assert rules(resumed) == rules(with_stored_rules(grown, resumed.model_dump())) == {"main": 1, "new": 2}
    assert with_stored_rules(grown, grown.model_dump()) == grown


@pytest.mark.slow
def test_a_run_keeps_its_rules_on_a_machine_with_no_cache(new_run, tmp_path):
    folder = writers.save(tmp_path / "in", SPLITS)
    data = (f"data.path={folder}", "data.prepare.tokenizer=bytes", "scheduler.name=constant", "eval_interval=2ba")
    unbroken = new_run(*data).train("data.prepare.input_rules=1")
    resumed = new_run(*data).train("data.prepare.input_rules=1", "max_duration=4ba")
    resumed.train(environment=lambda _: {"DALSEGNO_CACHE": str(tmp_path / "empty")})
    assert "Preparing" in resumed.output
    assert_identical(resumed, unbroken)
