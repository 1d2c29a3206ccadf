"""The rule that names a slow rank, on a made-up clock, and its wiring in a run."""

import random
import socket
import time
from types import SimpleNamespace
from unittest import mock

import pytest
from composer import Callback

from callbacks import straggler_monitor
from callbacks.straggler_monitor import StragglerMonitor
from llm.config.callbacks import StragglersConfig
from llm.training.step import StepStatus
from tests.harness import FSDP
from tests.hooks import rank


def simulate(delay, phase="compute", ranks=4, steps=201, step_seconds=1.0):
    """Run ranks in lockstep, each late by `delay(step, rank)`. Returns rank 0's metrics by step, and its warnings."""
    now = [0.0] * ranks
    hosts = [f"node-{own // 2}" for own in range(ranks)]
    monitors = [
        StragglerMonitor(StragglersConfig(), StepStatus(), own, hosts, False, clock=lambda own=own: now[own])
        for own in range(ranks)
    ]
    metrics = {}
    with mock.patch.object(straggler_monitor, "log") as log:
        for step in range(1, steps + 1):
            late = [{phase: delay(step, own)} for own in range(ranks)]
            sent = []
            for own, monitor in enumerate(monitors):
                monitor.before_dataloader(None, None)
                now[own] += late[own].get("data", 0)
                sent.append(monitor.outgoing())
            now[:] = [max(now)] * ranks
            for own, monitor in enumerate(monitors):
                monitor.receive([sum(values) for values in zip(*sent, strict=True)])
                now[own] += late[own].get("callbacks", 0)
                monitor.before_train_batch(None, None)
                monitor.status.compute_seconds = step_seconds + late[own].get("compute", 0)
                logger = mock.Mock(spec=["log_metrics"])
                monitor.batch_end(None, logger)
                if own == 0 and logger.log_metrics.called:
                    metrics[step] = logger.log_metrics.call_args.args[0]
    warnings = [call.args[0] for call in log.warning.call_args_list[::ranks]]
    return SimpleNamespace(metrics=metrics, warnings=warnings)


@pytest.mark.parametrize(("phase", "ranks", "slow"), [("compute", 4, 3), ("data", 4, 2), ("callbacks", 2, 0)])
def test_a_slow_rank_is_named_once_in_the_log_and_in_the_metrics_while_it_lasts(phase, ranks, slow):
    result = simulate(lambda step, own: 0.5 * (own == slow and step <= 100), phase, ranks)
    (warning,) = result.warnings
    assert f"For 60 steps the job has waited for rank {slow} (node-{slow // 2})." in warning
    assert "needs 1.5 s for its own work in a step, and a typical rank 1 s" in warning
    assert [step for step, row in result.metrics.items() if "straggler/rank" in row] == [61, 81, 101]
    assert result.metrics[61] == {
        "straggler/delay": 0.5,
        "straggler/rank": slow,
        f"straggler/host/node-{slow // 2}": slow,
    }
    assert result.metrics[121] == {"straggler/delay": 0}


@pytest.mark.parametrize(
    ("delay", "step_seconds"),
    [
        (lambda step, own: 30.0 * (own == 0 and step % 10 < 3), 1.0),
        (lambda step, own: random.Random(f"{step} {own}").expovariate(2), 1.0),
        (lambda step, own: 5.0 * (own == 1 and (step - 1) // 20 % 3 != 2), 1.0),
        (lambda step, own: 5.0 * (step > 50), 1.0),
        (lambda step, own: 0.15 * (own == 1), 1.0),
        (lambda step, own: 0.02 * (own == 1), 0.01),
    ],
    ids=["saves", "noise", "two-windows-in-a-row", "all-slow-down", "a-little-slower", "tiny-steps"],
)
def test_no_rank_is_named_for(delay, step_seconds):
    result = simulate(delay, step_seconds=step_seconds)
    assert len(result.metrics) == 10
    assert result.warnings == []
    assert all(list(row) == ["straggler/delay"] for row in result.metrics.values())


class SlowLayer(Callback):
    """Rank 1 takes two seconds longer in its first block, for which rank 0 waits in the next collective."""

    def fit_start(self, state, logger):
        if rank() == 1:
            net = getattr(state.model, "module", state.model).net
            net.blocks[0].ffn.register_forward_hook(lambda *_: time.sleep(2))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [(), (FSDP,)], ids=["ddp", "fsdp"])
def test_a_run_names_the_rank_with_a_slow_layer(new_run, layout):
    settings = ("max_duration=4ba", "eval_interval=null", "callbacks.stragglers={batch_interval: 3, patience: 1}")
    run = new_run(*settings, *layout).train(ranks=2, hooks=[SlowLayer()])
    assert f"waited for rank 1 ({socket.gethostname()})" in run.output
    assert run.metrics("straggler/rank") == run.metrics(f"straggler/host/{socket.gethostname()}") == {4: 1}
