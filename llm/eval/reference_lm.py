"""Metrics for generated samples: generative perplexity under a reference model, and entropy, to detect repetition."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from llm.compat.transformers import refusing_pickles
from llm.data.hub import hub_request
from llm.data.tokenizer import Tokenizer, load_tokenizer
from llm.errors import UserError


def entropy(token_ids: Sequence[int]) -> float:
    """Return the entropy, in bits, of a sample's unigram distribution."""
    length = len(token_ids)
    counts = collections.Counter(token_ids).values()
    return sum(count / length * math.log2(length / count) for count in counts)


def _refuse_hub_kernels(settings: dict[str, Any]) -> None:
    """Raise ValueError if a config.json names a repository as an implementation, which transformers would import."""
    for key, value in settings.items():
        if "implementation" in key and "/" in str(value):
            raise ValueError(f"its {key} is {value}, which is code from the hub and is never run.")
        if isinstance(value, dict):
            _refuse_hub_kernels(value)


class ReferenceLM:
    """The Hugging Face causal model that scores samples (`callbacks.sampling.judge`). It is on the CPU between uses."""

    def __init__(self, name: str) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        try:
            _refuse_hub_kernels(transformers.PretrainedConfig.get_config_dict(name)[0])
            with refusing_pickles():
                self.model = hub_request(
                    lambda: transformers.AutoModelForCausalLM.from_pretrained(
                        name, use_safetensors=True, trust_remote_code=False
                    )
                )
        except (OSError, ValueError) as error:
            raise UserError(f"The judge {name} cannot be loaded: {str(error).splitlines()[0]}") from None
        self.model.float().eval()
        self.tokenizer = load_tokenizer(name)

    @torch.no_grad()
    def perplexities(self, samples: list[list[int]], tokenizer: Tokenizer, device: torch.device) -> list[float]:
        """Return the perplexity of each sample, whose token ids are those of `tokenizer`.

        Every token but the first is scored, EOS included. A sample of one token gives NaN.
        """
        self.model.to(device)
        try:
            perplexities = []
            for sample in samples:
                token_ids = torch.tensor(self._retokenize(sample, tokenizer), device=device)
                perplexities.append(self._perplexity(token_ids))
            return perplexities
        finally:
            self.model.cpu()

    def _retokenize(self, token_ids: list[int], source_tokenizer: Tokenizer) -> list[int]:
        """Convert to this model's token ids, one document at a time, so that each EOS becomes this model's EOS."""
        if source_tokenizer.fingerprint == self.tokenizer.fingerprint:
            return token_ids
        converted: list[int] = []
        document: list[int] = []
        for token_id in token_ids:
            if token_id != source_tokenizer.eos_id:
                document.append(token_id)
                continue
            converted += self.tokenizer.encode(source_tokenizer.decode(document))
            if self.tokenizer.eos_id is not None:
                converted.append(self.tokenizer.eos_id)
            document = []
        return converted + self.tokenizer.encode(source_tokenizer.decode(document))

    def _perplexity(self, token_ids: torch.Tensor) -> float:
        """A sample that exceeds the model's context length is scored in chunks."""
        if len(token_ids) < 2:
            return math.nan
        context_length = getattr(self.model.config, "max_position_embeddings", len(token_ids))
        input_chunks = token_ids[:-1].split(context_length)
        target_chunks = token_ids[1:].split(context_length)
        chunk_nlls = []
        for inputs, targets in zip(input_chunks, target_chunks, strict=True):
            logits = self.model(inputs[None]).logits[0]
            chunk_nlls.append(F.cross_entropy(logits, targets, reduction="sum").item())
        return math.exp(sum(chunk_nlls) / (len(token_ids) - 1))


@functools.cache
def load_reference_lm(name: str) -> ReferenceLM:
    """Load a reference model once per process."""
    return ReferenceLM(name)
