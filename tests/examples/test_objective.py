"""A user's own objective, with the one in examples/."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F

import dalsegno
from benchmarks.memory import PeakMemoryTracker
from dalsegno import CausalObjective, UserError
from dalsegno.models.exporting import export
from dalsegno.planning.sizing import MemoryEstimator
from examples.objective import LabelSmoothing
from llm.batch import split_batch
from llm.config.objective import CustomObjectiveConfig
from llm.model.transformer import HeadSpec
from llm.objectives.build import build_objective
from llm.objectives.next_token import NextToken
from tests.harness import ROOT, TENSOR, assert_close, assert_identical
from tests.hooks import stop_after
from tests.model.nets import batch_of, build, close, tokens
from tests.model.stock import scored

EXAMPLE = dalsegno.load_config(ROOT / "examples/objective.yaml").objective
OVERRIDES = (f"objective.target={ROOT / EXAMPLE.target}", f"objective.args={json.dumps(EXAMPLE.args)}")


def gradients(loss, net):
    return torch.autograd.grad(loss, list(net.parameters()))


def test_microbatches_add_up_to_torchs_mean_over_the_batch():
    net, objective, ids = build(), LabelSmoothing(0.2), tokens()
    labels = ids.masked_fill(tokens(seed=2) < 40, -100)
    outputs = [objective(net, part) for part in split_batch(batch_of(objective, ids, labels), 2)]
    logits, targets = net(ids)[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    expected = F.cross_entropy(logits, targets, label_smoothing=0.2)
    loss = sum(output.loss for output in outputs)
    assert len(outputs) > 1
    close(loss, expected)
    close(gradients(loss, net), gradients(expected, net))
    close(sum(output.nll for output in outputs) / (targets != -100).sum(), F.cross_entropy(logits, targets))


def test_the_routers_losses_are_added():
    net, ids = build(moe={"num_experts": 4, "top_k": 2, "balance": "per_sequence", "z_loss": 0.1}), tokens()
    ours, built_in = (each(net, batch_of(each, ids)) for each in (LabelSmoothing(0.0), NextToken()))
    assert ours.terms.keys() == {"language", "balance", "router_z"}
    close(ours.terms, built_in.terms)
    close(gradients(ours.loss, net), gradients(built_in.loss, net))


class LateTokens(CausalObjective):
    def transform(self, batch):
        batch["labels"][:, :5] = -100
        return batch

    def token_losses(self, logits, batch):
        return {"one": torch.ones_like(logits[..., 0]), "two": torch.full_like(logits[..., 0], 2.0)}


def test_a_transformed_batch_is_counted_and_each_term_is_a_mean_over_its_targets():
    ids = tokens()
    batch = batch_of(LateTokens(), ids, ids.clone())
    assert batch["counts"]["targets"] == ids[:, 5:].numel()
    output = LateTokens()(build(), batch)
    assert output.loss == 3 and output.terms == {"one": 1, "two": 2}


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"token_losses": lambda self, logits, batch: logits.mean()}, "one loss for each position"),
        ({"token_losses": lambda self, logits, batch: {"total": logits[..., 0]}}, "the run logs itself"),
        ({"transform": lambda self, batch: None}, "must return the batch"),
        ({"transform": lambda self, batch: batch | {"labels": batch["labels"][:, 1:]}}, "must keep the shape"),
        ({"transform": lambda self, batch: batch | {"ramp": torch.ones(99)}}, "one entry for each"),
        ({"transform": lambda self, batch: batch | {"counts": {"weight": 1.5}}}, "Python ints"),
    ],
)
def test_results_that_would_give_a_wrong_mean_are_refused(methods, message):
    objective = type("Faulty", (LabelSmoothing,), methods)()
    with pytest.raises(UserError, match=message):
        objective(build(), batch_of(objective, tokens()))


class TwoHeads(LabelSmoothing):
    head_spec = HeadSpec(heads=2)


class WithParameters(LabelSmoothing):
    def __init__(self):
        self.probe = torch.nn.Linear(2, 2)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("collections:Counter", "is not a dalsegno.CausalObjective"),
        ("dalsegno:CausalObjective", "token_losses"),
        (f"{__name__}:TwoHeads", "causal, with one head"),
        (f"{__name__}:WithParameters", "neither updated nor saved"),
    ],
)
def test_a_class_that_cannot_train_correctly_is_refused(target, message):
    with pytest.raises(UserError, match=message):
        build_objective(CustomObjectiveConfig(target=target), build().config)


class WritesToLogits(LabelSmoothing):
    def token_losses(self, logits, batch):
        return super().token_losses(logits.mul_(1.0), batch)


def test_tensor_parallel_ranks_with_microbatches_match_one_rank(new_run, reference):
    run = new_run(f"objective.target={__name__}:WritesToLogits", *TENSOR, "device_train_microbatch_size=5")
    assert_close(run.train(ranks=2), reference(*OVERRIDES))


def test_two_ranks_match_one(new_run, reference):
    assert_close(new_run(*OVERRIDES).train(ranks=2), reference(*OVERRIDES))


def test_it_resumes_bitwise_from_a_moved_file_and_not_with_another_class(new_run, reference, tmp_path):
    run = new_run(*OVERRIDES).train(hooks=stop_after(3), code=75)
    run.train(f"objective={{target: '{__name__}:LateTokens'}}", code=2)
    assert "objective.target: " in run.output and "does not fit this run" in run.output
    moved = shutil.copy(ROOT / "examples/objective.py", tmp_path / "moved.py")
    assert_identical(run.train(f"objective.target={moved}:LabelSmoothing"), reference(*OVERRIDES))


def test_a_stored_model_is_used_without_importing_its_objective(reference, dataset, tmp_path):
    run = reference(*OVERRIDES)
    assert dalsegno.load_model(run.location, "cpu").generate("the", 4, temperature=0).startswith("the")

    # Point an export at a file that leaves a trace when it is imported.
    exported, trace = tmp_path / "export", tmp_path / "imported"
    export(run.location, str(exported), format="dalsegno")
    (tmp_path / "traced.py").write_text(f"open({str(trace)!r}, 'w').close()")
    record = json.loads((exported / "dalsegno.json").read_text())
    assert json.dumps(record).count(str(ROOT / "examples/objective.py")) == 1
    retargeted = json.dumps(record).replace(str(ROOT / "examples/objective.py"), str(tmp_path / "traced.py"))
    (exported / "dalsegno.json").write_text(retargeted)

    assert dalsegno.load_model(str(exported), "cpu").generate("the", 4, temperature=0).startswith("the")
    result = scored(tmp_path / "eval", model=str(exported), data=str(dataset))
    assert result["loss"] == pytest.approx(run.metrics("loss/eval")[6], abs=1e-5)
    new_phase = ["model={}", f"load_path={exported}", "load_weights_only=true", f"save_folder={tmp_path / 'next'}"]
    with pytest.raises(UserError, match="Set `objective`"):
        dalsegno.load_config(run.config, new_phase)
    assert dalsegno.load_config(run.config, [*new_phase, "objective.name=next_token"]).objective.name == "next_token"
    assert not trace.exists()


def test_the_plan_allows_for_the_full_logits():
    overrides = ["model.vocab_size=8192", "model.d_model=16", "model.n_layers=1", "callbacks.averaging={}"]
    config = dalsegno.load_config(ROOT / "examples/objective.yaml", overrides)
    estimator = MemoryEstimator(config, gpu=False, dtype=torch.float32, compile=False)
    net, objective, peak = build(128, **config.model.model_dump()), LabelSmoothing(), PeakMemoryTracker([])
    with peak:
        objective(net, batch_of(objective, tokens(4, 128))).loss.backward()
    assert 1 <= estimator.memory(config.parallelism, 1, 1, 4).activations / peak.peak_bytes < 1.6


@pytest.mark.parametrize(("new_documents", "bound"), [([0, 0, 1, 1], 2), ([0, 1, 2, 3], None)])
def test_a_transform_that_changes_the_documents_voids_their_bound(new_documents, bound):
    class Renumbering(LateTokens):
        def transform(self, batch):
            batch["documents"][0] = torch.tensor(new_documents)
            return batch

    ids = torch.ones(1, 4, dtype=torch.long)
    documents = torch.tensor([[0, 0, 1, 1]])
    batch = {"input_ids": ids, "labels": ids, "documents": documents, "max_documents": 2, "counts": {}}
    assert Renumbering().prepare(batch).get("max_documents") == bound
