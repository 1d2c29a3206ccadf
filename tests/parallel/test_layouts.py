"""Every layout takes the steps of one rank. SGD, because Adam would hide a wrong scale."""

import json
import random
import re

import numpy as np
import pytest

from tests.harness import ADAM, FSDP, assert_close, assert_identical, prepare
from tests.hooks import stop_after

HYBRID = ("parallelism.strategy=hybrid", "parallelism.shard_degree=2")
UNCLIPPED = ("optimizer.clip_norm=null", "optimizer.lr=0.05", "model.tie_embeddings=true", "objective.z_loss=0.01")


def micro(rows):
    return f"device_train_microbatch_size={rows}"


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, (FSDP, micro(5), "parallelism.recompute=full")),
        (2, (micro(4),)),
        (4, (micro(2), "parallelism.recompute=full")),
        (2, (FSDP, micro(1))),
        (4, (FSDP,)),
        (2, ("parallelism.strategy=hybrid", "parallelism.shard_degree=1")),
        (4, (*HYBRID, micro(2))),
    ],
    ids=str,
)
def test_it_matches_one_rank_across_an_epochs_end(new_run, reference, ranks, layout):
    run = new_run(*UNCLIPPED, *layout).train(ranks=ranks)
    assert run.metrics("epoch")[6] > 1
    assert_close(run, reference(*UNCLIPPED))


def test_clipping_uses_the_global_norm_on_two_nodes(new_run, reference):
    assert min(reference().metrics("grad_norm").values()) > 1
    assert_close(new_run("parallelism.strategy=hybrid").train(ranks=4, nodes=2), reference())


def test_a_clipped_step_has_the_length_asked_for(new_run):
    run = new_run("optimizer.clip_norm=0.5", "scheduler={name: constant}").train("max_duration=1ba")
    before, after = run.tensors(), run.train("max_duration=2ba").tensors()
    assert np.sqrt(sum(np.square(after[name] - before[name]).sum() for name in after)) == pytest.approx(0.15, rel=1e-4)


def test_uneven_masks_give_the_same_gradient_at_any_microbatch_size(new_run, tmp_path):
    rng = random.Random(0)
    with (tmp_path / "in.jsonl").open("w") as file:
        for row in range(24):
            # Nothing is left to score in the first eight rows, a whole batch, once 7 is masked.
            ids = [7] * 9 if row < 8 or row % 5 == 0 else [rng.randrange(8, 99) for _ in range(rng.randint(3, 16))]
            labels = [-100 if rng.random() < 0.4 else token for token in ids[:-1]] + ids[-1:]
            print(json.dumps({"input_ids": ids, "labels": labels}), file=file)
    prepare([tmp_path / "in.jsonl"], tmp_path / "data")
    data = f"data={{path: {tmp_path / 'data'}, shuffle: false, target_mask_individual: 7}}"
    settings = (data, "global_train_batch_size=8", "optimizer.clip_norm=null", "optimizer.lr=0.05")
    whole = new_run(*settings, micro(8)).train()
    assert whole.metrics("loss/train/total")[1] == 0 < whole.metrics("loss/train/total")[2]
    assert_close(new_run(*settings, micro(1)).train(), whole)
    assert_close(new_run(*settings, micro(3), FSDP).train(ranks=2), whole)


def test_in_bf16_fsdp_matches_ddp_within_rounding(new_run, reference):
    ddp, fsdp = (new_run(*UNCLIPPED, "precision=amp_bf16", *layout).train(ranks=2) for layout in ((), (FSDP,)))
    assert_close(fsdp, ddp, tolerance=2**-7)  # bfloat16's spacing at 1
    assert {tensor.dtype for tensor in fsdp.tensors().values()} == {np.dtype("float32")}
    assert fsdp.metrics("loss/train/total")[1] != reference(*UNCLIPPED).metrics("loss/train/total")[1]


@pytest.mark.parametrize(
    ("ranks", "layout"), [(4, ()), (2, (FSDP, "parallelism.recompute=full")), (4, HYBRID)], ids=str
)
def test_a_stopped_run_with_dropout_ends_bitwise_equal(new_run, ranks, layout):
    run = new_run(*ADAM, *layout).train(ranks=ranks, hooks=stop_after(3, on_rank=1), code=75)
    assert_identical(run.train(ranks=ranks), new_run(*ADAM, *layout).train(ranks=ranks))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [(), (FSDP,)], ids=str)
def test_the_tuned_gpu_path_follows_the_cpu_and_resumes_bitwise(new_run, reference, layout):
    tuned = new_run(*UNCLIPPED, *layout, "device=gpu").train()
    assert re.search(r"amp_bf16, (flash|cudnn) attention, (Triton loss, )?compiled", tuned.output), tuned.output
    assert tuned.metrics("loss/train/total") == pytest.approx(
        reference(*UNCLIPPED).metrics("loss/train/total"), rel=0.02
    )
    exact = (*ADAM, *layout, "device=gpu", "deterministic=true")
    assert_identical(new_run(*exact).train(hooks=stop_after(3), code=75).train(), new_run(*exact).train())
