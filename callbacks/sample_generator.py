"""Generate text during training, and log its entropy and generative perplexity."""

import json
import logging
import math
import statistics
from typing import Any, NamedTuple

from composer import Callback, Logger, State
from composer.utils import model_eval_mode

from llm.config.callbacks import SamplingConfig
from llm.errors import RunError, UserError
from llm.eval.generate import SamplingParams
from llm.eval.reference_lm import entropy, load_reference_lm
from llm.eval.text_generator import TextGenerator
from llm.optim.averages import EvalWeights
from llm.parallel.ranks import Ranks
from llm.schedule import Period
from llm.seeds import derive_seed
from llm.stores import Store, store_timeout
from llm.training.composer_model import LanguageModel

log = logging.getLogger("dalsegno")

STORE_WAIT = 10.0  # seconds; training does not wait out an outage for its samples


class _Sample(NamedTuple):
    """A prompt and its generated continuation, as token ids."""

    prompt_ids: list[int]
    new_ids: list[int]

    @property
    def token_ids(self) -> list[int]:
        return self.prompt_ids + self.new_ids


class SampleGenerator(Callback):
    """Writes samples to `samples/` in the run folder, after every `interval` and after the last step.

    All ranks generate the same samples, since a sharded model needs them all. Rank 0 scores and stores them.
    """

    state_key = "Samples"

    def __init__(
        self,
        config: SamplingConfig,
        interval: Period,
        shortest_seq_len: int,
        generator: TextGenerator,
        model: LanguageModel,
        weights: EvalWeights,
        store: Store,
        ranks: Ranks,
        seed: int,
    ) -> None:
        self.config = config
        self.interval = interval
        self.generator = generator
        self.model = model
        self.weights = weights
        self.store = store
        self.ranks = ranks
        self.seed = seed
        # The text of each file that the store has not accepted yet, by its key. Checkpoints keep these.
        self.unwritten_files: dict[str, str] = {}

        self.prompts = [generator.tokenizer.encode(prompt) for prompt in config.prompts]
        longest_prompt = max(len(prompt_ids) for prompt_ids in self.prompts)
        longest_sample = longest_prompt + (config.max_new_tokens or 1)
        if longest_sample > shortest_seq_len:  # of any stage
            raise UserError(
                f"callbacks.sampling needs {longest_sample} tokens for a prompt and its sample, more than max_seq_len."
            )
        if config.judge:
            ranks.on_rank_zero(self._check_reference_lm)

    def _check_reference_lm(self) -> None:
        """Load the model that scores samples, so that a wrong name is reported before step 1."""
        assert self.config.judge
        load_reference_lm(self.config.judge)

    def batch_end(self, state: State, logger: Logger) -> None:
        step = int(state.timestamp.batch)
        if not self.interval.is_due(step) and step != state.max_duration.value:
            return
        samples = self._generate()
        if self.ranks.rank == 0:
            records, metrics = self._score(samples)
            logger.log_metrics(metrics)
            self._write(step, records)

    def _generate(self) -> list[_Sample]:
        config = self.config
        net = self.generator.net
        sampling = SamplingParams(config.temperature, config.top_k, config.top_p, self.generator.tokenizer.vocab_size)
        samples = []
        with self.weights.swapped_in(None), model_eval_mode(self.model), self.model.autocast(net.device):
            for index, prompt_ids in enumerate(self.prompts):
                max_new_tokens = config.max_new_tokens or net.max_seq_len - len(prompt_ids)
                seed = derive_seed(self.seed, "sample", index)
                for new_ids in self.generator.sample(prompt_ids, max_new_tokens, config.num_samples, sampling, seed):
                    samples.append(_Sample(prompt_ids, new_ids))
        return samples

    def _score(self, samples: list[_Sample]) -> tuple[list[dict[str, Any]], dict[str, float]]:
        """Return a JSON record of each sample, and the metrics of all together."""
        tokenizer = self.generator.tokenizer
        records: list[dict[str, Any]] = [
            {
                "prompt": tokenizer.decode(sample.prompt_ids),
                "text": tokenizer.decode(sample.token_ids),
                "entropy": entropy(sample.new_ids),
            }
            for sample in samples
        ]
        metrics = {"samples/entropy": statistics.fmean(record["entropy"] for record in records)}

        if self.config.judge:
            reference_lm = load_reference_lm(self.config.judge)
            sequences = [sample.token_ids for sample in samples]
            perplexities = reference_lm.perplexities(sequences, tokenizer, self.generator.net.device)
            metrics["samples/generative_perplexity"] = statistics.fmean(perplexities)
            for record, perplexity in zip(records, perplexities, strict=True):
                record["perplexity"] = perplexity if math.isfinite(perplexity) else None
        return records, metrics

    def _write(self, step: int, records: list[dict[str, Any]]) -> None:
        """Write this step's file, and any earlier ones that the store did not accept."""
        self.unwritten_files[f"samples/step-{step}.jsonl"] = "".join(json.dumps(record) + "\n" for record in records)
        try:
            for key, text in list(self.unwritten_files.items()):
                with store_timeout(STORE_WAIT):
                    self.store.write(key, text.encode())
                del self.unwritten_files[key]
        except RunError as error:
            log.warning(f"The samples of step {step} will be written with the next ones: {error}")

    def state_dict(self) -> dict[str, Any]:
        return dict(self.unwritten_files)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.unwritten_files = dict(state)
