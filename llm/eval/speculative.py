"""Greedy decoding in fewer passes: the further heads draft tokens, and the next pass checks them with the first."""

from typing import NamedTuple

import torch
from torch import Tensor

from llm.eval.generate import check_fits, within_context
from llm.model.context import Cache
from llm.model.transformer import OutputLayer, Transformer


class Speculation(NamedTuple):
    ids: list[int]
    passes: int
    drafted: int
    accepted: int


@torch.no_grad()
def speculate(net: Transformer, prompt: Tensor, new_tokens: int, vocab_size: int, stop: int | None) -> Speculation:
    """Continue one row [1, L] with the ids that greedy decoding gives."""
    check_fits(net, prompt.shape[1], "The prompt")
    tokens, fresh, cache, draft = prompt, prompt, Cache(len(net.blocks)), prompt[:, :0]
    passes = drafted = accepted = 0
    new: list[int] = []
    while len(new) < new_tokens and stop not in new:
        fresh, cache = within_context(net, tokens, fresh, cache)
        draft = draft[:, : min(net.max_seq_len - cache.length - fresh.shape[1], new_tokens - len(new) - 1)]

        def best(layer: OutputLayer, hidden: Tensor, checked: int = draft.shape[1] + 1) -> Tensor:
            return layer.logits(hidden[:, 0, -checked:])[..., :vocab_size].argmax(dim=-1)

        guesses = net(torch.cat([fresh, draft], dim=1), best, cache=cache, all_heads=True)  # [heads, checked]
        right = int((guesses[0, :-1] == draft[0]).cumprod(dim=0).sum())
        cache.forget(draft.shape[1] - right)
        passes, drafted, accepted = passes + 1, drafted + draft.shape[1], accepted + right
        tokens = torch.cat([tokens, guesses[:1, : right + 1]], dim=1)
        fresh, draft, new = tokens[:, -1:], guesses[None, 1:, right], tokens[0, prompt.shape[1] :].tolist()
    return Speculation(new[: new.index(stop) + 1] if stop in new else new, passes, drafted, accepted)  # type: ignore[arg-type]
