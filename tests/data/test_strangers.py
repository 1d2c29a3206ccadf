"""A data set, tokenizer or model from a stranger runs no code, and what is wrong with it gets a clear error."""

import json
import os
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from streaming import MDSWriter

from callbacks.compile_cache import CompileCache
from dalsegno.commands import eval_rank
from dalsegno.commands.inspection import inspect
from dalsegno.models.loaded import load_model
from llm.data.dataset import open_dataset
from llm.data.tokenizer import load_tokenizer
from llm.errors import Corrupt, UserError
from llm.eval.job import EvalJob
from llm.eval.reference_lm import ReferenceLM
from llm.stores import open_store
from llm.stores.base import checksum
from tests.harness import ROOT, Launch, command
from tests.hooks import Bomb

EXAMPLES = ROOT / "tests/checkpoint/examples/version-1"
IDS = np.arange(16, dtype=np.uint16)


def write_shards(folder, columns, row, **options):
    with MDSWriter(columns=columns, out=str(folder), size_limit=1000, **options) as out:
        for _ in range(24):
            out.write(row)
    return str(folder)


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def evaluate(folder, model, data):
    """One rank of `dalsegno eval`."""
    return Launch(folder, eval_rank.main, [EvalJob(model=str(model), data=str(data)).model_dump_json()])


@pytest.mark.parametrize(("first", "refusal"), [("pkl", "pickle"), ("bytes", "two columns named 'tokens'")])
def test_a_column_cannot_hide_behind_another_of_its_name(new_run, tmp_path, first, refusal):
    marker = tmp_path / "ran"
    columns = {"hidden": "pkl", "tokens": "ndarray:uint16"}
    folder = write_shards(tmp_path / "data", columns, {"hidden": Bomb(str(marker)), "tokens": IDS})

    def hide(index):
        for shard in index["shards"]:
            shard.update(column_encodings=["bytes", "ndarray:uint16"])
        index["shards"][-1].update(column_names=["tokens", "tokens"], column_encodings=[first, "ndarray:uint16"])

    edit_json(tmp_path / "data/index.json", hide)
    assert refusal in new_run(f"data.path={folder}", "data.tokenizer=bytes").train(code=2).output
    launch = evaluate(tmp_path, EXAMPLES / "export", folder)
    launch.expect(2)
    assert refusal in launch.output
    assert refusal in command("inspect", folder, code=2).stderr
    assert not marker.exists()


@pytest.mark.parametrize(
    ("edit", "refusal"),
    [
        (lambda shard: shard.update(column_encodings=["pkl"]), "pickle"),
        (lambda shard: shard.update(column_encodings=["ndarray:object"]), "pickle"),
        (lambda shard: shard.update(column_encodings=["str"]), "no `tokens` column"),
        (lambda shard: shard.update(column_sizes=[]), "one size for each column"),
        (lambda shard: shard.update(format="json"), "shards.1.format"),
        (lambda shard: shard.update(samples=-1), "shards.1.samples"),
        (lambda shard: shard.update(dirname="/"), "shards.1.dirname"),
        (lambda shard: shard.pop("raw_data"), "shards.1.raw_data"),
        (lambda shard: shard.update(compression="pkl"), "the compression 'pkl'"),
        (lambda shard: shard["raw_data"].update(hashes={"new": ""}), "the hash function 'new'"),
        (lambda shard: shard["zip_data"].update(hashes={"__loader__": ""}), "the hash function '__loader__'"),
        (lambda shard: shard["raw_data"].update(basename="a/../../b"), "outside its folder"),
        (lambda shard: shard["raw_data"].update(basename=""), "outside its folder"),
        (lambda shard: shard["zip_data"].update(basename="/b"), "outside its folder"),
    ],
)
def test_every_name_in_an_index_is_checked(tmp_path, edit, refusal):
    folder = write_shards(tmp_path / "data", {"tokens": "ndarray:uint16"}, {"tokens": IDS}, compression="zstd")
    edit_json(tmp_path / "data/index.json", lambda index: edit(index["shards"][1]))
    with pytest.raises(UserError, match=refusal):
        open_dataset(folder)


@pytest.mark.parametrize(
    ("encoding", "compression", "algorithm"),
    [("ndarray", "gz:3", "sha1"), ("ndarray:uint16:16", "br", "xxh64"), ("ndarray:uint16", "snappy", "blake2b")],
)
def test_what_streaming_writes_is_accepted(tmp_path, encoding, compression, algorithm):
    columns = {"id": "int", "text": "str", "tokens": encoding}
    row = {"id": 7, "text": "abc", "tokens": IDS}
    report = inspect(write_shards(tmp_path / "data", columns, row, compression=compression, hashes=[algorithm]))
    assert report["ok"] and report["splits"]["train"]["verified_by"] == "checksum"
    assert report["splits"]["train"]["first_rows"][0] == " ".join(map(str, IDS))


def test_a_shard_of_the_right_size_and_wrong_content_is_named(new_run, tmp_path):
    folder = write_shards(tmp_path / "data", {"tokens": "ndarray:uint16"}, {"tokens": IDS})
    shard = tmp_path / "data/shard.00000.mds"
    shard.write_bytes(bytes(shard.stat().st_size))
    assert "shard.00000.mds cannot be decoded" in inspect(folder)["splits"]["train"]["faults"][0]
    assert "cannot be decoded" in new_run(f"data.path={folder}", "data.tokenizer=bytes").train(code=1).output


def test_a_description_that_is_wrong_is_named(dataset, tmp_path):
    folder = shutil.copytree(dataset / "train", tmp_path / "data")
    (folder / "tokenizer.json").write_bytes(b"{}")
    edit_json(folder / "dataset.json", lambda about: about.update(tokenizer_checksum=checksum(b"{}")))
    assert "tokenizer cannot be read" in inspect(str(folder))["splits"]["train"]["faults"][0]
    edit_json(folder / "dataset.json", lambda about: about.pop("fingerprint"))
    with pytest.raises(Corrupt, match=r"dataset\.json is damaged"):
        inspect(str(folder))


def test_a_hugging_face_folder_with_its_own_code_is_refused_without_asking(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    tokenizer = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    with pytest.raises(UserError, match="code of its own"):
        load_tokenizer(str(tmp_path))
    with pytest.raises(UserError, match=r"custom code|execute the configuration file"):
        ReferenceLM(str(tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("named_by", ["index", "config"])
def test_a_judge_cannot_name_a_pickle_as_its_weights(tmp_path, monkeypatch, named_by):
    import transformers

    config = transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    config.save_pretrained(tmp_path)
    weights = transformers.GPT2LMHeadModel(config).state_dict()
    torch.save(weights, tmp_path / "adapter_model.bin")
    if named_by == "index":
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "adapter_model.bin")}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    else:
        edit_json(tmp_path / "config.json", lambda content: content.update(transformers_weights="adapter_model.bin"))
    load = mock.Mock(wraps=torch.load)
    monkeypatch.setattr(torch, "load", load)
    with pytest.raises(UserError, match=r"cannot be loaded.* safetensors file"):
        ReferenceLM(str(tmp_path))
    load.assert_not_called()
    assert torch.load is load


def test_the_targets_in_a_checkpoint_are_not_imported(new_run, dataset, tmp_path):
    marker = tmp_path / "ran"
    source = f"import composer\nopen({str(marker)!r}, 'w').close()\nclass Own(composer.Callback): ...\n"
    (tmp_path / "own.py").write_text(source)
    theirs = new_run(f"callbacks.custom={{own: {{target: '{tmp_path}/own.py:Own'}}}}").train()
    marker.unlink()
    assert inspect(theirs.location)["ok"]
    evaluate(tmp_path, theirs.location, dataset).expect()
    new_run(f"load_path={theirs.location}", "max_duration=7ba").train()
    assert not marker.exists()


def test_an_export_cannot_choose_the_data_that_it_is_scored_on(tmp_path):
    folder = shutil.copytree(EXAMPLES / "export", tmp_path / "export")
    edit_json(folder / "dalsegno.json", lambda record: record["description"]["masks"].update(validation={"a": "b"}))
    with pytest.raises(Corrupt, match="is damaged"):
        load_model(str(folder))


@pytest.mark.parametrize("writer", ["oneself", "anyone", "another user"])
def test_compiled_kernels_that_another_user_could_have_written_are_not_loaded(tmp_path, monkeypatch, caplog, writer):
    loaded = []
    monkeypatch.setattr(torch.compiler, "load_cache_artifacts", lambda data: loaded.append(data) or "loaded")
    store = open_store(tmp_path)
    path = tmp_path / CompileCache(store, "run", torch.device("cpu"), reads=False, writes=False).key
    path.write_bytes(b"kernels")
    path.chmod(0o666 if writer == "anyone" else 0o644)
    if writer == "another user" and os.geteuid() == 0:
        os.chown(path, 12345, -1)
    elif writer == "another user":
        monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    CompileCache(store, "run", torch.device("cpu"), reads=True, writes=False)
    assert loaded == ([b"kernels"] if writer == "oneself" else [])
    assert ("another user could have written" in caplog.text) == (writer != "oneself")
