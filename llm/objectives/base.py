"""The interface between an objective and the training loop, and the helpers that all objectives share."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from llm.batch import Batch
from llm.model.feed_forwards.router import Routing
from llm.model.transformer import HeadSpec, Transformer


class LossOutput(NamedTuple):
    """One microbatch's share of a step's loss. Summed over microbatches and ranks, each field is the global value."""

    loss: Tensor  # what is minimized
    terms: dict[str, Tensor]  # the terms of `loss` by name, for the log; empty if it has only one
    nll: Tensor  # the main term summed over the targets, and not divided by their number
    routing: dict[int, Routing]  # the routers' statistics, by layer
    elbo: Tensor | None = None  # in validation, if `nll` is not a likelihood: the sum of an upper bound on one
    sequence_nll: Tensor | None = None  # [B] if the batch has `sources`: `nll` for each sequence, with no gradient


class Objective(Protocol):
    """What the model learns to predict. It has no parameters, and no state that changes during training."""

    head_spec: HeadSpec

    def prepare(self, batch: Batch) -> Batch:
        """Add `targets` and whatever else the loss needs, with each term's denominator in `counts`.

        This runs on the host, in a loader thread, for a rank's whole batch.
        """

    def __call__(self, net: Transformer, batch: Batch) -> LossOutput:
        """Run the network on a microbatch. Each term of the loss is a sum, divided by its `global_count`."""


def global_count(batch: Batch, name: str) -> int:
    """A count over all microbatches and ranks, to divide by. It is 1 if nothing is scored, when the sum is 0 too."""
    return max(batch["totals"][name], 1)


def with_router_losses(net: Transformer, batch: Batch, output: LossOutput) -> LossOutput:
    """Add the MoE routers' auxiliary losses, which are means over the layers and the global batch's tokens."""
    loss = output.loss
    terms = dict(output.terms)
    moe = net.config.moe
    if moe is not None and output.routing:
        layers = output.routing.values()
        count = len(layers) * global_count(batch, "tokens")
        if moe.balance_weight and moe.balance in ("per_sequence", "megablocks"):
            terms["balance"] = moe.balance_weight * torch.stack([layer.balance for layer in layers]).sum() / count
            loss = loss + terms["balance"]
        if moe.z_loss:
            terms["router_z"] = moe.z_loss * torch.stack([layer.router_z for layer in layers]).sum() / count
            loss = loss + terms["router_z"]
    if len(terms) == 1:
        terms = {}  # It would only repeat the total in the log.
    return output._replace(loss=loss, terms=terms)
