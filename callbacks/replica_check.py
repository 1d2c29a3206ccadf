"""Stop the job if ranks that should hold the same values do not."""

import socket

import torch
from composer import Callback, Logger, State
from torch import Tensor

from llm.errors import Unavailable
from llm.model.feed_forwards.router import Router
from llm.optim.averages import EvalWeights
from llm.parallel.mesh import ParallelDims
from llm.parallel.ranks import name_ranks
from llm.parallel.replicas import Checksums


class ReplicasDiffer(Unavailable):
    """Raised on all ranks. It has the exit code of a fault that may pass, so that the job is restarted."""


class ReplicaCheck(Callback):
    """Compares the replicas of the weights, the optimizer's state, the weight averages and the routers' biases.

    At its interval, it computes checksums as a step begins and reads them as the step ends, which needs no wait for
    the device. The checkpointer also calls `check_now` before each save.
    """

    state_key = "dalsegno.replica_check"

    def __init__(self, batch_interval: int, weights: EvalWeights, parallel_dims: ParallelDims) -> None:
        self.batch_interval = batch_interval
        self.weights = weights
        self.parallel_dims = parallel_dims
        self._checksums: Checksums | None = None

    def batch_start(self, state: State, logger: Logger) -> None:
        steps_done = int(state.timestamp.batch)
        if steps_done > 0 and steps_done % self.batch_interval == 0:
            self._checksums = Checksums(self._tensors(), self.parallel_dims)

    def batch_end(self, state: State, logger: Logger) -> None:
        if self._checksums is not None:
            self._compare(self._checksums, int(state.timestamp.batch) - 1)
            self._checksums = None

    def check_now(self, step: int) -> None:
        """Every rank must call this."""
        self._compare(Checksums(self._tensors(), self.parallel_dims), step)

    def _tensors(self) -> dict[str, Tensor]:
        """Other buffers are left out: each rank computes its own constant tables, and a user's layer may count."""
        self.weights.swap_back()
        net = self.weights.net
        tensors: dict[str, Tensor] = dict(net.named_parameters())
        for name, module in net.named_modules():
            if isinstance(module, Router) and module.selection_bias is not None:
                tensors[f"{name}.selection_bias"] = module.selection_bias
        for name, parameter in net.named_parameters():
            for key, value in self.weights.optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor):
                    tensors[f"the optimizer's {key} of {name}"] = value
        for average_name, average in self.weights.averages.items():
            for name, value in average.values.items():
                tensors[f"the average {average_name} of {name}"] = value
        return tensors

    def _compare(self, checksums: Checksums, step: int) -> None:
        mismatches = checksums.compare()
        if not mismatches:
            return
        hosts = self.parallel_dims.ranks.all_gather(socket.gethostname())
        first = mismatches[0]
        suspects = name_ranks(first.suspects, hosts)
        finding = f"{first.name} differs between {suspects}, and no majority shows which is right."
        if first.majority:
            finding = f"{first.name} on {suspects} differs from the copy that {len(first.majority)} other ranks have."
        if len(mismatches) > 1:
            finding += f" {len(mismatches)} tensors differ in all."
        raise ReplicasDiffer(
            f"After step {step}, {finding} This points to faulty hardware, so the step is not saved. A restart goes on "
            "from the last checkpoint; if the same host is named again, replace it. If your own code gives the ranks "
            "different weights on purpose, set callbacks.replica_check=null."
        )


def describe_arithmetic(device: torch.device) -> str:
    """What decides the last bits of an optimizer step. Ranks that differ in it may round differently."""
    parts = [
        f"torch {torch.__version__}",
        torch.backends.cpu.get_cpu_capability(),
        f"{torch.get_num_threads()} threads",
    ]
    if device.type == "cuda":
        parts.append(torch.cuda.get_device_name(device))
    return ", ".join(parts)
