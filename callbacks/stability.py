"""Early signs of divergence: the size of the logits, and of each layer's gradient and update."""

import math
from typing import Any

import torch
from composer import Callback, Logger, State
from torch import Tensor

from llm.model.transformer import OutputLayer, Readout, Transformer
from llm.parallel.gradients import squared_norm_share
from llm.parallel.ranks import Ranks
from llm.step import StepStatus

_LOGITS_AT_ONCE = 2**25


class Stability(Callback):
    """It must come before clipping. A measured step costs a copy of the weights and a second output projection."""

    def __init__(self, net: Transformer, batch_interval: int, status: StepStatus, ranks: Ranks) -> None:
        self.net, self.batch_interval, self.status, self.ranks = net, batch_interval, status, ranks
        self.layers: dict[str, list[Tensor]] = {}
        for name, parameter in net.named_parameters():
            self.layers.setdefault(".".join(name.split(".")[: 1 + name.startswith("blocks.")]), []).append(parameter)
        self._hook: Any = None
        self._logits: list[Tensor] = []  # for each chunk: the sum of its tokens' means, its tokens, its maximum
        self._before: dict[str, list[Tensor]] = {}

    def before_train_batch(self, state: State, logger: Logger) -> None:
        if (int(state.timestamp.batch) + 1) % self.batch_interval == 0:
            self._hook = self.net.register_forward_pre_hook(lambda _, given: (given[0], self._watch(given[1], state)))

    def _watch(self, readout: Readout, state: State) -> Readout:
        def watched(layer: OutputLayer, hidden: Tensor) -> Any:
            first_head = hidden.detach()[0] if hidden.ndim == 4 else hidden.detach()
            real = first_head[torch.arange(hidden.shape[-2], device=hidden.device) < state.batch["lengths"][:, None]]
            with torch.no_grad():
                for part in real.split(max(_LOGITS_AT_ONCE // layer.vocab_size, 1)) if len(real) else ():
                    logits = layer.logits(part)
                    self._logits.append(torch.stack([logits.mean(1).sum(), logits.new_tensor(len(part)), logits.max()]))
            return readout(layer, hidden)

        return watched

    def after_train_batch(self, state: State, logger: Logger) -> None:
        if self._hook is None:
            return
        self._hook.remove()
        own, self._hook, self._logits = [chunk.tolist() for chunk in self._logits], None, []
        if chunks := [chunk for theirs in self.ranks.gather(own) for chunk in theirs]:
            sums, counts, maxima = zip(*chunks, strict=True)
            logger.log_metrics({"logits/mean": sum(sums) / sum(counts), "logits/max": max(maxima)})
        grads = {name: [p.grad for p in own if p.grad is not None] for name, own in self.layers.items()}
        logger.log_metrics(self._norms("grad_norm", grads, 1 / self.status.loss_scale))
        self._before = {name: [p.detach().clone() for p in own] for name, own in self.layers.items()}

    def batch_end(self, state: State, logger: Logger) -> None:
        before, self._before = self._before, {}
        if before:
            moves = {
                n: [a.sub_(b.detach()) for a, b in zip(before[n], own, strict=True)] for n, own in self.layers.items()
            }
            logger.log_metrics(self._norms("update_norm", moves))

    def _norms(self, metric: str, layers: dict[str, list[Tensor]], factor: float = 1.0) -> dict[str, float]:
        ranks, layers = self.ranks, {name: own for name, own in layers.items() if own}
        squares = torch.stack([squared_norm_share(own, ranks.world, ranks.rank) for own in layers.values()]).tolist()
        return {f"{metric}/{n}": factor * math.sqrt(total) for n, total in zip(layers, ranks.sum(squares), strict=True)}
