"""How good samples are: their perplexity under another model, and their entropy, which repetition would lower."""

import collections
import functools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from llm.data.tokenizer import Tokenizer, load_tokenizer
from llm.errors import UserError


def entropy(ids: Sequence[int]) -> float:
    """In bits, of the sample's own ids."""
    return sum(count / len(ids) * math.log2(len(ids) / count) for count in collections.Counter(ids).values())


class Judge:
    """A Hugging Face causal model. It rests in host memory between uses."""

    def __init__(self, name: str) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        try:
            self.model = transformers.AutoModelForCausalLM.from_pretrained(
                name, use_safetensors=True, trust_remote_code=False
            )
            self.model.float().eval()
        except (OSError, ValueError) as error:
            raise UserError(f"The judge {name} cannot be loaded: {str(error).splitlines()[0]}") from None
        self.tokenizer = load_tokenizer(name)

    @torch.no_grad()
    def perplexities(self, samples: list[list[int]], tokenizer: Tokenizer, device: torch.device) -> list[float]:
        """Of each sample's tokens after the first, end-of-text included. NaN for a sample of one token."""
        self.model.to(device)
        try:
            return [self._perplexity(torch.tensor(self._own_ids(ids, tokenizer), device=device)) for ids in samples]
        finally:
            self.model.cpu()

    def _own_ids(self, ids: list[int], tokenizer: Tokenizer) -> list[int]:
        if tokenizer.fingerprint == self.tokenizer.fingerprint:
            return ids
        own: list[int] = []
        start, end = 0, [] if self.tokenizer.eos_id is None else [self.tokenizer.eos_id]
        for at in (at for at, index in enumerate(ids) if index == tokenizer.eos_id):
            own, start = own + self.tokenizer.encode(tokenizer.decode(ids[start:at])) + end, at + 1
        return own + self.tokenizer.encode(tokenizer.decode(ids[start:]))

    def _perplexity(self, ids: torch.Tensor) -> float:
        if len(ids) < 2:
            return math.nan
        limit = getattr(self.model.config, "max_position_embeddings", len(ids))  # longer samples go in pieces
        pieces = zip(ids[:-1].split(limit), ids[1:].split(limit), strict=True)
        nll = sum(F.cross_entropy(self.model(x[None]).logits[0], y, reduction="sum").item() for x, y in pieces)
        return math.exp(nll / (len(ids) - 1))


load_judge = functools.cache(Judge)
