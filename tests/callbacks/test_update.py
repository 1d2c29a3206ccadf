"""The update on one rank, with gradients small enough to work out by hand."""

import math
from types import SimpleNamespace

import pytest
import torch

from callbacks.update import Update
from llm.training.loss_scaler import LossScaler
from llm.training.step import StepStatus

pytestmark = pytest.mark.usefixtures("one_rank_group")


def run_step(gradient, *, scale=None, skip_non_finite=True):
    """One step on the loss `weight . gradient`, clipped to norm 1."""
    scaler = None if scale is None else LossScaler(initial_scale=scale)
    update = Update(StepStatus(), clip_norm=1.0, skip_non_finite=skip_non_finite, loss_scaler=scaler, router_loads=None)
    weight = torch.full((2,), 1e-30, requires_grad=True)
    loss = weight @ torch.tensor(gradient)
    state = SimpleNamespace(
        outputs=SimpleNamespace(nll=loss.detach(), loss=loss),
        loss={"total": loss},
        optimizers=[torch.optim.SGD([weight])],
        batch={"counts": {"targets": 1}},
        device=SimpleNamespace(tensor_to_device=lambda tensor: tensor),
        timestamp=SimpleNamespace(batch=0),
    )
    metrics = {}
    logger = SimpleNamespace(log_metrics=metrics.update)
    update.after_forward(state, logger)
    update.before_backward(state, logger)
    loss.backward()
    update.after_train_batch(state, logger)
    return SimpleNamespace(grad=weight.grad, status=update.status, scaler=scaler, metrics=metrics)


@pytest.mark.parametrize("scale", [None, 1024.0])
@pytest.mark.parametrize(("gradient", "norm", "clipped"), [([3.0, 4.0], 5, [0.6, 0.8]), ([0.3, 0.4], 0.5, [0.3, 0.4])])
def test_the_gradient_is_unscaled_before_it_is_measured_and_clipped(scale, gradient, norm, clipped):
    step = run_step(gradient, scale=scale)
    assert step.metrics["grad_norm"] == pytest.approx(norm)
    assert step.grad.tolist() == pytest.approx(clipped)
    assert not step.status.skipped


@pytest.mark.parametrize("skip_non_finite", [True, False])
def test_an_overflow_halves_the_scale_and_skips_the_step_with_no_alarm(skip_non_finite):
    step = run_step([1e10, 0.0], scale=2.0**100, skip_non_finite=skip_non_finite)
    assert step.grad is None and step.status.skipped and step.status.overflow
    assert (step.metrics["loss_scale"], step.scaler.scale) == (2.0**100, 2.0**99)
    assert "guard/skipped" not in step.metrics


def test_a_loss_that_is_not_finite_skips_the_step_and_leaves_the_scale():
    step = run_step([math.nan, 0.0], scale=1024.0)
    assert step.grad is None and step.status.skipped and not step.status.overflow
    assert (step.metrics["guard/skipped"], step.metrics["guard/rank"], step.scaler.scale) == (1, 0, 1024.0)


def test_without_the_nan_guard_no_step_is_skipped_as_not_finite():
    step = run_step([math.nan, 0.0], skip_non_finite=False)
    assert step.grad is not None and not step.status.skipped
