"""A user's own mixer and feed-forward, with the ones in examples/."""

import functools
import json
import shutil

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from typer.testing import CliRunner

import dalsegno
from dalsegno import UserError
from dalsegno.commands.cli import app
from dalsegno.models.exporting import average_models, export
from dalsegno.planning.sizing import MemoryEstimator
from llm.checkpoint.description import differences
from llm.config.model import ModelConfig
from llm.parallel.blocks import compile_and_checkpoint
from tests.harness import ADAM, FSDP, ROOT, TENSOR, assert_close, assert_identical
from tests.hooks import stop_after
from tests.model.nets import SMALL, build, close, tokens
from tests.model.stock import save_ours, scored


def from_any_folder(custom):
    return {"target": str(ROOT / custom.target), "args": custom.args}


MIXER = from_any_folder(dalsegno.load_config(ROOT / "examples/mixer.yaml").model.mixers[0])
FEED_FORWARD = from_any_folder(dalsegno.load_config(ROOT / "examples/feed_forward.yaml").model.feed_forward)
LAYERS = {"mixers": [MIXER, "attention"], "feed_forward": FEED_FORWARD}
OVERRIDES = tuple(f"model.{key}={json.dumps(value)}" for key, value in LAYERS.items())
MUON = "optimizer={name: muon, lr: 0.01}"


class ReadsValues(dalsegno.FeedForward):
    def forward(self, x, context):
        return x * 2 if x.isfinite().all() else x


class SeesAhead(dalsegno.Mixer):
    def forward(self, x, context):
        return x.flip(1)


def test_they_train_resume_bitwise_after_a_move_and_generate(new_run, tmp_path):
    moved = shutil.copytree(ROOT / "examples", tmp_path / "moved")
    after_the_move = [override.replace(str(ROOT / "examples"), str(moved)) for override in OVERRIDES]
    unbroken = new_run(*OVERRIDES, *ADAM, MUON).train()
    run = new_run(*OVERRIDES, *ADAM, MUON).train(hooks=stop_after(3), code=75)
    run.train(*after_the_move, "model.feed_forward.args.expansion=2", code=2)
    assert "expansion: 3 -> 2" in run.output
    run.train(*after_the_move)
    assert_identical(run, unbroken)
    assert run.metrics("loss/eval")[6] < run.metrics("loss/eval")[3]

    command = ["generate", run.location, "--prompt", "the", "--max-new-tokens", "5"]
    assert isinstance(CliRunner().invoke(app, command).exception, UserError)
    expected = dalsegno.load_model(unbroken.location, trust_code=True).generate("the", 5)
    assert CliRunner().invoke(app, [*command, "--trust-code"]).stdout == expected + "\n"


def test_two_ranks_match_one_under_fsdp_and_then_ddp(new_run, reference):
    run = new_run(*OVERRIDES).train(FSDP, ranks=2, hooks=stop_after(3), code=75)
    assert_close(run.train("parallelism.strategy=ddp", ranks=2), reference(*OVERRIDES))


def test_they_compile_as_one_graph_with_the_plain_gradients(monkeypatch):
    plain = build(mixers=[MIXER], feed_forward=FEED_FORWARD)
    compiled = build(mixers=[MIXER], feed_forward=FEED_FORWARD)
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    torch._dynamo.reset()
    for block in compiled.blocks:
        compile_and_checkpoint(block, "selective", True, False)
    for net in (plain, compiled):
        net(tokens()).sin().mean().backward()
    assert counter.frame_count == 1
    close([p.grad for p in compiled.parameters()], [p.grad for p in plain.parameters()])


@pytest.mark.parametrize("example", ["mixer", "feed_forward"])
def test_tensor_parallelism_is_refused(example):
    with pytest.raises(UserError, match=rf"tensor_degree: .*examples/{example}.py:\w+ has no tensor-parallel plan"):
        dalsegno.load_config(ROOT / f"examples/{example}.yaml", TENSOR)


def test_document_masking_is_refused_before_the_run_is_touched(new_run):
    run = new_run(*OVERRIDES, "data.document_masking=true").train(code=2)
    assert "does not declare supports_document_masking" in run.output
    assert not run.folder.exists()


def test_a_mixer_that_is_not_causal_is_refused_before_the_run_is_touched(new_run):
    run = new_run(f"model.mixers=[{{target: '{__name__}:SeesAhead'}}]").train(code=2)
    assert "SeesAhead is not causal" in run.output
    assert not run.folder.exists()


def test_the_planner_explains_a_forward_that_reads_values():
    config = dalsegno.load_config("tiny", [f"model.feed_forward.target={__name__}:ReadsValues", "model.vocab_size=64"])
    with pytest.raises(UserError, match=r"(?s)ReadsValues cannot be estimated.*device_train_microbatch_size"):
        MemoryEstimator(config, False, torch.float32, False).memory(config.parallelism, 1, 1, 16)


def test_the_planner_sees_their_activations():
    def activations(expansion):
        wider = f"model.feed_forward.args.expansion={expansion}"
        config = dalsegno.load_config("tiny", [*OVERRIDES, wider, "model.vocab_size=64"])
        return MemoryEstimator(config, False, torch.float32, False).memory(config.parallelism, 1, 1, 16).activations

    # Each of 4 blocks saves 4 float32 tensors of hidden units, and they grow by 128 for each of 16 x 128 tokens.
    assert activations(4) - activations(3) >= 4 * 4 * 4 * 128 * 16 * 128


def test_a_stored_model_imports_nothing_without_trust(tmp_path):
    stored = tmp_path / "stored"
    save_ours(stored, **LAYERS)
    code = tmp_path / "layers.py"
    code.write_text(f"open({str(tmp_path / 'imported')!r}, 'w').close()\n")
    record = stored / "dalsegno.json"
    record.write_text(record.read_text().replace(str(ROOT / "examples/mixer.py"), str(code)))

    for load in (
        lambda: dalsegno.load_model(stored),
        lambda: export(str(stored), str(tmp_path / "out")),
        lambda: average_models([str(stored)] * 2, str(tmp_path / "out")),
    ):
        with pytest.raises(UserError, match=r"layers.py:GatedConvolution \(model.mixers.0\).*GEGLU.*--trust-code"):
            load()
    with pytest.raises(UserError, match=r"layers.py:GatedConvolution.*never inherited"):
        dalsegno.load_config("tiny", ["model={}", f"load_path={stored}", "save_folder=null"])
    assert not (tmp_path / "imported").exists()


def test_with_trust_it_is_exported_averaged_and_inherited(tmp_path):
    stored = str(tmp_path / "stored")
    net = save_ours(tmp_path / "stored", **LAYERS)
    assert export(stored, str(tmp_path / "out"), trust_code=True)["format"] == "dalsegno"
    average_models([stored, str(tmp_path / "out")], str(tmp_path / "mean"), trust_code=True)
    mean = dalsegno.load_model(tmp_path / "mean", "cpu", trust_code=True).net
    torch.testing.assert_close(mean.state_dict(), net.state_dict(), rtol=0, atol=0)

    config = dalsegno.load_config("tiny", ["model={}", *OVERRIDES, f"load_path={stored}", "save_folder=null"])
    assert differences(config.model, net.config) == {}


def test_export_and_average_need_the_flag(tmp_path):
    stored = str(tmp_path / "stored")
    save_ours(tmp_path / "stored", **LAYERS)
    for name, *models in (["export", stored], ["average", stored, stored]):
        command = [name, *models, "--out", str(tmp_path / name), "--json"]
        assert "--trust-code" in str(CliRunner().invoke(app, command).exception)
        assert json.loads(CliRunner().invoke(app, [*command, "--trust-code"]).stdout)["format"] == "dalsegno"


def test_eval_needs_the_flag(tmp_path, monkeypatch):
    save_ours(tmp_path / "stored", **LAYERS)
    quiz = tmp_path / "quiz.jsonl"
    quiz.write_text(json.dumps({"context": "a", "choices": ["b", "c"], "label": 0}))
    jobs = []  # The command's ranks are forked here, which saves them the imports.
    monkeypatch.setattr("dalsegno.launch.launcher.launch", lambda job, *_, **__: jobs.append(json.loads(job[0])))
    for flag in ([], ["--trust-code"]):
        CliRunner().invoke(app, ["eval", str(tmp_path / "stored"), "--task", str(quiz), "--device", "cpu", *flag])
    assert "--trust-code" in scored(tmp_path, code=2, **jobs[0])
    assert scored(tmp_path, **jobs[1])["task"] == str(quiz)


def test_the_harness_needs_trust_code(tmp_path):
    pytest.importorskip("lm_eval")
    from dalsegno.harness import HarnessModel

    net = save_ours(tmp_path, **LAYERS)
    for distrust in ("", ",trust_code=false", ",trust_code=no"):
        with pytest.raises(UserError, match="--trust-code"):
            HarnessModel.create_from_arg_string(f"path={tmp_path}{distrust}")
    harness_model = HarnessModel.create_from_arg_string(f"path={tmp_path},device=cpu,trust_code=true")
    close(harness_model.model.net(tokens()), net(tokens()))


def test_a_layer_is_recognised_by_its_class_name_and_args():
    def config(target, **args):
        return ModelConfig(**SMALL, mixers=[{"target": target, "args": args}], feed_forward={"target": target})

    assert differences(config("a.py:Layer"), config("package.b:Layer")) == {}
    assert differences(config("a.py:Layer"), config("a.py:Other")).keys() == {"mixers", "feed_forward"}
    assert differences(config("a.py:Layer"), config("a.py:Layer", size=2)).keys() == {"mixers"}


def test_a_feed_forward_of_the_users_own_is_another_architecture():
    assert list(differences(build().config, build(feed_forward=FEED_FORWARD).config)) == ["feed_forward"]
