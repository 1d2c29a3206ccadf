"""A number of ranks that does not divide the global batch takes the steps of one rank. SGD shows a wrong scale."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm.shares import BatchShares
from tests.harness import FSDP, TENSOR, assert_close
from tests.hooks import At, RecordRows, stop_after

UNCLIPPED = ("optimizer.clip_norm=null", "optimizer.lr=0.05", "max_duration=4ba")
EXPERTS = "model.moe={num_experts: 4, top_k: 2, hidden_size: 16, z_loss: 0.01}"
BIASES = (EXPERTS, "model.moe.balance=loss_free")
FLOW = ("objective={name: flow_matching, cond_dim: 8, loss: generalized_kl, elbo_levels: 1}",)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 64), st.integers(0, 500), st.integers(1, 40))
def test_the_shares_cover_the_batch_and_fill_whole_microbatches(ranks, more_sequences, limit):
    batch = list(range(ranks + more_sequences))
    shares = BatchShares(len(batch), ranks)
    parts = [batch[shares.of_rank(rank)] for rank in range(ranks)]
    assert [sequence for part in parts for sequence in part] == batch
    assert {len(part) for part in parts} <= {shares.largest, max(shares.largest - 1, 1)}

    size = shares.microbatch_size(limit)
    assert size <= limit
    if len(batch) % ranks == 0:
        assert (size, shares.padding_fraction(size)) == (min(limit, len(batch) // ranks), 0)
        return
    num_microbatches, remainder = divmod(shares.padded_size(size), size)
    assert remainder == 0
    assert (num_microbatches - 1) * limit < shares.largest <= num_microbatches * size
    assert num_microbatches * (size - 1) < shares.largest
    assert size in shares.microbatch_choices()


def assert_same_run(run, one_rank):
    assert_close(run, one_rank)
    for row, expected in zip(run.metrics(), one_rank.metrics(), strict=True):
        assert np.isfinite(row["loss/train/worst_rank"])
        for key in expected:
            if key.startswith(("loss/", "tokens", "scored_tokens", "elbo", "moe/")) and "worst_rank" not in key:
                assert row[key] == pytest.approx(expected[key], rel=1e-5, abs=1e-5), key


def check_sample_count(state):
    assert int(state.timestamp.sample) == 2 * 7 + 2 * 10


def test_a_staged_run_moves_from_two_ranks_to_three(new_run, dataset, tmp_path):
    sources = {name: {"path": str(dataset), "weight": 1} for name in "ab"}
    common = (
        *UNCLIPPED,
        f"data={json.dumps({'sources': sources})}",
        "global_train_batch_size=7",
        "stages=[{name: first, duration: 2ba}, {name: second, global_train_batch_size: 10}]",
        "device_train_microbatch_size=3",
    )
    rows = {name: RecordRows(tmp_path / name) for name in ("one", "several")}
    for recorder in rows.values():
        recorder.folder.mkdir()
    one_rank = new_run(*common).train(hooks=[rows["one"]])

    run = new_run(*common).train(ranks=2, hooks=[rows["several"], *stop_after(1)], code=75)
    assert "2 at a time on each rank, 12.5% of the work is padding" in run.output
    run.train(FSDP, ranks=3, hooks=[rows["several"], At(4, check_sample_count, "batch_end")])
    assert_same_run(run, one_rank)
    assert "loss/train/source/b" in run.metrics()[-1]
    assert rows["several"].by_step() == rows["one"].by_step()


@pytest.mark.parametrize(
    ("model", "ranks", "layout"),
    [
        ((*FLOW, EXPERTS), 2, ()),
        (
            (*BIASES, "objective={name: multi_token, heads: 2}", "model.n_layers=3"),
            2,
            (FSDP, "parallelism.expert_degree=2"),
        ),
        pytest.param((EXPERTS,), 4, (*TENSOR, "parallelism.defer_gradient_sync=true"), marks=pytest.mark.slow),
        pytest.param(
            ("objective={name: custom, target: 'examples.objective:LabelSmoothing'}",), 2, (), marks=pytest.mark.slow
        ),
    ],
    ids=["flow-ddp", "multi-token-expert-parallel", "tensor-parallel", "custom"],
)
def test_a_microbatch_with_only_padding_counts_for_nothing(new_run, model, ranks, layout):
    common = (*UNCLIPPED, *model, "global_train_batch_size=3")
    run = new_run(*common, *layout, "device_train_microbatch_size=1").train(ranks=ranks)
    assert "25.0% of the work is padding" in run.output
    assert_same_run(run, new_run(*common).train())
