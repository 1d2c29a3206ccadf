"""`TextGenerator`, which generates text with the sampler that suits the model's objective."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from llm.config.objective import ObjectiveConfig
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.eval.euler import sample_flow
from llm.eval.generate import SamplingParams, before_stop, check_length, generate
from llm.eval.speculative import speculative_decode
from llm.model.transformer import Transformer
from llm.objectives.flow_matching import FlowMatching

log = logging.getLogger("dalsegno")

_DEFAULT_NEW_TOKENS = 100
_TO_FILL = -1  # in place of a token id, where a flow-matching model is to sample one


@dataclass(frozen=True)
class TextGenerator:
    """A model with its tokenizer. It generates autoregressively, speculatively, or by flow matching."""

    net: Transformer
    objective: ObjectiveConfig
    tokenizer: Tokenizer

    def generate(
        self,
        prompt: str = "",
        max_new_tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        speculative: bool = False,
        suffix: str = "",
        steps: int | None = None,
    ) -> str:
        """Return the prompt and its continuation, which ends before the first of the tokenizer's stop ids.

        With a `suffix`, a flow-matching model fills in the gap between the two, and the result ends with the suffix.
        """
        is_flow = self.objective.name == "flow_matching"
        if (suffix or steps) and not is_flow:
            raise UserError("A suffix and sampler steps are for flow-matching models, and this one is not.")
        prompt_ids = self.tokenizer.encode(prompt)
        suffix_ids = self.tokenizer.encode(suffix)
        stop_ids = self.tokenizer.stop_ids

        if not max_new_tokens:
            max_new_tokens = _DEFAULT_NEW_TOKENS
            if is_flow:  # the whole text has to fit into one sequence
                room = self.net.max_seq_len - len(prompt_ids) - len(suffix_ids)
                max_new_tokens = max(min(room, max_new_tokens), 1)

        if speculative:
            if temperature or top_k or top_p:
                raise UserError(
                    "Speculative decoding gives the greedy text, so it takes no temperature, top-k or top-p."
                )
            new_ids = self._decode_speculatively(prompt_ids, max_new_tokens)
        else:
            if temperature is None:
                temperature = 1.0
            sampling = SamplingParams(temperature, top_k, top_p, self.tokenizer.vocab_size)
            (new_ids,) = self.sample(
                prompt_ids, max_new_tokens, 1, sampling, seed, suffix_ids=suffix_ids, steps=steps, stop_ids=stop_ids
            )

        if not suffix_ids:
            new_ids = before_stop(new_ids, stop_ids)
        return self.tokenizer.decode(prompt_ids + new_ids + suffix_ids)

    def sample(
        self,
        prompt_ids: list[int],
        max_new_tokens: int,
        num_samples: int,
        sampling: SamplingParams,
        seed: int,
        *,
        suffix_ids: Sequence[int] = (),
        steps: int | None = None,
        stop_ids: Sequence[int] = (),
    ) -> list[list[int]]:
        """Return the new token ids of each sample. A causal model ends early once all samples have a stop id."""
        if self.objective.name != "flow_matching":
            prompt = self._as_batch(self.tokenizer.as_prompt(prompt_ids), num_samples)
            return generate(self.net, prompt, max_new_tokens, sampling, seed, stop_ids).tolist()

        gap_start = len(prompt_ids)
        gap_end = gap_start + max_new_tokens
        check_length(self.net, gap_end + len(suffix_ids), "With the new tokens, the text")
        gap = [_TO_FILL] * max_new_tokens
        template = self._as_batch([*prompt_ids, *gap, *suffix_ids], num_samples)
        flow = FlowMatching(self.objective, self.net.config.vocab_size or 0)
        steps = steps or self.objective.sampling_steps
        tokens = sample_flow(self.net, flow, template, template == _TO_FILL, steps, sampling, seed)
        return tokens[:, gap_start:gap_end].tolist()

    def _decode_speculatively(self, prompt_ids: list[int], max_new_tokens: int) -> list[int]:
        if self.net.head_spec.heads < 2:
            raise UserError("Speculative decoding needs a model trained with several heads (objective: multi_token).")
        prompt = self._as_batch(self.tokenizer.as_prompt(prompt_ids), 1)
        tokenizer = self.tokenizer
        result = speculative_decode(self.net, prompt, max_new_tokens, tokenizer.vocab_size, tokenizer.stop_ids)
        acceptance_rate = result.accepted / max(result.drafted, 1)
        log.info(
            f"Accepted {result.accepted} of {result.drafted} drafted tokens ({acceptance_rate:.0%}): "
            f"{len(result.token_ids)} tokens in {result.passes} passes."
        )
        return result.token_ids

    def _as_batch(self, token_ids: list[int], batch_size: int) -> torch.Tensor:
        """Repeat one sequence into a batch on the model's device."""
        return torch.tensor([token_ids] * batch_size, device=self.net.device)
