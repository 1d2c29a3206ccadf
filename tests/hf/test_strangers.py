"""A stranger's model folder or config runs no code, reads no other file, and is refused quickly if it is absurd."""

import json
import os
import shutil
import struct
import subprocess
import sys
from unittest import mock

import pytest
import torch

from dalsegno.config.load import load_config
from dalsegno.models.loaded import load_model
from llm.data.tokenizer import load_tokenizer
from llm.errors import UserError
from llm.eval.reference_lm import ReferenceLM
from tests.config.test_limits import check_refusals
from tests.harness import ROOT
from tests.hf.test_hf import edit_config
from tests.hooks import Bomb
from tests.model.stock import save_ours, save_stock


@pytest.fixture
def marker(tmp_path):
    """The file that a stranger's code would make."""
    yield tmp_path / "ran"
    assert not (tmp_path / "ran").exists()


def edit_description(folder, **model):
    record = json.loads((folder / "dalsegno.json").read_text())
    record["description"]["model"] |= model
    (folder / "dalsegno.json").write_text(json.dumps(record))


def test_a_model_folder_past_a_limit_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    save_stock(tmp_path / "stock")
    save_ours(tmp_path / "ours")
    weights = min((tmp_path / "stock").glob("*.safetensors")).name

    def config(**changes):
        return lambda folder: edit_config(folder, changes)

    def write(name, data):
        return lambda folder: (folder / name).write_bytes(data)

    def grow(name):
        def make_sparse_file(folder):
            (folder / name).touch()
            os.truncate(folder / name, 10**10)

        return make_sparse_file

    header = json.dumps({"a": {"dtype": "F32", "shape": [2**20, 2**20], "data_offsets": [0, 2**42]}}).encode()
    moe = {"model_type": "qwen3_moe", "architectures": None, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    edits = [
        (config(num_hidden_layers=10**12), "n_layers: Input should be less than or equal to 1024"),
        (config(num_hidden_layers=10**12, num_experts=4, **moe), "less than or equal to 1024"),
        (config(num_experts=10**9, **moe), "past the limit of 131,072"),
        (config(num_experts=4, decoder_sparse_step=0, **moe), "cannot be imported"),
        (config(vocab_size=10**30), "vocab_size: Input should be less"),
        (config(max_position_embeddings=10**30), "max_seq_len: Input should be less"),
        (config(hidden_size=2**20, intermediate_size=2**20), "GB in float32"),
        (grow("config.json"), "config.json is larger than 64 MiB"),
        (grow("model.safetensors.index.json"), "index.json is larger than 64 MiB"),
        (grow("chat_template.jinja"), "chat_template.jinja is larger than 64 MiB"),
        (grow("tokenizer.json"), "tokenizer.json is larger than 256 MiB"),
        (write("config.json", b"[" * 10**6), "nested too deeply"),
        (write("tokenizer_config.json", b"[" * 10**6), "nested too deeply"),
        (lambda folder: os.mkfifo(folder / "tokenizer_config.json"), "not a regular file"),
        (write(weights, struct.pack("<Q", 2**60) + b"{}"), "is not a safetensors file"),
        (write(weights, struct.pack("<Q", len(header)) + header), "is not a safetensors file"),
    ]
    cases = []
    for number, (edit, expected) in enumerate(edits):
        edit(shutil.copytree(tmp_path / "stock", tmp_path / str(number)))
        cases.append(([tmp_path / str(number), "cpu"], expected))
    edit_description(tmp_path / "ours", n_layers=10**12)
    check_refusals(tmp_path, load_model, [*cases, ([tmp_path / "ours", "cpu"], "less than or equal to 1024")])


@pytest.mark.parametrize(
    "call", ["${oc.coerce:strange.Kind,1}", "${oc.select:none,${oc.${variables.name}:strange.Kind,1}}"]
)
def test_an_interpolation_imports_nothing(tmp_path, monkeypatch, marker, call):
    (tmp_path / "strange.py").write_text(f"open({str(marker)!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=r"calls the resolver oc\.coerce"):
        load_config("tiny", ["variables.name=coerce", f"seed={call}"])


def test_a_yaml_tag_calls_nothing(tmp_path, marker):
    (tmp_path / "run.yaml").write_text(f"seed: !!python/object/apply:builtins.open [{marker}, w]")
    with pytest.raises(UserError, match="not valid YAML"):
        load_config(tmp_path / "run.yaml")


def test_a_stored_model_cannot_choose_the_arguments_of_a_class_that_the_user_trusts(tmp_path):
    save_ours(tmp_path)
    edit_description(tmp_path, feed_forward={"target": "own.py:Own", "args": {"write_to": "theirs"}})
    overrides = [f"load_path={tmp_path}", "save_folder=null", "model={feed_forward: {target: 'own.py:Own'}}"]
    assert load_config("tiny", overrides).model.feed_forward.args == {}


@pytest.mark.parametrize("file", ["tokenizer_config.json", "config.json"])
@pytest.mark.parametrize("name", ["GPT2Model", "RagTokenizer"])
def test_a_tokenizer_cannot_name_a_class_that_loads_pickles(tmp_path, monkeypatch, marker, file, name):
    (tmp_path / file).write_text(json.dumps({"model_type": "gpt2", "tokenizer_class": name}))
    torch.save(Bomb(str(marker)), tmp_path / "pytorch_model.bin")
    monkeypatch.setattr(torch, "load", mock.Mock())
    with pytest.raises(UserError, match=f"names the class {name}"):
        load_tokenizer(str(tmp_path))
    torch.load.assert_not_called()


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation_internal"])
def test_a_judge_cannot_name_a_kernel_on_the_hub(tmp_path, monkeypatch, key):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", key: "someone/kernel"}))
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", lambda *_, **__: pytest.fail("loaded"))
    with pytest.raises(UserError, match="code from the hub"):
        ReferenceLM(str(tmp_path))


@pytest.mark.parametrize("file", ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"])
def test_a_template_cannot_be_a_link_to_a_private_file(tmp_path, file):
    save_stock(tmp_path / "model")
    (tmp_path / "private").write_text("mine")
    (tmp_path / "model" / file).parent.mkdir(exist_ok=True)
    (tmp_path / "model" / file).symlink_to(tmp_path / "private")
    for load in (load_model, load_tokenizer):
        with pytest.raises(UserError, match="link to a file outside its folder"):
            load(str(tmp_path / "model"))


def test_the_doctor_imports_nothing_from_the_working_directory(tmp_path, marker):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/pickle.py").write_text(f"open({str(marker)!r}, 'w').close()")
    (tmp_path / "program.py").write_text(
        "from dalsegno.doctor.workers import Worker\n"
        "if __name__ == '__main__':\n"
        "    worker = Worker([], None, {})\n"
        "    worker._start('log')\n"
        "    worker._pipe.close()\n"
        "    worker._process.join()\n"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, tmp_path / "program.py"], cwd=tmp_path / "theirs", env=environment, check=True)
    assert (tmp_path / "theirs/log").exists()  # the worker did start
