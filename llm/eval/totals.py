"""Sums over a validation set, from which its loss, perplexity and bits per byte follow exactly."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from llm.objectives.base import Batch, Outcome
from llm.objectives.fused_loss import IGNORE


class Totals(NamedTuple):
    nll: float
    tokens: float
    bytes: float
    bound: float  # stands in for `nll` as a likelihood under flow matching; NaN if it was not computed
    flow: float  # above 0 under flow matching

    def metrics(self) -> dict[str, float]:
        if not self.tokens:
            return {}
        metrics = {"loss": self.nll / self.tokens, "scored_tokens": int(self.tokens)}
        nats = self.bound if self.flow else self.nll
        if not (self.flow and math.isnan(nats)):
            metrics["elbo" if self.flow else "perplexity"] = math.exp(min(nats / self.tokens, 700.0))
            metrics |= {"bits_per_byte": nats / math.log(2) / self.bytes} if self.bytes else {}
        return metrics


def batch_totals(outcome: Outcome, batch: Batch, byte_lengths: Tensor) -> Tensor:
    """The fields of `Totals` for one microbatch, left on the device."""
    scored = batch["targets"] != IGNORE
    size = (byte_lengths[batch["targets"].clamp(min=0)] * scored).sum()
    bound = [size * 0, size * 0] if outcome.bound is None else [outcome.bound, size * 0 + 1]
    return torch.stack([value.double() for value in (outcome.nll, scored.sum(), size, *bound)])
