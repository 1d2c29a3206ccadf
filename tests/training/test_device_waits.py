"""A training step makes the host wait for the device once, and its logged times are true without further waits.

A CPU never waits, so these tests count the operations that would wait on a GPU, in any library's code.
"""

import json
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from composer import Callback, Event
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from callbacks.step_timer import StepTimer
from llm.compat import composer as composer_compat
from llm.host_copy import HostCopy
from llm.training.step import StepStatus
from tests.harness import FSDP, assert_identical
from tests.hooks import rank

TORCH = str(Path(torch.__file__).parent) + "/"
# The first holds only host tensors. The second is counted by `Waits._watch_host_copies`.
NOT_WAITS = ("llm/parallel/ranks.py", "llm/host_copy.py")


class Transfers(TorchFunctionMode):
    """Reports copies to the host, and blocking copies of Python values to the device."""

    def __init__(self, report):
        super().__init__()
        self.report = report

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        download = name in ("tolist", "numpy", "cpu")
        upload = name == "new_tensor" or (name == "tensor" and "device" in kwargs)
        if download or upload:
            self.report()
        return function(*args, **kwargs)


class DataDependentOps(TorchDispatchMode):
    """Reports operators whose result is a Python number, or has a shape that depends on the values of a tensor."""

    def __init__(self, report):
        super().__init__()
        self.report = report

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator == torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            tagged = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
            waits = tagged and kwargs.get("output_size") is None
        if waits:
            self.report()
        return operator(*args, **kwargs)


class Waits(Callback):
    """Writes down the file of each wait, for each step, with every event of the run and its last timestamp."""

    def __init__(self, folder):
        self.folder = folder
        self.places = []
        self.steps = []
        self.events = []

    def note_wait(self):
        frames = traceback.walk_stack(None)
        files = (frame.f_code.co_filename for frame, _ in frames)
        file = next(file for file in files if file != __file__ and not file.startswith(TORCH))
        if not file.endswith(NOT_WAITS):
            self.places.append("/".join(Path(file).parts[-2:]))

    def _watch_host_copies(self):
        """Reading a copy waits, unless the host has waited since the copy was started."""
        start = HostCopy.__init__
        read = HostCopy.read

        def watched_start(copy, tensor):
            start(copy, tensor)
            copy.waits_before = len(self.places)

        def watched_read(copy):
            if len(self.places) == copy.waits_before:
                self.note_wait()
            return read(copy)

        HostCopy.__init__ = watched_start
        HostCopy.read = watched_read

    def run_event(self, event, state, logger):
        self.events.append(event.value)
        if event == Event.FIT_START:
            self._watch_host_copies()
            self.modes = [Transfers(self.note_wait), DataDependentOps(self.note_wait)]
            for mode in self.modes:
                mode.__enter__()
        elif event == Event.BATCH_CHECKPOINT:
            self.steps.append(self.places)
            self.places = []
        elif event == Event.FIT_END:
            for mode in reversed(self.modes):
                mode.__exit__(None, None, None)
            seen = {
                "steps": self.steps,
                "events": self.events,
                "counts": [int(state.timestamp.sample), int(state.timestamp.token)],
                "seconds": state.timestamp.total_wct.total_seconds(),
            }
            (self.folder / f"waits-{rank()}.json").write_text(json.dumps(seen))


def watch(run, *hooks, ranks=1):
    """Train, and return what `Waits` saw on each rank."""
    run.train("eval_interval=null", "save_interval=null", ranks=ranks, hooks=[*hooks, Waits(run.root)])
    return [SimpleNamespace(**json.loads((run.root / f"waits-{own}.json").read_text())) for own in range(ranks)]


ONE_WAIT = ["callbacks/update.py"]
MICROBATCHES = "device_train_microbatch_size=4"


def test_a_step_with_experts_and_averages_waits_once(new_run):
    grouped = hasattr(torch.nn.functional, "grouped_mm")
    run = new_run(
        MICROBATCHES,
        "precision=amp_bf16",
        "optimizer={name: muon}",
        "model.moe={num_experts: 4, top_k: 2, hidden_size: 16, balance: loss_free}",
        f"model.moe.backend={'grouped' if grouped else 'sorted'}",
        "callbacks.load_balancing.batch_interval=1",
        "callbacks.averaging={a: {train_loss_interval: 1}}",
    )
    steps = watch(run)[0].steps
    if not grouped:  # the sorted back end reads the size of each expert's group
        steps = [[place for place in step if place != "feed_forwards/backends.py"] for step in steps]
    assert steps == [ONE_WAIT] * 6
    assert len(run.metrics("moe/balance")) == len(run.metrics("loss/average/a/train")) == 6


def test_the_loss_of_each_source_adds_no_wait(new_run, dataset):
    sources = f"data={{sources: {{a: {{path: {dataset}}}, b: {{path: {dataset}}}}}}}"
    (seen,) = watch(new_run(MICROBATCHES, "precision=amp_bf16", sources))
    # Its two reads of the batch, which is on the host, look like waits on a CPU. One for the losses would be a third.
    assert seen.steps == [[*ONE_WAIT, "callbacks/source_losses.py", "callbacks/source_losses.py"]] * 6


def test_stability_metrics_add_one_wait_to_the_steps_that_they_measure(new_run):
    run = new_run(MICROBATCHES, "precision=amp_fp16", "callbacks.stability.batch_interval=2")
    assert watch(run)[0].steps == [ONE_WAIT, [*ONE_WAIT, "callbacks/stability_monitor.py"]] * 3


class StockComposer(Callback):
    def init(self, state, logger):
        composer_compat.remove_composer_waits = lambda *_: None


@pytest.mark.parametrize("layout", [(), (FSDP,)], ids=["ddp", "fsdp"])
def test_composers_waits_are_gone_and_all_else_is_as_in_stock_composer(new_run, layout):
    settings = (*layout, MICROBATCHES, "objective.z_loss=0.01", "precision=amp_bf16", "max_duration=7ba")
    settings += ("callbacks.replica_check.batch_interval=2", "callbacks.stragglers={batch_interval: 2, patience: 9}")
    run = new_run(*settings)
    stock = new_run(*settings)
    by_rank = watch(run, ranks=2)
    assert by_rank[0].seconds == by_rank[1].seconds > 0
    for ours, theirs in zip(by_rank, watch(stock, StockComposer(), ranks=2), strict=True):
        assert ours.steps == [ONE_WAIT] * 7
        assert min(step.count("trainer/trainer.py") for step in theirs.steps) >= 7
        assert ours.events == theirs.events
        assert "epoch_end" in ours.events
        assert ours.counts == theirs.counts == [7 * 12, run.metrics("tokens")[7]]
    assert_identical(run, stock)
    for row, stock_row in zip(run.metrics(), stock.metrics(), strict=True):
        assert row.keys() == stock_row.keys()
        for key in row:
            assert key.startswith(("time/", "throughput/", "memory/", "straggler/")) or row[key] == stock_row[key], key


@pytest.mark.parametrize(
    ("operation", "count"),
    [
        (lambda x: x.sum().item(), 1),
        (lambda x: bool(x.any()), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: x.new_tensor(2.0), 1),
        (lambda x: torch.tensor([2.0], device=x.device), 1),
        (lambda x: x[x.long()].where(x > 0, 0.0), 0),
    ],
)
def test_each_kind_of_wait_is_counted(operation, count):
    report = mock.Mock()
    with Transfers(report), DataDependentOps(report):
        operation(torch.ones(3))
    assert report.call_count == count


class SimulatedGPU:
    """The clocks of a host and of a device that works through its queue, in seconds."""

    def __init__(self):
        self.host = 0.0
        self.queue_ends = 0.0

    def launch(self, seconds):
        self.queue_ends = max(self.queue_ends, self.host) + seconds

    def wait(self):
        self.host = max(self.host, self.queue_ends)

    def event(self, enable_timing):
        def record():
            event.time = max(self.queue_ends, self.host)

        def elapsed_time(end):
            assert end.time <= self.host, "the device has not passed this event"
            return 1000 * (end.time - event.time)

        event = SimpleNamespace(record=record, elapsed_time=elapsed_time)
        return event


def test_on_a_gpu_the_update_is_timed_with_the_next_step_and_validation_with_none(monkeypatch):
    gpu = SimulatedGPU()
    monkeypatch.setattr(torch.cuda, "Event", gpu.event)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    layout = SimpleNamespace(device=torch.device("cuda"), ranks=SimpleNamespace(world_size=1))
    split = StepTimer(None, optimizer, layout, StepStatus())
    state = SimpleNamespace(batch={"last_part": True})

    def step(loading):
        """Returns the seconds logged for the data, forward, backward, the optimizer and the whole step."""
        logged = {}
        logger = SimpleNamespace(log_metrics=logged.update)
        split.before_dataloader(state, logger)
        gpu.host += loading
        split.after_dataloader(state, logger)
        split.before_train_batch(state, logger)
        split.before_forward(state, logger)
        gpu.launch(10)
        split.before_backward(state, logger)
        gpu.launch(20)
        split.after_backward(state, logger)
        gpu.wait()
        gpu.launch(4)
        optimizer.step()
        split.batch_end(state, logger)
        return [logged[f"time/{name}"] for name in ("data_wait", "forward", "backward", "optimizer", "step")]

    assert step(loading=1) == [1, 10, 20, 0, 31]
    assert step(loading=1) == [0, 10, 20, 4, 34]  # the batch was loaded during the update
    assert step(loading=7) == [3, 10, 20, 4, 37]
    assert gpu.host == 31 + 34 + 37
    gpu.launch(500)  # a validation
    gpu.wait()
    assert step(loading=1) == [1, 10, 20, 4, 35]


@pytest.mark.gpu
def test_a_host_copy_has_the_value_from_when_it_was_started():
    values = torch.ones(4096, 4096, device="cuda")
    product = values @ values
    copy = HostCopy(product[0, :2])
    product.zero_()
    assert copy.read().tolist() == pytest.approx([4096, 4096], rel=0, abs=0)
