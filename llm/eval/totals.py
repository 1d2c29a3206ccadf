"""Sums over a validation set, from which its loss, perplexity and bits per byte follow exactly."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from llm.batch import Batch
from llm.objectives.base import LossOutput
from llm.objectives.fused_loss import IGNORE_INDEX

_MAX_EXPONENT = 700.0  # math.exp overflows a little above this


class LossTotals(NamedTuple):
    """Validation sums. Every field can be added up over microbatches and ranks."""

    nll: float
    tokens: float  # that were scored
    bytes: float  # of those tokens' text
    elbo: float  # under flow matching, the bound that replaces `nll` as a likelihood; NaN if it was not computed
    flow_batches: float  # above 0 under flow matching

    def metrics(self) -> dict[str, float]:
        """Return the validation metrics by name, or none if no token was scored."""
        if not self.tokens:
            return {}
        metrics = {"loss": self.nll / self.tokens, "scored_tokens": int(self.tokens)}

        if self.flow_batches:
            if math.isnan(self.elbo):
                return metrics
            nats = self.elbo
            perplexity_name = "elbo"
        else:
            nats = self.nll
            perplexity_name = "perplexity"
        metrics[perplexity_name] = math.exp(min(nats / self.tokens, _MAX_EXPONENT))
        if self.bytes:
            metrics["bits_per_byte"] = nats / math.log(2) / self.bytes
        return metrics


def batch_totals(output: LossOutput, batch: Batch, byte_lengths: Tensor) -> Tensor:
    """Return the fields of `LossTotals` for one microbatch, as a tensor that stays on the device.

    `byte_lengths` has the length in bytes of each token of the vocabulary.
    """
    targets = batch["targets"]
    is_scored = targets != IGNORE_INDEX
    num_bytes = (byte_lengths[targets.clamp(min=0)] * is_scored).sum()
    if output.elbo is None:
        elbo = torch.zeros_like(num_bytes)
        flow_batches = torch.zeros_like(num_bytes)
    else:
        elbo = output.elbo
        flow_batches = torch.ones_like(num_bytes)
    fields = (output.nll, is_scored.sum(), num_bytes, elbo, flow_batches)
    return torch.stack([field.double() for field in fields])
