"""An adapter that runs our causal models in lm-evaluation-harness.

python -m dalsegno.harness --model dalsegno --model_args path=runs/mine --tasks lambada_openai
"""

import sys
from typing import Any

import torch

from dalsegno import messages
from dalsegno.models.loaded import load_model
from llm.errors import RunError, UserError
from llm.eval.generate import SamplingParams, before_stop, generate
from llm.eval.likelihood import Request, require_causal, score_continuations

try:
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
except ModuleNotFoundError as error:
    if error.name != "lm_eval":
        raise
    _NOT_INSTALLED = 'lm-evaluation-harness is not installed. Install dalsegno again the same way, as ".[harness]".'
    if __name__ == "__main__":
        raise SystemExit(_NOT_INSTALLED) from None
    raise ImportError(_NOT_INSTALLED) from None

# From the harness's device names to ours. Its command asks for cuda:0 by default, even where there is no GPU.
_DEVICES = {"auto": "auto", "cpu": "cpu", "gpu": "gpu", "cuda": "gpu", "cuda:0": "auto"}
_AUTO_BATCH_SIZE = 8


@register_model("dalsegno")
class HarnessModel(TemplateLM):
    """A stored model behind the harness's `LM` interface, in one process. `path` is as for `load_model`."""

    def __init__(
        self,
        path: str,
        average: str | None = None,
        device: str = "auto",
        batch_size: int | str = 1,
        max_batch_size: int | None = None,
        trust_code: bool = False,
    ) -> None:
        """A batch has as many tokens as `batch_size` full-length sequences. `auto` means `max_batch_size`, or 8."""
        super().__init__()
        if device not in _DEVICES:
            raise UserError(f"The device {device!r} is not cpu or cuda. Choose among GPUs with CUDA_VISIBLE_DEVICES.")
        self.model = load_model(path, _DEVICES[device], average, trust_code)
        require_causal(self.model.net)
        self._device = self.model.net.device
        if str(batch_size).startswith("auto"):
            batch_size = max_batch_size or _AUTO_BATCH_SIZE
        self.batch_tokens = int(batch_size) * self.model.net.max_seq_len

    @property
    def eot_token_id(self) -> int:
        """The token that stands in for an empty context."""
        return self.model.tokenizer.as_prompt([])[0]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """Tokenize a text. Unless `add_special_tokens` is False, a BOS token comes first if training had one."""
        tokenizer = self.model.tokenizer
        token_ids = tokenizer.encode(string)
        if add_special_tokens is False:
            return token_ids
        return tokenizer.prefix_ids + token_ids

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        """Return each continuation's log-likelihood, and whether greedy decoding gives it."""
        tokenized = [Request(context or [self.eot_token_id], continuation) for _, context, continuation in requests]
        scores = score_continuations(self.model.net, tokenized, self.batch_tokens, check_greedy=True)
        return [(-score.nll, score.is_greedy) for score in scores]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        """Return the log-likelihood of each whole text, however long."""
        tokenized = []
        for request in requests:
            token_ids = self.tok_encode(request.args[0], add_special_tokens=False)
            tokenized.append(Request([self.eot_token_id], token_ids))
        scores = score_continuations(self.model.net, tokenized, self.batch_tokens)
        return [-score.nll for score in scores]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """Continue each context, up to the first of its stop strings."""
        return [self._generate_one(*request.args) for request in requests]

    def _generate_one(self, context: str, gen_kwargs: dict[str, Any]) -> str:
        tokenizer = self.model.tokenizer
        options: dict[str, Any] = dict(normalize_gen_kwargs(gen_kwargs))
        stop_strings = [stop for stop in options.pop("until") if stop]
        max_new_tokens = options.pop("max_gen_toks")
        temperature = options.pop("temperature", 1.0)
        if not options.pop("do_sample"):
            temperature = 0.0
        top_k = options.pop("top_k", None)
        top_p = options.pop("top_p", None)
        sampling = SamplingParams(temperature, top_k, top_p, tokenizer.vocab_size)
        if options:
            raise UserError(f"The task asks for {', '.join(options)} in generation, which dalsegno does not have.")

        def has_stop_string(new_ids: torch.Tensor) -> bool:
            new_text = tokenizer.decode(new_ids[0].tolist())
            return any(stop in new_text for stop in stop_strings)

        prompt = self._encode_prompt(context, max_new_tokens)
        seed = int(torch.randint(2**31, ()))  # from the global generator, which the harness seeds
        new_ids = generate(self.model.net, prompt, max_new_tokens, sampling, seed, tokenizer.stop_ids, has_stop_string)
        text = tokenizer.decode(before_stop(new_ids[0].tolist(), tokenizer.stop_ids))
        stop_positions = [text.index(stop) for stop in stop_strings if stop in text]
        return text[: min(stop_positions, default=len(text))]

    def _encode_prompt(self, context: str, max_new_tokens: int) -> torch.Tensor:
        """Return token ids [1, length], truncated on the left to leave room for the new tokens if they can fit."""
        max_length = self.model.net.max_seq_len
        if max_new_tokens < max_length:
            max_length -= max_new_tokens
        token_ids = self.tok_encode(context)[-max_length:] or [self.eot_token_id]
        return torch.tensor([token_ids], device=self._device)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    try:
        cli_evaluate()
    except RunError as failure:
        sys.exit(messages.report_error(failure))
