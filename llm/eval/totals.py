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

    def metrics(self) -> dict[str, float]:
        if not self.tokens:
            return {}
        loss = self.nll / self.tokens
        metrics = {"loss": loss, "perplexity": math.exp(min(loss, 700.0)), "scored_tokens": int(self.tokens)}
        return metrics | ({"bits_per_byte": self.nll / math.log(2) / self.bytes} if self.bytes else {})


def batch_totals(outcome: Outcome, batch: Batch, byte_lengths: Tensor) -> Tensor:
    """The fields of `Totals` for one microbatch, left on the device."""
    scored = batch["targets"] != IGNORE
    size = (byte_lengths[batch["targets"].clamp(min=0)] * scored).sum()
    return torch.stack([outcome.nll.double(), scored.sum().double(), size.double()])
