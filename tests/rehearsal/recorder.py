"""Record what each phase of a run asks of the stand-in driver and of the compiler."""

import collections
import ctypes
import dataclasses
import logging
import os
import sys
from pathlib import Path

import torch
from composer import Callback

from llm.eval.text_generator import TextGenerator

_DRIVER = ctypes.CDLL(None)
_COUNTERS = ("launches", "matmuls", "collectives")
_TORCH = str(Path(torch.__file__).parent) + os.sep
_ROOTS = (str(Path(torch.__file__).parents[1]), str(Path(__file__).parents[2]))


@dataclasses.dataclass
class Phase:
    """The start-up, one step, the samples, the validation or the save."""

    name: str
    launches: int = 0  # every kernel but cuBLAS's, which are the matmuls
    matmuls: int = 0
    collectives: int = 0
    microbatches: int = 0
    kernels: dict = dataclasses.field(default_factory=collections.Counter)  # launches by the kernel's name
    waits: dict = dataclasses.field(default_factory=collections.Counter)  # by the line that waited for the device
    graph_breaks: list = dataclasses.field(default_factory=list)  # the compiler's reasons
    recompilations: list = dataclasses.field(default_factory=list)  # pairs of microbatch, from 1, and reason

    def describe(self):
        counts = ", ".join(f"{getattr(self, name):,} {name}" for name in _COUNTERS)
        lines = [f"{self.name}: {counts}, {sum(self.waits.values())} waits"]
        if self.name.startswith("step"):
            lines += [f"    waited {count} x at {line}" for line, count in self.waits.items()]
        lines += [f"    graph break: {reason.splitlines()[0]}" for reason in self.graph_breaks]
        lines += [f"    {' '.join(reason.split())[:300]}" for _, reason in self.recompilations]
        return "\n".join(lines)


class Recorder(Callback):
    """Splits a run into phases. A step lasts until the next phase begins, so all of Composer's loop is counted."""

    def __init__(self):
        self.phases = [Phase("start-up")]
        self._hooks = {
            "stand_in_on_wait": ctypes.CFUNCTYPE(None)(self._note_wait),
            "stand_in_on_launch": ctypes.CFUNCTYPE(None, ctypes.c_char_p)(self._note_launch),
        }
        for name, hook in self._hooks.items():
            ctypes.c_void_p.in_dll(_DRIVER, name).value = ctypes.cast(hook, ctypes.c_void_p).value
        torch._logging.set_logs(recompiles=True)
        logging.getLogger("torch._dynamo.guards.__recompiles").addFilter(self._note_recompilation)
        self._split_off_samples()

    def before_dataloader(self, state, logger):
        self.begin(f"step {int(state.timestamp.batch) + 1}")

    def before_forward(self, state, logger):
        self.phases[-1].microbatches += 1

    def eval_before_all(self, state, logger):
        self.begin("validation")

    def eval_after_all(self, state, logger):
        self.begin("save")

    def begin(self, name):
        if self.phases[-1].name != name:
            self.finish()
            self.phases.append(Phase(name))

    def finish(self):
        """Move the driver's and the compiler's counts to the present phase."""
        phase = self.phases[-1]
        for name in _COUNTERS:
            counter = ctypes.c_long.in_dll(_DRIVER, f"stand_in_{name}")
            setattr(phase, name, counter.value)
            counter.value = 0
        phase.graph_breaks += torch._dynamo.utils.counters.pop("graph_break", {})

    def _split_off_samples(self):
        sample = TextGenerator.sample

        def sample_in_its_own_phase(*arguments, **options):
            self.begin("samples")
            return sample(*arguments, **options)

        TextGenerator.sample = sample_in_its_own_phase

    def _note_launch(self, kernel):
        self.phases[-1].kernels[kernel.decode()] += 1

    def _note_wait(self):
        frame = sys._getframe().f_back
        while frame and frame.f_code.co_filename.startswith(_TORCH):
            frame = frame.f_back
        line = "torch's backward pass"
        if frame:
            line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            for root in _ROOTS:
                line = line.removeprefix(root + os.sep)
        self.phases[-1].waits[line] += 1

    def _note_recompilation(self, record):
        phase = self.phases[-1]
        phase.recompilations.append((phase.microbatches, record.getMessage()))
        return False  # so it is not printed as well
