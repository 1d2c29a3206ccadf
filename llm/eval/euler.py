"""Sampling from a discrete flow by Euler steps."""

import itertools
import math

import torch
from torch import Tensor

from llm.eval.generate import Sampling
from llm.model.transformer import OutputLayer, Transformer
from llm.objectives.flow_matching import EPSILON, FlowMatching

_LOGITS_AT_ONCE = 2**24


def time_grid(steps: int, end: float) -> list[float]:
    return [index / steps for index in range(math.ceil(end * steps))] + [end]


def jump_chance(flow: FlowMatching, time: float, until: float) -> float:
    """That a position moves, within one step, to the token drawn for it."""
    return -math.expm1(
        -(until - time) * flow.jump_rate(torch.tensor(max(time, EPSILON**2), dtype=torch.float64)).item()
    )


@torch.no_grad()
def sample_flow(
    net: Transformer, flow: FlowMatching, given: Tensor, free: Tensor, steps: int, sampling: Sampling, seed: int
) -> Tensor:
    """Rows [B, L] that keep `given` wherever `free` is false, as for a prompt or around a gap."""
    generator = torch.Generator(given.device).manual_seed(seed)

    def draw(layer: OutputLayer, hidden: Tensor) -> Tensor:
        parts = hidden.flatten(0, 1).split(max(_LOGITS_AT_ONCE // len(layer.weight), 1))
        # The mask comes after the vocabulary, so this never draws it.
        return torch.cat([sampling.draw(layer.logits(part)[:, : flow.vocab_size], generator) for part in parts])

    x, grid = flow.source(tuple(given.shape), generator).where(free, given), time_grid(steps, flow.end)
    for time, until in itertools.pairwise(grid):
        guess = net(x, draw, time=torch.full((len(x),), time, device=x.device)).view_as(x)
        chance = 1.0 if until == grid[-1] else jump_chance(flow, time, until)
        x = guess.where(free & (torch.rand(x.shape, generator=generator, device=x.device) < chance), x)
    return x
