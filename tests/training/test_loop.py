import math

import pytest
import torch
import torch.nn.functional as F

from dalsegno.models.loaded import load_model
from llm.config.optim import AdamWConfig, ConstantConfig, DecayConfig, WSDConfig
from llm.kernels.hardware import listed_flops
from llm.optim.build import build_optimizer
from llm.optim.schedules import lr_multiplier
from tests.data.stored import stored_rows
from tests.harness import ADAM, FSDP
from tests.model.nets import build


@pytest.mark.parametrize(
    ("config", "decay", "after_warmup"),
    [
        (ConstantConfig(), 0, [1, 1, 1, 1]),
        (DecayConfig(name="linear", alpha_f=0.2), 0, [1, 0.8, 0.6, 0.4]),
        (DecayConfig(name="cosine", alpha_f=0.2), 0, [1, 0.6 + 0.4 * 0.5**0.5, 0.6, 0.6 - 0.4 * 0.5**0.5]),
        (WSDConfig(), 2, [1, 1, 1, 0.5]),
        (WSDConfig(shape="sqrt", alpha_f=0.5), 2, [1, 1, 1, 1 - 0.5 * 0.5**0.5]),
    ],
)
def test_schedules(config, decay, after_warmup):
    factors = [lr_multiplier(config, update, total=6, warmup=2, decay=decay) for update in range(6)]
    assert factors == pytest.approx([0.5, 1, *after_warmup])


def test_the_schedule_does_not_lag(reference):
    assert list(reference().metrics("lr").values()) == pytest.approx([0.15, 0.3, 0.3, 0.2325, 0.165, 0.0975])


def test_vectors_do_not_decay_and_every_parameter_is_in_one_group():
    net = build(bias=True, norm="layernorm", tie_embeddings=True)
    optimizer = build_optimizer(AdamWConfig(weight_decay=0.3), net)
    decays = [(id(p), group["weight_decay"]) for group in optimizer.param_groups for p in group["params"]]
    assert sorted(decays) == sorted((id(p), 0.3 * (p.ndim > 1)) for p in net.parameters())


def test_what_a_person_sees(reference):
    run = reference()
    for text in (
        "parameters",
        "1 x CPU",
        "12 sequences of 16 tokens",
        "passes",
        "tokens/s",
        "MFU",
        "left",
        "main is seen 1.",
    ):
        assert text in run.output
    assert all(
        line.startswith(("Run", "  ", "step", "Warning: The run", "Finished")) for line in run.output.splitlines()
    )
    keys = {"lr", "grad_norm", "loss/train/worst_rank", "time/data_wait", "memory/peak_gb", "memory/alloc_retries"}
    assert all(keys | {"throughput/tokens_per_sec", "throughput/mfu"} <= row.keys() for row in run.metrics())
    assert run.saved_steps() == [2, 4, 6]


@pytest.mark.parametrize(("ranks", "settings", "rows"), [(4, (FSDP,), None), (2, ("eval_subset_num_batches=1",), 12)])
def test_validation_counts_each_token_once(new_run, dataset, ranks, settings, rows):
    run = new_run(*ADAM, *settings, "eval_first=true", "max_duration=3ba").train(ranks=ranks)
    net, stored = load_model(run.location, "cpu").net, stored_rows(dataset / "val")
    assert len(stored) > 12
    stored = [torch.tensor(row) for row in stored[:rows]]
    nll = sum(F.cross_entropy(net(row[None])[0, :-1], row[1:], reduction="sum").item() for row in stored)
    tokens, size = sum(len(row) - 1 for row in stored), sum((row[1:] != 256).sum().item() for row in stored)
    first, *_, last = run.metrics()
    assert first["step"] == 0 and first["loss/eval"] > last["loss/eval"]
    assert last["scored_tokens/eval"] == tokens
    assert last["loss/eval"] == pytest.approx(nll / tokens, abs=1e-5)
    assert last["perplexity/eval"] == pytest.approx(math.exp(nll / tokens), rel=1e-5)
    assert last["bits_per_byte/eval"] == pytest.approx(nll / size / math.log(2), rel=1e-5)
    assert last["loss/train/worst_rank"] > last["loss/train/total"]


def test_durations_in_tokens_and_epochs(new_run, dataset):
    run = new_run("max_duration=2ep", "eval_interval=500tok").train()
    steps = math.ceil(2 * len(stored_rows(dataset / "train")) / 12)
    assert list(run.metrics("loss/eval")) == [*range(3, steps, 3), steps]


def test_a_warm_up_as_long_as_the_run_is_refused(new_run):
    assert "scheduler.t_warmup" in new_run("max_duration=1ep", "scheduler.t_warmup=1ep").train(code=2).output


def test_gpu_names_are_matched_whole():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 NVL", "NVIDIA A100-SXM4-80GB", "NVIDIA L40S", "NVIDIA RTX A4000"]
    assert [listed_flops(name) for name in names] == [989e12, 835e12, 312e12, 362e12, None]
