"""One wrong bit in a replica stops the job. Every other test with several ranks shows that a healthy run passes."""

import functools
import socket
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from dalsegno.config.load import load_config
from dalsegno.training import callback_list
from llm.parallel.replicas import Mismatch, chunk_sums, find_mismatches, tensor_parallel_copies_are_exact
from llm.parallel.shards import local_shard
from tests.harness import ADAM, FSDP, TENSOR, assert_identical
from tests.hooks import At

HYBRID = ("parallelism.strategy=hybrid", "parallelism.shard_degree=2")
BIASES = "model.moe={num_experts: 4, top_k: 2, hidden_size: 16, balance: loss_free}"
CUSTOM_OPTIMIZER = "optimizer={target: 'torch.optim:SGD', lr: 0.1}"
EVERY_STEP = "callbacks.replica_check.batch_interval=1"


def checksum(tensor):
    return [int(value) for value in chunk_sums(tensor, torch.arange(1, 16, 2))]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_checksum_changes_with_every_bit_and_with_the_order(dtype):
    tensor = torch.linspace(-1, 2, 11).to(dtype)
    expected = checksum(tensor)
    assert checksum(tensor.clone()) == expected
    for bit in range(8 * tensor.nbytes):
        damaged = tensor.clone()
        damaged.view(torch.uint8)[bit // 8] ^= 1 << bit % 8
        assert checksum(damaged) != expected
    assert checksum(tensor[[1, 0, *range(2, 11)]]) != expected
    assert checksum(torch.cat([-tensor[:2], tensor[2:]])) != expected


@pytest.mark.parametrize(
    ("values", "suspects", "majority"),
    [("aba", [1], [0, 2]), ("baaa", [0], [1, 2, 3]), ("ab", [0, 1], []), ("aabb", [0, 1, 2, 3], [])],
)
def test_the_ranks_outside_the_majority_are_suspects(values, suspects, majority):
    by_rank = [
        {"all": {"equal": b"", "w": value.encode()}, rank: {"shard": bytes(rank)}} for rank, value in enumerate(values)
    ]
    assert find_mismatches(by_rank) == [Mismatch("w", suspects, majority)]


@pytest.mark.parametrize(
    ("device", "shards", "replicas", "exact"),
    [("cpu", 8, 4, True), ("cuda", 2, 2, True), ("cuda", 3, 1, False), ("cuda", 1, 3, False)],
)
def test_tensor_parallel_copies_are_compared_only_where_their_sums_have_one_order(device, shards, replicas, exact):
    layout = SimpleNamespace(device=torch.device(device), dp_shard_size=shards, dp_replicate_size=replicas)
    assert tensor_parallel_copies_are_exact(layout) == exact


def flip_last_bit(name, state, optimizer_key=None):
    net = getattr(state.model, "module", state.model).net
    tensor = dict([*net.named_parameters(), *net.named_buffers()])[name]
    if optimizer_key:
        tensor = state.optimizers[0].state[tensor][optimizer_key]
    local_shard(tensor).view(-1).view(torch.int32)[0] ^= 1


def flip(step, name, on_rank, **options):
    return [At(step, functools.partial(flip_last_bit, name, **options), "batch_end", on_rank)]


def test_a_wrong_replica_is_named_and_not_saved_and_a_restart_cures_it(new_run, reference):
    run = new_run(*ADAM).train(ranks=3, hooks=flip(4, "norm.weight", 1, optimizer_key="exp_avg"), code=69)
    finding = f"After step 4, the optimizer's exp_avg of norm.weight on rank 1 ({socket.gethostname()}) differs"
    assert finding in run.output
    assert 4 not in run.saved_steps()
    assert_identical(run.train(ranks=3), reference(*ADAM, ranks=3))


@pytest.mark.parametrize(
    ("layout", "ranks", "name", "holders"),
    [
        pytest.param(HYBRID, 4, "embedding.weight", (1, 3), marks=pytest.mark.slow),
        (TENSOR, 2, "norm.weight", (0, 1)),
        ((FSDP, BIASES), 2, "blocks.1.ffn.router.selection_bias", (0, 1)),
    ],
    ids=["hybrid", "tensor", "bias"],
)
def test_between_saves_both_of_two_replicas_are_named(new_run, layout, ranks, name, holders):
    run = new_run(*layout, EVERY_STEP, "save_interval=null").train(ranks=ranks, hooks=flip(2, name, 1), code=69)
    first, second = (f"rank {rank} ({socket.gethostname()})" for rank in holders)
    assert f"After step 2, {name} differs between {first} and {second}," in run.output


@pytest.mark.parametrize(
    ("settings", "other_rank", "notice"),
    [
        (["callbacks.replica_check=null"], None, None),
        ([CUSTOM_OPTIMIZER], None, "your optimizer may round differently"),
        ([], "another GPU", "ranks with other hardware"),
    ],
    ids=["off", "custom-optimizer", "other-hardware"],
)
def test_it_is_off_where_replicas_may_differ(monkeypatch, settings, other_rank, notice):
    log = mock.Mock()
    monkeypatch.setattr(callback_list, "log", log)
    assert build(settings, other_rank) == []
    assert notice in log.info.call_args.args[0] if notice else not log.info.called


@pytest.mark.parametrize("settings", [[], [CUSTOM_OPTIMIZER, "callbacks.replica_check.custom_optimizer=true"]])
def test_it_is_on_otherwise(settings):
    assert len(build(settings)) == 1


def build(settings, other_rank=None):
    ranks = SimpleNamespace(world_size=2, all_gather=lambda own: [own, other_rank or own])
    layout = SimpleNamespace(ranks=ranks, device=torch.device("cpu"))
    setup = SimpleNamespace(config=load_config("tiny", settings), parallel_dims=layout)
    return callback_list._replica_check(setup, SimpleNamespace(eval_weights=None))


@pytest.mark.parametrize(
    ("device", "optimizer", "layout"),
    [
        pytest.param("cpu", "muon", (), marks=pytest.mark.slow),
        pytest.param("cpu", "schedule_free", TENSOR, marks=pytest.mark.slow),
        pytest.param("gpu", "muon", (HYBRID[0], "parallelism.shard_degree=1", "compile=false"), marks=pytest.mark.gpu),
    ],
    ids=["ddp", "tensor", "gpus"],
)
def test_a_healthy_run_passes_at_every_step(new_run, device, optimizer, layout):
    if device == "gpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    settings = (f"optimizer={{name: {optimizer}}}", "scheduler={name: constant}", "model.dropout=0.2", BIASES)
    run = new_run(*settings, *layout, EVERY_STEP, "callbacks.averaging={a: {}}", f"device={device}").train(ranks=2)
    assert "Replicas are not compared" not in run.output
