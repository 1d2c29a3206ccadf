"""Sampling text one token at a time."""

from collections.abc import Callable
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
        ids = None
        if self.top_k or self.top_p:
            logits, ids = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        # In float64, since float32 draws lose the tail of a large vocabulary.
        probabilities = (logits.double() / self.temperature).softmax(dim=-1)
        if self.top_p is not None:
            probabilities = probabilities * (probabilities.cumsum(dim=-1) - probabilities < self.top_p)
        ladder = probabilities.cumsum(dim=-1)
        height = torch.rand(len(ladder), 1, generator=generator, dtype=ladder.dtype, device=ladder.device)
        drawn = torch.searchsorted(ladder, (1 - height) * ladder[:, -1:]).clamp(max=ladder.shape[1] - 1)
        return drawn if ids is None else ids.gather(1, drawn)


def check_fits(net: Transformer, tokens: int, what: str) -> None:
    if tokens > net.max_seq_len:
        raise UserError(f"{what} has {tokens} tokens, and the model takes {net.max_seq_len}. Shorten it.")


def within_context(net: Transformer, tokens: Tensor, fresh: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
    """The model never saw a longer row than its own, so a full cache starts over from the last three quarters."""
    if cache.length < net.max_seq_len:
        return fresh, cache
    return tokens[:, -(net.max_seq_len * 3 // 4) :], Cache(len(net.blocks))


def _last_logits(layer: OutputLayer, hidden: Tensor) -> Tensor:
    return layer.logits(hidden[:, -1])


@torch.no_grad()
def generate(
    net: Transformer,
    prompt: Tensor,
    new_tokens: int,
    sampling: Sampling,
    seed: int = 0,
    stop: int | None = None,
    enough: Callable[[Tensor], bool] = lambda new: False,
) -> Tensor:
    """Continue each row of `prompt` [B, L] and return the new ids.

    It ends early once every row has drawn `stop`, or once `enough` holds of the new ids.
    """
    check_fits(net, prompt.shape[1], "The prompt")
    generator = torch.Generator(prompt.device).manual_seed(seed)
    tokens, fresh, cache = prompt, prompt, Cache(len(net.blocks))
    for _ in range(new_tokens):
        fresh, cache = within_context(net, tokens, fresh, cache)
        fresh = sampling.draw(net(fresh, _last_logits, cache=cache), generator)
        tokens = torch.cat([tokens, fresh], dim=1)
        new = tokens[:, prompt.shape[1] :]
        if (stop is not None and (new == stop).any(dim=1).all()) or enough(new):
            break
    return tokens[:, prompt.shape[1] :]
