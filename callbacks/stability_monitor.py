"""Early signs of divergence: the size of the logits, and of each layer's gradient and update."""

import math
from typing import Any

import torch
from composer import Callback, Logger, State
from torch import Tensor

from llm.kernels.host_copy import HostCopy, finish_queued_work
from llm.model.transformer import OutputLayer, Readout, Transformer
from llm.parallel.gradients import local_squared_norm
from llm.parallel.ranks import Ranks
from llm.training.step import StepStatus

_LOGITS_AT_ONCE = 2**25


class StabilityMonitor(Callback):
    """Logs the statistics of every `batch_interval`-th step. It must run before clipping.

    Such a step costs a copy of the weights, a second output projection, and a second wait for the device: the size
    of the update is known only after the optimizer has run.
    """

    def __init__(self, net: Transformer, batch_interval: int, status: StepStatus, ranks: Ranks) -> None:
        self.net, self.batch_interval, self.status, self.ranks = net, batch_interval, status, ranks
        self.layers: dict[str, list[Tensor]] = {}
        for name, parameter in net.named_parameters():
            self.layers.setdefault(".".join(name.split(".")[: 1 + name.startswith("blocks.")]), []).append(parameter)
        self._hook: Any = None
        self._logits: list[HostCopy] = []  # for each chunk: the sum of its tokens' means, its tokens, its maximum
        self._grad_squares: dict[str, HostCopy] = {}  # by layer
        self._before: dict[str, list[Tensor]] = {}

    def before_train_batch(self, state: State, logger: Logger) -> None:
        if (int(state.timestamp.batch) + 1) % self.batch_interval == 0:
            self._hook = self.net.register_forward_pre_hook(lambda _, given: (given[0], self._watch(given[1], state)))

    def _watch(self, readout: Readout, state: State) -> Readout:
        def watched(layer: OutputLayer, hidden: Tensor) -> Any:
            first_head = hidden.detach()[0] if hidden.ndim == 4 else hidden.detach()
            real = torch.arange(hidden.shape[-2], device=hidden.device) < state.batch["lengths"][:, None]
            size = max(_LOGITS_AT_ONCE // layer.vocab_size, 1)
            # Padding is masked, not left out: selecting the real tokens would wait for the device to count them.
            with torch.no_grad():
                for part, is_real in zip(first_head.flatten(0, 1).split(size), real.flatten().split(size), strict=True):
                    logits = layer.logits(part)
                    sum_of_means = logits.mean(dim=1).where(is_real, 0.0).sum()
                    maximum = logits.amax(dim=1).where(is_real, -math.inf).max()
                    self._logits.append(HostCopy(torch.stack([sum_of_means, is_real.float().sum(), maximum])))
            return readout(layer, hidden)

        return watched

    def after_train_batch(self, state: State, logger: Logger) -> None:
        if self._hook is None:
            return
        self._hook.remove()
        self._hook = None
        grads = {name: [p.grad for p in own if p.grad is not None] for name, own in self.layers.items()}
        self._grad_squares = self._squared_norms(grads)
        self._before = {name: [p.detach().clone() for p in own] for name, own in self.layers.items()}

    def batch_end(self, state: State, logger: Logger) -> None:
        if not self._before:
            return
        updates = {
            name: [old.sub_(new.detach()) for old, new in zip(self._before[name], own, strict=True)]
            for name, own in self.layers.items()
        }
        self._before = {}
        update_squares = self._squared_norms(updates)
        logger.log_metrics(self._logit_metrics())
        logger.log_metrics(self._norms("grad_norm", self._grad_squares, 1 / self.status.loss_scale))
        finish_queued_work()  # once for all layers
        logger.log_metrics(self._norms("update_norm", update_squares))

    def _logit_metrics(self) -> dict[str, float]:
        own = [chunk.read().tolist() for chunk in self._logits]
        self._logits = []
        sums, counts, maxima = zip(*(chunk for theirs in self.ranks.all_gather(own) for chunk in theirs), strict=True)
        if not any(counts):
            return {}
        return {"logits/mean": sum(sums) / sum(counts), "logits/max": max(maxima)}

    def _squared_norms(self, layers: dict[str, list[Tensor]]) -> dict[str, HostCopy]:
        """This rank's share of each layer's squared norm."""
        return {
            name: HostCopy(local_squared_norm(tensors, self.ranks.world_size, self.ranks.rank))
            for name, tensors in layers.items()
            if tensors
        }

    def _norms(self, metric: str, squares: dict[str, HostCopy], factor: float = 1.0) -> dict[str, float]:
        totals = self.ranks.sum([square.read().item() for square in squares.values()])
        return {f"{metric}/{name}": factor * math.sqrt(total) for name, total in zip(squares, totals, strict=True)}
