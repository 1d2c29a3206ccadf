import gc
import json
import random
import weakref
from types import SimpleNamespace

import pytest
from composer import Callback

from benchmarks import audit
from callbacks.nan_guard import Diverged, NanGuard
from callbacks.update import Update
from llm.config.callbacks import NanGuardConfig
from llm.parallel.shards import local_shard
from llm.training.loss_scaler import LossScaler
from llm.training.step import StepStatus
from tests.harness import ADAM, FSDP, assert_identical, prepare
from tests.hooks import At, Poison, RecordRows, infinite_gradient, infinite_weight, stop_after


def batches(*numbers):
    return [12 * (number - 1) for number in numbers]


def test_infinity_in_one_ranks_gradient_makes_all_skip(new_run):
    run = new_run(*ADAM, FSDP).train("max_duration=3ba", ranks=2)
    before = run.tensors()
    run.train("max_duration=4ba", ranks=2, hooks=[At(4, infinite_gradient, "after_backward", on_rank=1)])
    assert run.saved_steps()[-1] == 4
    assert audit.identical(run.tensors(), before)
    assert run.metrics("guard/skipped") == {4: 1}


def test_a_bad_stretch_is_rolled_back_past_and_stays_skipped_after_a_resume(new_run, tmp_path):
    settings, poison = (*ADAM, "max_duration=10ba", "save_num_checkpoints_to_keep=1"), Poison(batches(5, 6, 7), 1)
    rows = RecordRows(tmp_path)
    run = new_run(*settings).train(ranks=2, hooks=[poison, rows])
    assert "Step 5 is skipped: the loss of rank 1 is not finite" in run.output
    assert "Rolling back to before step 5" in run.output
    assert "Resuming from the checkpoint of step 4" in run.output  # spared, though step 6 was saved since
    assert [rows.by_step()[step][0][0] for step in range(1, 11)] == batches(1, 2, 3, 4, 8, 9, 10, 11, 12, 13)
    assert list(run.metrics("lr")) == list(range(1, 11)) and not run.metrics("guard/skipped")

    stopped = new_run(*settings).train(ranks=2, hooks=[poison, *stop_after(6)], code=75)  # amid the bad stretch
    stopped.train(ranks=2, hooks=[poison, *stop_after(8)], code=75)
    assert_identical(stopped.train(ranks=2), run)


def test_it_starts_over_from_the_seed_and_gives_up_in_the_end(new_run):
    run = new_run("save_interval=null").train(hooks=[Poison(batches(*range(2, 40)))], code=1)
    assert run.output.count("Rolling back") == 3
    assert "Giving up at step 4, after 3 rollbacks" in run.output
    assert len(set(run.metrics("loss/train/total").values()) - {None}) == 1


def test_a_spike_from_planted_data_is_rolled_back_past(new_run, tmp_path, url):
    rng = random.Random(0)
    noise = "".join(chr(rng.randrange(33, 127)) for _ in range(6 * 192))
    (tmp_path / "in.txt").write_text("abcdefgh" * 24 * 40 + noise + "abcdefgh" * 24 * 30)
    prepare([tmp_path / "in.txt"], tmp_path / "data")
    guard = "callbacks.nan_guard={spike_steps: 4, spike_window: 12, extra_batches: 2}"
    data = f"data={{path: {tmp_path / 'data'}, shuffle: false}}"
    run = new_run(ADAM[0], guard, data, "max_duration=60ba", "save_interval=7ba", url=url).train()
    record = json.loads(run.store.read("rollbacks/00001.json"))
    assert (record["onset"], record["skip"]) == (41, [40 * 12, 46 * 12])
    losses = run.metrics("loss/train/total")
    assert list(losses) == list(range(1, 61))
    assert max(losses[step] for step in range(41, 61)) < 2 * losses[40]


def feed(guard, losses):
    for step, loss in enumerate(losses):
        guard.status.loss = loss
        state = SimpleNamespace(timestamp=SimpleNamespace(batch=step + 1), batch={"span": (step, step + 1)})
        guard.batch_end(state, None)


def test_a_spike_is_twenty_steps_six_deviations_above_the_128_before():
    calm = [2.9, 3.1] * 64
    feed(NanGuard(NanGuardConfig(), StepStatus()), calm + [3.59] * 30)
    feed(NanGuard(NanGuardConfig(), StepStatus()), calm + [9.0] * 19 + [3.0])
    with pytest.raises(Diverged) as caught:
        feed(NanGuard(NanGuardConfig(), StepStatus()), calm + [3.61] * 20)
    assert (caught.value.onset_step, caught.value.skipped_range) == (129, (128, 148))


def test_a_stage_with_a_higher_loss_is_no_spike_and_a_later_spike_is_one():
    losses = [2.9, 3.1] * 64 + [4.9, 5.1] * 64
    feed(NanGuard(NanGuardConfig(), StepStatus(), fresh_starts=[128]), losses)
    with pytest.raises(Diverged) as caught:
        feed(NanGuard(NanGuardConfig(), StepStatus(), fresh_starts=[128]), losses + [5.61] * 20)
    assert caught.value.onset_step == 257


def loss_scaler(state):
    return next(callback for callback in state.callbacks if isinstance(callback, Update)).loss_scaler


def raise_the_scale(state):
    loss_scaler(state).scale = 2.0**26


def test_the_scalers_own_overflows_do_not_count(new_run):
    settings = ("precision=amp_fp16", "max_duration=20ba", "scheduler={name: constant}", FSDP)
    run = new_run(*settings).train(ranks=2, hooks=[At(1, raise_the_scale, "batch_start", None)])
    assert list(run.metrics("loss_scale").values())[:5] == [2.0**26, 2.0**25, 2.0**24, 2.0**23, 2.0**22]
    assert "skipped" not in run.output and "Rolling" not in run.output
    assert run.metrics("loss/eval")[20] < run.metrics("loss/eval")[3] - 1
    assert 0.5 < run.metrics("grad_norm")[20] < 10


class GrowEveryThirdStep(Callback):
    def init(self, state, logger):
        scaler = loss_scaler(state)
        scaler.scale = 4.0
        scaler.growth_interval = 3


def test_the_loss_scale_grows_and_resumes_with_its_count_of_good_steps(new_run):
    settings = ("precision=amp_fp16", "max_duration=7ba")
    run = new_run(*settings).train(hooks=[GrowEveryThirdStep()])
    assert list(run.metrics("loss_scale").values()) == [4, 4, 4, 8, 8, 8, 16]

    # Stopped after one growth, and one step towards the next.
    resumed = new_run(*settings).train(hooks=[GrowEveryThirdStep(), *stop_after(4)], code=75)
    assert resumed.saved_steps()[-1] == 4
    resumed.train(hooks=[GrowEveryThirdStep()])
    assert resumed.metrics("loss_scale") == run.metrics("loss_scale")
    assert_identical(resumed, run)


def test_the_loss_scale_doubles_after_2000_good_steps_counted_from_the_last_overflow():
    scaler = LossScaler()

    def scale_after(grad_norms):
        for norm in grad_norms:
            scaler.update(norm, loss_is_finite=True)
        return scaler.scale

    assert scale_after([1.0] * 1999) == 2**16
    assert scale_after([float("inf")]) == 2**15
    assert scale_after([1.0] * 1999) == 2**15
    assert scale_after([1.0]) == 2**16


class ReportSurvivors(Callback):
    """Prints what is left of the last attempt at the moment when the next one builds its model."""

    def batch_end(self, state, logger):
        from dalsegno.training.setup import Setup

        if state.timestamp.batch != 2 or hasattr(ReportSurvivors, "watching"):
            return
        ReportSurvivors.watching = True
        optimizer = state.optimizers[0]
        watched = {"model": state.model, "optimizer": optimizer}
        for name, parameter in state.model.named_parameters():
            watched[name] = local_shard(parameter).untyped_storage()
            for key, value in optimizer.state[parameter].items():
                watched[f"{name}/{key}"] = local_shard(value).untyped_storage()
        references = {name: weakref.ref(value) for name, value in watched.items()}
        del watched, parameter, value
        gc.collect()
        assert all(reference() is not None for reference in references.values())
        build_model = Setup.build_model

        def report_and_build(setup):
            print("survivors:", [name for name, reference in references.items() if reference() is not None], flush=True)
            return build_model(setup)

        Setup.build_model = report_and_build


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(2, ADAM), (2, (FSDP, "optimizer={name: muon}", "callbacks.averaging={a: {}}"))],
    ids=["ddp", "fsdp"],
)
def test_a_roll_back_frees_the_old_model_and_optimizer_before_it_builds_new_ones(new_run, ranks, settings):
    run = new_run(*settings).train(ranks=ranks, hooks=[Poison(batches(3, 4, 5)), ReportSurvivors()])
    assert "Rolling back to before step 3" in run.output
    assert [line for line in run.output.splitlines() if line.startswith("survivors")] == ["survivors: []"] * ranks


def test_state_that_is_not_finite_is_never_saved(new_run):
    run = new_run(FSDP).train(ranks=2, hooks=[At(4, infinite_weight, "batch_end", on_rank=1)], code=1)
    assert "not finite at step 4" in run.output
    assert run.saved_steps() == [2]
