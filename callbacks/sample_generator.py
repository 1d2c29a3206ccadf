"""Write samples to the run folder at intervals, with their entropy and generative perplexity."""

import json
import logging
import math
import statistics
from typing import Any

from composer import Callback, Logger, State
from composer.utils import model_eval_mode

from llm.config.callbacks import SamplingConfig
from llm.errors import RunError, UserError
from llm.eval.generate import SamplingParams
from llm.eval.reference_lm import entropy, load_reference_lm
from llm.eval.text_generator import TextGenerator
from llm.optim.averages import EvalWeights
from llm.parallel.ranks import Ranks
from llm.seeds import derive_seed
from llm.stores import Store
from llm.training.composer_model import LanguageModel

log = logging.getLogger("dalsegno")


class SampleGenerator(Callback):
    """All ranks draw the same samples, since a sharded model needs them all. Rank 0 scores and stores them."""

    state_key = "Samples"

    def __init__(
        self,
        config: SamplingConfig,
        every: int,
        writer: TextGenerator,
        model: LanguageModel,
        weights: EvalWeights,
        store: Store,
        ranks: Ranks,
        seed: int,
    ) -> None:
        self.config, self.every, self.writer, self.model = config, every, writer, model
        self.weights, self.store, self.ranks, self.seed = weights, store, ranks, seed
        self.unsent: dict[str, str] = {}  # what the store has not yet taken; it travels in checkpoints
        self.prompts = [writer.tokenizer.encode(prompt) for prompt in config.prompts]
        needed = max(map(len, self.prompts)) + (config.max_new_tokens or 1)
        if needed > writer.net.max_seq_len:
            raise UserError(
                f"callbacks.sampling needs {needed} tokens for a prompt and its sample, more than max_seq_len."
            )
        if config.judge:
            ranks.on_rank_zero(
                lambda: bool(load_reference_lm(config.judge))
            )  # so that a wrong name is found before step 1

    def batch_end(self, state: State, logger: Logger) -> None:
        step, config, net = int(state.timestamp.batch), self.config, self.writer.net
        if step % self.every and step != state.max_duration.value:
            return
        sampling = SamplingParams(config.temperature, config.top_k, config.top_p, self.writer.tokenizer.vocab_size)
        samples = []
        with self.weights.swapped_in(None), model_eval_mode(self.model), self.model.autocast(net.device):
            for number, prompt in enumerate(self.prompts):
                count, seed = (
                    config.max_new_tokens or net.max_seq_len - len(prompt),
                    derive_seed(self.seed, "sample", number),
                )
                samples += [
                    (prompt, new) for new in self.writer.sample(prompt, count, config.num_samples, sampling, seed)
                ]
        if self.ranks.rank == 0:
            self._record(step, samples, logger)

    def _record(self, step: int, samples: list[tuple[list[int], list[int]]], logger: Logger) -> None:
        tokenizer, whole = self.writer.tokenizer, [prompt + new for prompt, new in samples]
        rows: list[dict[str, Any]] = [
            {"prompt": tokenizer.decode(prompt), "text": tokenizer.decode(prompt + new), "entropy": entropy(new)}
            for prompt, new in samples
        ]
        metrics = {"samples/entropy": statistics.fmean(row["entropy"] for row in rows)}
        if self.config.judge:
            scores = load_reference_lm(self.config.judge).perplexities(whole, tokenizer, self.writer.net.device)
            metrics["samples/generative_perplexity"] = statistics.fmean(scores)
            for row, score in zip(rows, scores, strict=True):
                row["perplexity"] = score if math.isfinite(score) else None
        logger.log_metrics(metrics)
        self.unsent[f"samples/step-{step}.jsonl"] = "".join(json.dumps(row) + "\n" for row in rows)
        try:
            for key in list(self.unsent):
                self.store.write(key, self.unsent[key].encode())
                del self.unsent[key]
        except RunError as error:
            log.warning(f"The samples of step {step} wait for the next ones: {error}")

    def state_dict(self) -> dict[str, Any]:
        return dict(self.unsent)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.unsent = dict(state)
