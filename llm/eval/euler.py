"""The Euler sampler for discrete flow matching."""

import itertools
import math

import torch
from torch import Tensor

from llm.eval.generate import SamplingParams
from llm.model.transformer import OutputLayer, Transformer
from llm.objectives.flow_matching import EPSILON, FlowMatching

_MAX_LOGITS_PER_CHUNK = 2**24


def time_grid(steps: int, end: float) -> list[float]:
    """Return the times from 0 to `end`, which are 1 / `steps` apart except for the last."""
    times = [index / steps for index in range(math.ceil(end * steps))]
    return [*times, end]


def jump_probability(flow: FlowMatching, time: float, next_time: float) -> float:
    """Return the probability that a position jumps to its predicted token between `time` and `next_time`."""
    clamped_time = torch.tensor(max(time, EPSILON**2), dtype=torch.float64)
    jump_rate = flow.jump_rate(clamped_time).item()
    return -math.expm1(-(next_time - time) * jump_rate)


@torch.no_grad()
def sample_flow(
    net: Transformer,
    flow: FlowMatching,
    template: Tensor,
    to_fill: Tensor,
    steps: int,
    sampling: SamplingParams,
    seed: int,
) -> Tensor:
    """Sample token ids [batch, length] wherever `to_fill` is true, and keep those of `template` elsewhere."""
    generator = torch.Generator(template.device).manual_seed(seed)

    def sample_tokens(layer: OutputLayer, hidden: Tensor) -> Tensor:
        chunk_size = max(_MAX_LOGITS_PER_CHUNK // len(layer.weight), 1)
        sampled = []
        for chunk in hidden.flatten(0, 1).split(chunk_size):
            logits = layer.logits(chunk)[:, : flow.vocab_size]  # leaves out the mask token, which comes last
            sampled.append(sampling.sample(logits, generator))
        return torch.cat(sampled)

    noise = flow.sample_noise(tuple(template.shape), generator)
    tokens = torch.where(to_fill, noise, template)
    times = time_grid(steps, flow.max_time)
    for time, next_time in itertools.pairwise(times):
        batch_time = torch.full((len(tokens),), time, device=tokens.device)
        predicted = net(tokens, sample_tokens, time=batch_time).view_as(tokens)
        is_last_step = next_time == times[-1]
        probability = 1.0 if is_last_step else jump_probability(flow, time, next_time)
        jumps = torch.rand(tokens.shape, generator=generator, device=tokens.device) < probability
        tokens = torch.where(to_fill & jumps, predicted, tokens)
    return tokens
