"""What the one training loop asks of an objective."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from llm.model.feed_forwards.router import Routing
from llm.model.transformer import HeadSpec, Transformer

# Tensors have one entry per row and are split into microbatches; other values describe the whole batch.
#   input_ids, labels [B, L]  aligned, not shifted; a label of -100 is not scored
#   lengths [B]               real tokens of each row; padding follows them
#   places [B]                each row's position in the run's stream of rows
#   documents [B, L]          with document masking
#   max_documents             with it: the most that any row holds, as a host integer
#   validation                present in a validation batch, whose places are its rows' numbers
#   last_part                 in a microbatch: whether it ends its batch
#   counts                    {name: how many things this rank's batch holds}, as host integers
#   totals                    the same over the global batch
Batch = dict[str, Any]


class LossOutput(NamedTuple):
    """One microbatch's share of the step: summed over microbatches and ranks, each field is the global value."""

    loss: Tensor  # what is minimised
    terms: dict[str, Tensor]  # its parts, for the log
    nll: Tensor  # the plain sum of the main term, not divided by anything
    routing: dict[int, Routing]  # by layer
    bound: Tensor | None = None  # in validation, where `nll` is no likelihood: the sum of an upper bound on one


class Objective(Protocol):
    head_spec: HeadSpec

    def prepare(self, batch: Batch) -> Batch:
        """On the host: add `targets` [B, L] and whatever else the loss needs, and count its denominators."""

    def __call__(self, net: Transformer, batch: Batch) -> LossOutput: ...


def total(batch: Batch, name: str) -> int:
    """A denominator over the global batch; 1 where nothing is scored, since the sum is then 0 too."""
    return max(batch["totals"][name], 1)


def outcome(
    net: Transformer, batch: Batch, loss: Tensor, terms: dict[str, Tensor], nll: Tensor, routing: dict[int, Routing]
) -> LossOutput:
    """Add the routers' terms to an objective's own. They are means over layers and over the global batch's tokens."""
    if routing and (moe := net.config.moe):
        count = len(routing) * total(batch, "tokens")
        weights = {
            "balance": moe.balance_weight * (moe.balance in ("per_sequence", "megablocks")),
            "router_z": moe.z_loss,
        }
        for name, weight in weights.items():
            if weight:
                term = weight * torch.stack([getattr(layer, name) for layer in routing.values()]).sum() / count
                loss, terms = loss + term, terms | {name: term}
    return LossOutput(loss, terms if len(terms) > 1 else {}, nll, routing)
