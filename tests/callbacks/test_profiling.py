import gzip
import json
import time

import pytest
from composer import Callback

from tests.harness import FSDP, assert_close
from tests.hooks import rank

PAUSE = 0.3


class Slow(Callback):
    """Pauses inside a block: rank 0 forward at step 2 and backward at step 3, and rank 1 backward at step 4."""

    def fit_start(self, state, logger):
        def pause_at(*moments):
            return lambda *_: time.sleep(PAUSE) if (rank(), int(state.timestamp.batch) + 1) in moments else None

        def in_backward(module, inputs, output):
            if output.requires_grad:
                output.register_hook(pause_at((0, 3), (1, 4)))

        norm = getattr(state.model, "module", state.model).net.blocks[0].ffn_norm
        norm.register_forward_hook(pause_at((0, 2)))
        norm.register_forward_hook(in_backward)


@pytest.mark.parametrize("layout", [(), (FSDP,)], ids=str)
def test_a_pause_is_charged_to_its_phase_and_traces_leave_training_as_it_is(new_run, reference, layout):
    run = new_run(*layout, "callbacks.profiler.steps=[5]").train(ranks=2, hooks=[Slow()])
    assert_close(run, reference())
    rows = {row["step"]: row for row in run.metrics()}
    assert rows[2]["time/forward"] >= PAUSE and rows[3]["time/backward"] >= PAUSE
    assert rows[4]["time/communication"] >= PAUSE / 2  # rank 0 waits for rank 1
    for step in range(1, 7):
        parts = [
            rows[step][f"time/{phase}"] for phase in ("data_wait", "forward", "backward", "communication", "optimizer")
        ]
        assert min(parts) > 0 and sum(parts) <= rows[step]["time/step"]
    assert rows[3]["time/validation"] > 0 and rows[2]["time/checkpoint"] > 0

    assert sorted(run.store.list("traces")) == [f"traces/step-5-rank-{number}.json.gz" for number in (0, 1)]
    events = json.loads(gzip.decompress(run.store.read("traces/step-5-rank-1.json.gz")))["traceEvents"]
    assert {"aten::mm", "Optimizer.step#SGD.step"} <= {event.get("name") for event in events}
