"""Running averages of the weights, and swapping them into the model for evaluation."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from llm.config.callbacks import AverageConfig
from llm.optim.schedule_free import ScheduleFree
from llm.parallel.fsdp import reshard
from llm.parallel.shards import local_shard
from llm.schedule import Period


@dataclass
class WeightAverage:
    """One running average of the weights: an EMA, a polynomial-decay average or a plain mean."""

    config: AverageConfig
    start: int  # the step at which it starts
    period: Period  # between updates
    values: dict[str, Tensor] = field(default_factory=dict)  # sharded like the parameters; empty until it starts
    steps: int = 0  # optimizer steps since it started
    updates: int = 0

    def next_update_weight(self) -> float:
        """The share of the newest weights in the next update. For `polynomial`: Shamir and Zhang, arXiv 1212.1824."""
        if self.config.method == "ema":
            return 1 - self.config.decay
        power = self.config.power if self.config.method == "polynomial" else 0
        return (power + 1) / (power + self.updates + 1)


class EvalWeights:
    """The sets of weights that a run evaluates and saves: the live weights, and each running average.

    The live weights are the model's parameters, except under the schedule-free optimizer, which computes them.
    """

    def __init__(self, net: nn.Module, optimizer: torch.optim.Optimizer, averages: dict[str, WeightAverage]) -> None:
        self.net = net
        self.optimizer = optimizer
        self.averages = averages
        self._swapped_out: dict[str, Tensor] = {}  # the training weights, while the model has others

    def live_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the live weights by name. They come one at a time, since each may have to be computed."""
        self.swap_back()
        for name, parameter in self.net.named_parameters():
            if isinstance(self.optimizer, ScheduleFree):
                yield name, self.optimizer.averaged(parameter)
            else:
                yield name, parameter.detach()

    def start_average(self, average: WeightAverage) -> None:
        """Set an average to a copy of the live weights."""
        values = {}
        for name, weight in self.live_weights():
            device = torch.device("cpu") if average.config.host_memory else weight.device
            values[name] = weight.to(device, copy=True)
        average.values = values

    def update_average(self, average: WeightAverage) -> None:
        update_weight = average.next_update_weight()
        for name, weight in self.live_weights():
            averaged = local_shard(average.values[name])
            averaged.lerp_(local_shard(weight).to(averaged.device), update_weight)
        average.updates += 1

    def swap_in(self, average: str | None) -> None:
        """Put the average of this name into the model, or for None the live weights, until `swap_back`."""
        self.swap_back()
        if average is not None:
            self._exchange(self.averages[average].values)
        elif isinstance(self.optimizer, ScheduleFree):
            self._exchange(dict(self.live_weights()))

    def swap_back(self) -> None:
        """Put the training weights back into the model, if others were swapped in."""
        reshard(self.net)
        self._exchange(self._swapped_out)
        self._swapped_out = {}

    @contextlib.contextmanager
    def swapped_in(self, average: str | None) -> Iterator[None]:
        """`swap_in` for the length of a `with` block."""
        self.swap_in(average)
        try:
            yield
        finally:
            self.swap_back()

    def _exchange(self, tensors: dict[str, Tensor]) -> None:
        """Exchange these tensors' contents with the parameters'. It needs no second model, and undoes itself."""
        self._swapped_out = tensors
        for name, tensor in tensors.items():
            parameter_shard = local_shard(self.net.get_parameter(name))
            other_shard = local_shard(tensor)
            previous = parameter_shard.clone()
            parameter_shard.copy_(other_shard)
            other_shard.copy_(previous)
