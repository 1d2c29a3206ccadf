"""Our causal models in lm-evaluation-harness.

python -m dalsegno.harness --model dalsegno --model_args path=runs/mine --tasks lambada_openai
"""

import sys
from typing import Any

import torch

from dalsegno import messages
from dalsegno.models import load_model
from llm.errors import RunError, UserError
from llm.eval.generate import Sampling, generate
from llm.eval.likelihood import Request, require_causal, score

try:
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
except ModuleNotFoundError as error:
    if error.name != "lm_eval":
        raise
    MISSING = 'lm-evaluation-harness is not installed. Install dalsegno again the same way, as ".[harness]".'
    raise (SystemExit if __name__ == "__main__" else ImportError)(MISSING) from None


@register_model("dalsegno")
class HarnessModel(TemplateLM):
    def __init__(
        self,
        path: str,
        average: str | None = None,
        device: str = "auto",
        batch_size: int | str = 1,
        max_batch_size: int | None = None,
    ) -> None:
        """A batch holds as many tokens as `batch_size` full rows; `auto` stands for `max_batch_size`, or 8."""
        super().__init__()
        if device not in ("auto", "cpu", "gpu", "cuda", "cuda:0"):
            raise UserError(f"The device {device!r} is not cpu or cuda. Choose among GPUs with CUDA_VISIBLE_DEVICES.")
        # The harness's command asks for cuda:0 by default, even where there is none.
        self.model = load_model(path, {"cuda:0": "auto", "cuda": "gpu"}.get(device, device), average)
        require_causal(self.model.net)
        self._device = self.model.net.device
        rows = (max_batch_size or 8) if str(batch_size).startswith("auto") else int(batch_size)
        self.batch_tokens = rows * self.model.net.max_seq_len

    @property
    def eot_token_id(self) -> int:
        return self.model.tokenizer.as_context([])[0]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        tokenizer = self.model.tokenizer
        return ([] if add_special_tokens is False else tokenizer.lead) + tokenizer.encode(string)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        asked = [Request(context or [self.eot_token_id], ending) for _, context, ending in requests]
        return [(-nll, greedy) for nll, greedy in score(self.model.net, asked, self.batch_tokens, greedy=True)]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        asked = [Request([self.eot_token_id], self.tok_encode(request.args[0], False)) for request in requests]
        return [-found.nll for found in score(self.model.net, asked, self.batch_tokens)]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        return [self._continue(*request.args) for request in requests]

    def _continue(self, context: str, given: dict[str, Any]) -> str:
        net, tokenizer = self.model.net, self.model.tokenizer
        options: dict[str, Any] = dict(normalize_gen_kwargs(given))
        stops, count = [stop for stop in options.pop("until") if stop], options.pop("max_gen_toks")
        temperature = options.pop("temperature", 1.0) * options.pop("do_sample")
        sampling = Sampling(temperature, options.pop("top_k", None), options.pop("top_p", None), tokenizer.vocab_size)
        if options:
            raise UserError(f"The task asks for {', '.join(options)} in generation, which dalsegno does not have.")
        room = net.max_seq_len - count if count < net.max_seq_len else net.max_seq_len
        prompt = torch.tensor([self.tok_encode(context)[-room:] or [self.eot_token_id]], device=self._device)

        def has_stopped(new: torch.Tensor) -> bool:
            return any(map(tokenizer.decode(new[0].tolist()).__contains__, stops))

        seed = int(torch.randint(2**31, ()))  # from the stream that the harness seeds
        ids = generate(net, prompt, count, sampling, seed, tokenizer.eos_id, has_stopped)[0].tolist()
        text = tokenizer.decode([index for index in ids if index != tokenizer.eos_id])
        return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    try:
        cli_evaluate()
    except RunError as failure:
        sys.exit(messages.report(failure))
