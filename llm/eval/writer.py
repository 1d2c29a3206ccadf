"""Text from a model of any objective."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from llm.config.objective import ObjectiveConfig
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.eval.euler import sample_flow
from llm.eval.generate import Sampling, check_fits, generate
from llm.eval.speculative import speculate
from llm.model.transformer import Transformer
from llm.objectives.flow_matching import FlowMatching

log = logging.getLogger("dalsegno")


@dataclass(frozen=True)
class Writer:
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
        """The prompt and its continuation, up to the end-of-text token, or with a suffix up to that."""
        flow, end = self.objective.name == "flow_matching", self.tokenizer.eos_id
        if (suffix or steps) and not flow:
            raise UserError("A suffix and sampler steps are for flow-matching models, and this one is not.")
        before, after = self.tokenizer.encode(prompt), self.tokenizer.encode(suffix)
        room = self.net.max_seq_len - len(before) - len(after)
        count = max_new_tokens or (max(min(room, 100), 1) if flow else 100)
        if speculative:
            if temperature or top_k or top_p:
                raise UserError(
                    "Speculative decoding gives the greedy text, so it takes no temperature, top-k or top-p."
                )
            new = self._speculate(before, count)
        else:
            sampling = Sampling(1.0 if temperature is None else temperature, top_k, top_p, self.tokenizer.vocab_size)
            new = self.sample(before, count, 1, sampling, seed, after=after, steps=steps, stop=end)[0]
        if end is not None and end in new and not after:
            new = new[: new.index(end)]
        return self.tokenizer.decode(before + new + after)

    def sample(
        self,
        before: list[int],
        count: int,
        rows: int,
        sampling: Sampling,
        seed: int,
        *,
        after: Sequence[int] = (),
        steps: int | None = None,
        stop: int | None = None,
    ) -> list[list[int]]:
        """`count` new ids for each of `rows` samples; a causal model may end early once all have drawn `stop`."""
        if self.objective.name != "flow_matching":
            return generate(self.net, self._context(before, rows), count, sampling, seed, stop).tolist()
        check_fits(self.net, len(before) + count + len(after), "With the new tokens, the text")
        given = self._rows([*before, *[-1] * count, *after], rows)
        flow = FlowMatching(self.objective, self.net.config.vocab_size or 0)
        done = sample_flow(self.net, flow, given, given < 0, steps or self.objective.sampling_steps, sampling, seed)
        return done[:, len(before) : len(before) + count].tolist()

    def _speculate(self, before: list[int], count: int) -> list[int]:
        if self.net.role.heads < 2:
            raise UserError("Speculative decoding needs a model trained with several heads (objective: multi_token).")
        result = speculate(self.net, self._context(before, 1), count, self.tokenizer.vocab_size, self.tokenizer.eos_id)
        rate = f"{result.accepted} of {result.drafted} drafted tokens ({result.accepted / max(result.drafted, 1):.0%})"
        log.info(f"Accepted {rate}: {len(result.ids)} tokens in {result.passes} passes.")
        return result.ids

    def _context(self, ids: list[int], rows: int) -> torch.Tensor:
        return self._rows(self.tokenizer.as_prompt(ids), rows)

    def _rows(self, ids: list[int], rows: int) -> torch.Tensor:
        return torch.tensor([ids] * rows, device=self.net.device)
