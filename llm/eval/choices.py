"""A multiple-choice task, shared among the ranks. Each item is counted once."""

import itertools
import math
from collections.abc import Sequence

from llm.config.tasks import Convention
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.eval.items import Item
from llm.eval.likelihood import Request, score
from llm.model.transformer import Transformer
from llm.parallel.mesh import Layout


class Task:
    def __init__(self, items: Sequence[Item], convention: Convention, tokenizer: Tokenizer, layout: Layout) -> None:
        self.convention, self.layout, self.count = convention, layout, len(items)
        self.items = items[layout.data_rank :: layout.data_size]
        self.requests: list[list[Request]] = []
        layout.ranks.each(lambda: self.requests.extend(_encode(item, convention, tokenizer) for item in self.items))

    def ending_nll(self, net: Transformer, batch_tokens: int) -> list[list[float]]:
        """For each of this rank's items. All ranks call it together."""
        requests = [request for own in self.requests for request in own]
        scores = iter(score(net, requests, batch_tokens, agree=lambda passes: max(self.layout.ranks.gather(passes))))
        return [[found.nll for found in itertools.islice(scores, len(own))] for own in self.requests]

    def metrics(self, ending_nll: list[list[float]], max_seq_len: int) -> dict[str, float]:
        """Over all ranks. An item is `shortened` if the model could not see all of it at once."""
        right = right_normalized = shortened = 0
        for item, requests, nll in zip(self.items, self.requests, ending_nll, strict=True):
            sizes = map(len, item.choices if self.convention == "harness" else (r.ending for r in requests))
            right += _least(nll) == item.label
            right_normalized += _least([own / max(n, 1) for own, n in zip(nll, sizes, strict=True)]) == item.label
            shortened += any(len(context) + len(ending) > max_seq_len + 1 for context, ending in requests)
        items, right, right_normalized, shortened = map(
            int, self.layout.sum([len(self.items), right, right_normalized, shortened])
        )
        counts = {"correct": right, "correct_normalized": right_normalized, "shortened": shortened}
        return {"items": items, "acc": right / items, "acc_norm": right_normalized / items, **counts}

    def gathered(self, ending_nll: list[list[float]]) -> list[list[float]]:
        """Every item's, in the order of the file."""
        shares, size = dict(self.layout.ranks.gather((self.layout.data_rank, ending_nll))), self.layout.data_size
        return [shares[index % size][index // size] for index in range(self.count)]


def _least(values: list[float]) -> int | None:
    """A model whose scores are not numbers has chosen nothing."""
    return None if any(map(math.isnan, values)) else values.index(min(values))


def _encode(item: Item, convention: Convention, tokenizer: Tokenizer) -> list[Request]:
    if convention == "harness" and item.context.strip():
        # Tokenized as one text, and split by the count of the context's tokens.
        context = tokenizer.encode(item.context.rstrip())
        endings = [tokenizer.encode(f"{item.context} {choice}")[len(context) :] for choice in item.choices]
    else:
        context, endings = tokenizer.encode(item.context), [tokenizer.encode(f" {choice}") for choice in item.choices]
    if not all(endings):
        raise UserError(f"The tokenizer leaves nothing to score of a choice that follows {item.context[-60:]!r}.")
    return [Request(tokenizer.as_prompt(context), ending) for ending in endings]
