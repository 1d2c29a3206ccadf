"""Averages of the weights, and the switch that puts other weights than the training ones into the network."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from llm.config.callbacks import AverageConfig
from llm.optim.schedule_free import ScheduleFree
from llm.parallel.fsdp import reshard
from llm.parallel.shards import local_shard


@dataclass
class WeightAverage:
    config: AverageConfig
    start: int
    period: int
    values: dict[str, Tensor] = field(default_factory=dict)  # sharded like the parameters; empty until it starts
    steps: int = 0  # optimizer steps since then
    updates: int = 0

    def share_of_next(self) -> float:
        """The weight of the newest value (Shamir and Zhang, arXiv 1212.1824, for the polynomial)."""
        if self.config.method == "ema":
            return 1 - self.config.decay
        power = self.config.power if self.config.method == "polynomial" else 0
        return (power + 1) / (power + self.updates + 1)


class EvalWeights:
    def __init__(self, net: nn.Module, optimizer: torch.optim.Optimizer, averages: dict[str, WeightAverage]) -> None:
        self.net, self.optimizer, self.averages = net, optimizer, averages
        self._swapped: dict[str, Tensor] = {}

    def live_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The weights as they are evaluated and saved, one at a time since they may have to be computed."""
        self.swap_back()
        for name, parameter in self.net.named_parameters():
            averaging = isinstance(self.optimizer, ScheduleFree)
            yield name, self.optimizer.averaged(parameter) if averaging else parameter.detach()  # type: ignore[attr-defined]

    def start_average(self, average: WeightAverage) -> None:
        place = "cpu" if average.config.host_memory else None
        average.values = {name: value.to(place or value.device, copy=True) for name, value in self.live_weights()}

    def update_average(self, average: WeightAverage) -> None:
        share = average.share_of_next()
        for name, value in self.live_weights():
            own = local_shard(average.values[name])
            own.lerp_(local_shard(value).to(own.device), share)
        average.updates += 1

    def swap_in(self, average: str | None) -> None:
        """Make the network hold an average, or with None the live weights, until `swap_back`."""
        self.swap_back()
        if average is not None:
            self._swap(self.averages[average].values)
        elif isinstance(self.optimizer, ScheduleFree):
            self._swap(dict(self.live_weights()))

    def swap_back(self) -> None:
        reshard(self.net)
        self._swap(self._swapped)
        self._swapped = {}

    @contextlib.contextmanager
    def swapped_in(self, average: str | None) -> Iterator[None]:
        self.swap_in(average)
        try:
            yield
        finally:
            self.swap_back()

    def _swap(self, values: dict[str, Tensor]) -> None:
        """Exchanging contents takes no second copy of the model, and undoes itself exactly."""
        self._swapped = values
        for name, value in values.items():
            own, other = local_shard(self.net.get_parameter(name)), local_shard(value)
            held = own.clone()
            own.copy_(other)
            other.copy_(held)
