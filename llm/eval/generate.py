"""Sampling text one token at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from llm.errors import UserError
from llm.model.context import Cache
from llm.model.transformer import OutputLayer, Transformer


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 always takes the likeliest token
    top_k: int | None = None
    top_p: float | None = None
    vocab_size: int | None = None  # ids from here up are never drawn

    def __post_init__(self) -> None:
        if not self.temperature >= 0:
            raise UserError("The temperature must be 0 or more.")
        if self.top_k is not None and self.top_k < 1:
            raise UserError("top-k must be 1 or more.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError("top-p must be above 0 and at most 1.")

    def draw(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        """One id [B, 1] for each row of logits [B, V]."""
        logits = logits[:, : self.vocab_size]
        if self.temperature == 0:
            return logits.argmax(dim=-1, keepdim=True)
        ranked, ids = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        probabilities = ((ranked - ranked[:, :1]).double() / self.temperature).softmax(dim=-1)
        if self.top_p is not None:
            probabilities = probabilities * (probabilities.cumsum(dim=-1) - probabilities < self.top_p)
        return ids.gather(1, torch.multinomial(probabilities, 1, generator=generator))


def _last_logits(layer: OutputLayer, hidden: Tensor) -> Tensor:
    return layer.logits(hidden[:, -1])


@torch.no_grad()
def generate(
    net: Transformer, prompt: Tensor, new_tokens: int, sampling: Sampling, seed: int = 0, stop: int | None = None
) -> Tensor:
    """Continue each row of `prompt` [B, L] and return the new ids. It ends early once every row has drawn `stop`."""
    if prompt.shape[1] > net.max_seq_len:
        raise UserError(f"The prompt has {prompt.shape[1]} tokens, and the model takes {net.max_seq_len}. Shorten it.")
    generator = torch.Generator(prompt.device).manual_seed(seed)
    tokens, fresh, cache = prompt, prompt, Cache(len(net.blocks))
    for _ in range(new_tokens):
        if cache.length == net.max_seq_len:
            # The model never saw a longer row, so start over from the most recent three quarters of one.
            fresh, cache = tokens[:, -(net.max_seq_len * 3 // 4) :], Cache(len(net.blocks))
        fresh = sampling.draw(net(fresh, _last_logits, cache=cache), generator)
        tokens = torch.cat([tokens, fresh], dim=1)
        if stop is not None and (tokens[:, prompt.shape[1] :] == stop).any(dim=1).all():
            break
    return tokens[:, prompt.shape[1] :]
