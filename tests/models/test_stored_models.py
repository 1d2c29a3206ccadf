"""Runs that end in an export, start from an import, or score tasks on the way."""

import json
import shutil

import pytest
import torch
import transformers
from tokenizers.processors import TemplateProcessing
from typer.testing import CliRunner

from dalsegno.commands.cli import app
from dalsegno.config.load import load_config
from dalsegno.models.exporting import export
from dalsegno.models.loaded import load_model
from llm.data.tokenizer import load_tokenizer
from llm.errors import UserError
from tests.harness import ADAM, FSDP, TENSOR, Launch, assert_identical, command, prepare, train_rank
from tests.hooks import stop_after
from tests.model.nets import close, tokens
from tests.model.stock import load_stock, save_ours, save_stock, scored

SHRUNK = (
    "max_seq_len=16", "max_duration=2ba", "global_train_batch_size=4", "device=cpu", "eval_interval=null",
    "scheduler={name: constant}", "optimizer.lr=0.05", "model.vocab_size=null", "model.d_model=32", "model.n_heads=4",
    "model.n_kv_heads=2", "model.n_layers=2", "model.ffn_hidden_size=48",
)  # fmt: skip
EXPERTS = (FSDP, "parallelism.expert_degree=2", "model.moe={num_experts: 4, top_k: 2}")


@pytest.mark.parametrize(
    ("recipe", "held_by", "more"),
    [
        ("125m", "Starcoder2", ()),
        ("1b", "Llama", ()),
        ("7b", "Qwen3", ()),
        ("moe-1b", "Qwen3Moe", ("model.moe.hidden_size=8", "parallelism.expert_degree=2")),
        ("mtp-1b", "Llama", ("model.n_layers=5",)),
    ],
)
@torch.no_grad()
def test_a_recipe_trained_on_two_ranks_runs_in_transformers(dataset, tmp_path, recipe, held_by, more):
    arguments = [recipe, *SHRUNK, *more, f"data.path={dataset}", f"save_folder={tmp_path / 'run'}"]
    Launch(tmp_path, train_rank, (arguments, []), ranks=2).expect()
    result = export(str(tmp_path / "run"), str(tmp_path / "out"))
    assert ("3 of 4 prediction heads" in result.get("left_out", "")) == (recipe == "mtp-1b")
    theirs, ids = load_stock(tmp_path / "out"), tokens(length=16)
    assert type(theirs).__name__ == f"{held_by}ForCausalLM"
    close(theirs(ids).logits, load_model(tmp_path / "run", "cpu").net(ids))


def test_an_import_trains_on_spread_experts_and_resumes_without_its_source(new_run, corpus, tmp_path):
    save_stock(tmp_path / "hf", "Mixtral", num_local_experts=4)
    run = new_run("model={}", f"load_path={tmp_path / 'hf'}", "eval_first=true", "max_duration=4ba", *EXPERTS[:2])
    raw = f"data={{path: {corpus}, validation: {{all: {corpus}}}}}"  # which takes the model's tokenizer
    run.train(raw, ranks=2, hooks=stop_after(2), code=75)
    alone = scored(tmp_path, model=str(tmp_path / "hf"), data=str(corpus), seq_len=16)
    assert run.metrics("loss/eval")[0] == pytest.approx(alone["loss"], abs=1e-5)
    shutil.rmtree(tmp_path / "hf")
    assert "Resuming from the checkpoint of step 2" in run.train(raw, "parallelism.expert_degree=1").output
    assert run.metrics("loss/eval")[4] < alone["loss"]


def test_a_warm_start_swaps_positions_for_rope_and_pools_kv_heads(new_run, tmp_path):
    theirs = save_stock(tmp_path / "hf", "GPT2").transformer
    run = new_run("model={}", f"load_path={tmp_path / 'hf'}", "optimizer.lr=1e-30", "max_duration=3ba", FSDP)
    assert "model.norm: layernorm -> rmsnorm" in run.train("model.norm=rmsnorm", code=2).output
    run.train("model.positions=rope", "model.n_kv_heads=2", ranks=2)
    assert "model.positions: learned -> rope" in run.output and "model.n_kv_heads: 4 -> 2" in run.output
    net, joined = load_model(run.location, "cpu").net, theirs.h[1].attn.c_attn
    assert net.positions is None
    close(net.embedding.weight[:257], theirs.wte.weight, 0)
    for ours, heads in (
        (net.blocks[1].mixer.k.weight, joined.weight.T[32:64]),
        (net.blocks[1].mixer.v.bias, joined.bias[64:]),
    ):
        a, b, c, d = heads.chunk(4)
        close(ours, torch.cat([a + b, c + d]) / 2, 1e-7)


def test_a_config_takes_only_the_architecture_that_it_leaves_open(tmp_path):
    save_ours(tmp_path / "own", dropout=0.3, rope_theta=7, moe={"num_experts": 4, "top_k": 2, "z_loss": 1})
    start = [f"load_path={tmp_path / 'own'}", f"save_folder={tmp_path / 'run'}"]
    model = load_config("tiny", [*start, "model={moe: {jitter: 0.1}}"]).model
    assert (model.d_model, model.rope_theta, model.moe.num_experts) == (32, 7, 4)
    assert (model.dropout, model.moe.z_loss, model.moe.jitter) == (0, 0, 0.1)
    assert load_config("tiny", start).model == load_config("tiny").model
    with pytest.raises(UserError, match=r"1 mistake.*\n.*did you mean seed"):
        load_config("tiny", ["load_path=nowhere", "model={}", "sed=1"])


@pytest.fixture(scope="module")
def task(documents, tmp_path_factory):
    """Lengths differ so much that two ranks need different numbers of passes."""
    rows = [
        {
            "query": text[:9],
            "choices": [text[9:14] + ".", *(other[:30] for other in documents[: 1 + 4 * (n % 2)])],
            "gold": n % 3 % 2,
        }
        for n, text in enumerate(documents[20:27])
    ]
    path = tmp_path_factory.mktemp("task") / "task.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.slow
def test_tasks_and_eval_agree_and_leave_training_as_it_was(new_run, dataset, task, tmp_path):
    settings = (*ADAM, *EXPERTS, "optimizer={name: schedule_free, lr: 0.01}", "scheduler={t_warmup: 2ba}")
    settings += ("data.document_masking=true", "callbacks.averaging={slow: {decay: 0.5}}", "max_duration=4ba")
    run = new_run(*settings, f"eval_tasks.cats={task}", f"eval_tasks.one={{path: {task}, limit: 1}}").train(ranks=2)
    assert_identical(run, new_run(*settings).train(ranks=2))
    assert list(run.metrics("acc/cats")) == list(run.metrics("acc_norm/one")) == [3, 4]

    options = ["--data", dataset, "--task", task, "--endings", "--device", "cpu", "--json"]
    found, last = json.loads(command("eval", run.location, *options, "-n", 2).stdout), run.metrics()[-1]
    assert (found["items"], found["acc"], found["acc_norm"]) == (7, last["acc/cats"], last["acc_norm/cats"])
    for key in ("loss", "perplexity", "bits_per_byte", "scored_tokens"):
        assert found[key] == pytest.approx(last[f"{key}/eval"], rel=1e-5)
    assert 0 < found["correct"] == sum(min(nll) == nll[n % 3 % 2] for n, nll in enumerate(found["ending_nll"])) < 7
    alone = scored(tmp_path, model=run.location, task={"path": str(task)}, endings=True, batch_tokens=1)
    close(alone["ending_nll"], found["ending_nll"], 1e-4)
    averaged = scored(tmp_path, model=run.location, data=str(dataset), average="slow")
    assert averaged["loss"] == pytest.approx(last["loss/average/slow/eval"], rel=1e-5)


def test_each_command_takes_an_average(new_run, tmp_path):
    def printed(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout

    run, slow = new_run("callbacks.averaging={slow: {decay: 0.9}}").train(), ("--average", "slow")
    steps = [run.folder / f"checkpoints/step-{step}" for step in (4, 6)]
    early, late = (load_model(step, "cpu", "slow") for step in steps)
    text = printed("generate", run.location, *slow, "--prompt", "the", "--device", "cpu")
    assert (
        text.replace("\r\n", "\n")
        == late.generate("the") + "\n"
        != load_model(run.location, "cpu").generate("the") + "\n"
    )
    result = json.loads(printed("export", run.location, *slow, "--out", tmp_path / "hf", "--dtype", "bf16", "--json"))
    assert result["class"] == "LlamaForCausalLM"
    close(load_stock(tmp_path / "hf").model.norm.weight, late.net.norm.weight.bfloat16().float(), 0)
    printed("average", *steps, *slow, "--weights", "1,3", "--out", tmp_path / "mean")
    expected = (early.net.output.weight + 3 * late.net.output.weight) / 4
    close(load_model(tmp_path / "mean", "cpu").net.output.weight, expected, 1e-6)


def test_tasks_without_a_validation_set(new_run, task):
    settings = ("data.validation={}", "eval_first=true", "eval_interval=4ba", f"eval_tasks.cats={task}")
    run, split = new_run(*settings).train(), new_run(*settings, *TENSOR).train(ranks=2)
    assert all(split.metrics(key) == run.metrics(key) for key in ("acc/cats", "acc_norm/cats"))
    assert list(run.metrics("acc/cats")) == [0, 4, 6] and not run.metrics("loss/eval")


@pytest.mark.parametrize("bos", [True, False])
def test_a_start_token_is_added_exactly_if_training_had_it(new_run, corpus, tmp_path, bos):
    tokenizer = load_tokenizer("bytes").backend
    tokenizer.add_special_tokens(["<s>"])
    if not bos:  # so that the file is wrong in both cases
        tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>"}))
    prepare([corpus], tmp_path / "data", tokenizer=str(tmp_path / "tokenizer.json"), bos=bos)
    run, out = new_run(f"data.path={tmp_path / 'data'}", "max_duration=3ba").train(), tmp_path / "out"
    export(run.location, str(out))
    given = transformers.AutoTokenizer.from_pretrained(out)("the", return_tensors="pt")
    assert given.input_ids.tolist() == [[257] * bos + list(b"the")]
    for model in (load_model(run.location, "cpu"), load_model(out, "cpu")):
        seen = []
        model.net.register_forward_pre_hook(lambda _, inputs, seen=seen: seen.append(inputs[0].tolist()))
        model.generate("the", 1)
        assert seen == [given.input_ids.tolist()]


def test_a_flow_has_a_loss_and_no_tasks(new_run, dataset, task, tmp_path):
    save_ours(tmp_path / "flow", {"name": "flow_matching", "cond_dim": 8})
    assert "elbo" in scored(tmp_path, model=str(tmp_path / "flow"), data=str(dataset))
    assert "flow-matching" in scored(tmp_path, code=2, model=str(tmp_path / "flow"), task={"path": str(task)})
    assert "eval_tasks: a flow" in new_run("objective.name=flow_matching", f"eval_tasks.a={task}").train(code=2).output


def test_data_of_another_tokenizer_is_refused(corpus, tmp_path):
    save_ours(tmp_path / "model")
    prepare([corpus], tmp_path / "bpe", tokenizer="train:270")
    assert "tokenizers differ" in scored(tmp_path, code=2, model=str(tmp_path / "model"), data=str(tmp_path / "bpe"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval", "run"], "--data, --task"),
        (["eval", "run", "--data", "a", "--convention", "token"], "needs --task"),
        (["average", "a", "b", "--out", "c", "--weights", "1;2"], "commas"),
    ],
)
def test_a_mistaken_command_line(arguments, message):
    assert message in command(*arguments, code=2).stderr
