"""Which experts each token goes to. B rows, L tokens, E experts, k of them for a token."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llm.model.initial import InitRequest

if TYPE_CHECKING:
    from llm.config.model import MoEConfig


class Routing(NamedTuple):
    """Sums over one microbatch's real tokens. They are returned, not stored, as recomputation would count twice."""

    balance: Tensor  # 1 for each token when the load is even
    router_z: Tensor
    entropy: Tensor
    load: Tensor  # [E] assignments, before any are dropped
    dropped: Tensor


class Router(nn.Module):
    selection_bias: Tensor | None

    def __init__(self, config: MoEConfig, width: int, std: float) -> None:
        super().__init__()
        self.config, self.std = config, std
        self.weight = nn.Parameter(torch.empty(config.num_experts, width))
        # Loss-free balancing (Wang et al., arXiv 2408.15664); the load-balancing callback moves it.
        self.register_buffer(
            "selection_bias", torch.empty(config.num_experts) if config.balance == "loss_free" else None
        )

    def initial(self, name: str, request: InitRequest) -> Tensor:
        return request.normal(self.std if name == "weight" else 0.0)

    def forward(self, x: Tensor, real: Tensor | None, dropless: bool) -> tuple[Tensor, Tensor, Routing]:
        """Weights and choices [B·L, k]. The choice E, with weight 0, stands for padding or a dropped assignment."""
        config, experts, k = self.config, self.config.num_experts, self.config.top_k
        real = x.new_ones(x.shape[:2], dtype=torch.bool) if real is None else real
        with torch.autocast(x.device.type, enabled=False):
            x = x.float()
            if config.jitter and self.training:
                x = x * (1 + config.jitter * (2 * torch.rand_like(x) - 1))
            logits = F.linear(x, self.weight.float())
        if config.scores == "softmax":
            scores = shares = logits.softmax(dim=-1)
        else:
            scores, shares = logits.sigmoid(), F.logsigmoid(logits).softmax(dim=-1)
        ranking = scores.detach() if self.selection_bias is None else scores.detach() + self.selection_bias
        choices = ranking.topk(k, dim=-1).indices
        weights = scores.gather(-1, choices)
        if k > 1 if config.normalize is None else config.normalize:
            weights = weights / weights.sum(dim=-1, keepdim=True).clamp(min=1e-20)

        chosen = torch.zeros_like(ranking).scatter(-1, choices, 1.0) * real[..., None]  # [B, L, E]
        served = real[..., None].expand_as(choices)
        if config.capacity_factor is not None and not dropless:
            served = served & _within_capacity(chosen, choices, config.capacity_factor * k / experts, real)
        loads, mass, tokens = chosen.sum(dim=1), (shares * real[..., None]).sum(dim=1), real.sum(dim=1)
        if config.balance == "megablocks":  # the whole microbatch as one sequence
            loads, mass, tokens = (part.sum(dim=0, keepdim=True) for part in (loads, mass, tokens))
        routing = Routing(
            balance=experts / k * ((loads * mass).sum(dim=-1) / tokens.clamp(min=1)).sum(),
            router_z=(logits.logsumexp(dim=-1).square() * real).sum() if config.z_loss else logits.new_zeros(()),
            entropy=-(shares.detach() * shares.detach().clamp(min=1e-30).log() * real[..., None]).sum(),
            load=loads.sum(dim=0),
            dropped=(k * real.sum() - served.sum()).float(),
        )
        return (weights * served).flatten(0, 1), choices.where(served, experts).flatten(0, 1), routing


def _within_capacity(chosen: Tensor, choices: Tensor, slots_a_token: float, real: Tensor) -> Tensor:
    """Experts serve tokens in order. As in MegaBlocks, a capacity that rounds down to 0 means no limit."""
    capacity = (slots_a_token * real.sum().double() + 1e-9).floor()
    place_in_queue = chosen.flatten(0, 1).long().cumsum(dim=0).view_as(chosen).gather(-1, choices)
    return (place_in_queue <= capacity) | (capacity == 0)
