"""The `callbacks` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from llm.config.base import Interval, Name, Probability, Section, Span, raise_conflicts
from llm.config.custom import CustomConfig


class NanGuardConfig(Section):
    """Skipping steps whose gradients are not finite, and rolling back when the loss diverges."""

    max_skips: PositiveInt = 3
    """Roll back after this many consecutive steps that are not finite."""
    spike_steps: PositiveInt | None = 20
    """Roll back after this many consecutive steps of a loss spike. `null` turns spike detection off."""
    spike_deviations: PositiveFloat = 6.0
    """A step belongs to a spike if its loss is this many standard deviations above the recent mean."""
    spike_window: Annotated[int, Field(ge=2)] = 128
    """The number of earlier steps from which that mean and deviation are taken."""
    max_rollbacks: NonNegativeInt = 3
    """Give up after this many rollbacks in the whole run."""
    extra_batches: NonNegativeInt = 0
    """Further batches to skip after a rollback, for a long stretch of bad data."""


class GarbageCollectionConfig(Section):
    """Running Python's garbage collector on all ranks at the same step, so that no rank waits for another's."""

    batch_interval: PositiveInt = 100
    """Steps between collections."""


class StragglersConfig(Section):
    """Naming a [slow rank](watching.md#a-slow-rank) in the log and the metrics."""

    batch_interval: PositiveInt = 20
    """Steps between comparisons. Each rank is judged by its median over these steps."""
    threshold: PositiveFloat = 0.2
    """A rank is slow if its own work takes longer than the median rank's by more than this fraction."""
    min_seconds: NonNegativeFloat = 0.05
    """It must also take longer by more than this many seconds in a step."""
    patience: PositiveInt = 3
    """A rank is named once it is slow in this many consecutive comparisons."""


class ReplicaCheckConfig(Section):
    """Stopping the job if [replicas differ](watching.md#a-wrong-rank) that should be bitwise equal."""

    batch_interval: PositiveInt = 100
    """Steps between checks. There is also one before each save."""
    custom_optimizer: bool = False
    """Check under an optimizer of your own too. It must compute bitwise the same update on every replica."""


class LoadBalancingConfig(Section):
    """Logging how evenly tokens are routed to experts."""

    batch_interval: PositiveInt = 10
    """Steps between logs."""
    dead_after: PositiveInt = 100
    """Warn of an expert that has had no token for this many steps."""


class SamplingConfig(Section):
    """Generating text during training, into `samples/step-N.jsonl` in the run folder."""

    interval: Interval = "1000ba"
    """How often, and also at the end. All ranks take part, so it must fit `step_timeout`, and a stop waits for it."""
    prompts: Annotated[tuple[str, ...], Field(min_length=1)] = ("",)
    """The texts to continue."""
    num_samples: PositiveInt = 4
    """Samples for each prompt."""
    max_new_tokens: PositiveInt | None = None
    """The length of a sample; by default up to `max_seq_len`. A sample does not end at the end-of-text token."""
    temperature: NonNegativeFloat = 1.0
    """Divides the logits. 0 is greedy decoding."""
    top_k: PositiveInt | None = None
    """Sample among this many most likely tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Sample among the most likely tokens that make up this probability."""
    judge: str | None = None
    """The reference model for generative perplexity: a Hugging Face causal model in safetensors, by name or folder."""


class AverageConfig(Section):
    """One running average of the weights, which is validated and saved beside them."""

    method: Literal["ema", "polynomial", "mean"] = "ema"
    """Update n gives the newest weights a share of 1 - `decay`, of (`power` + 1)/(`power` + n), or of 1/n."""
    decay: Probability = 0.99
    """For `ema`, which begins as the weights at `start`."""
    power: NonNegativeFloat = 8.0
    """For `polynomial`."""
    period: Interval = "1ba"
    """The time between updates. Skipped steps do not count."""
    start: Span = "0ba"
    """When averaging begins."""
    host_memory: bool = False
    """Keep the average off the GPU, at the cost of a copy at each update."""
    train_loss_interval: PositiveInt | None = None
    """Every this many steps, log `loss/average/<name>/train` on the coming batch."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        conflicts = {}
        if self.method != "ema" and not self.is_default("decay"):
            conflicts["decay"] = "needs method: ema"
        if self.method != "polynomial" and not self.is_default("power"):
            conflicts["power"] = "needs method: polynomial"
        raise_conflicts(conflicts)
        return self


class StabilityConfig(Section):
    """Logging early signs of divergence: the size of the logits, and each layer's gradient and update norms."""

    batch_interval: PositiveInt = 10
    """Steps between logs."""


class ProfilerConfig(Section):
    """Writing torch profiler traces into `traces/` in the run folder."""

    steps: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (5,)
    """The steps to trace."""
    memory: bool = False
    """Record allocations too."""
    stacks: bool = False
    """Record Python stacks too."""


class CallbacksConfig(Section):
    """What runs beside training. `null` turns an optional callback off, and `{}` turns it on with its defaults."""

    nan_guard: NanGuardConfig | None = NanGuardConfig()
    """Skips steps that are not finite, and rolls back when the loss diverges."""
    garbage_collection: GarbageCollectionConfig | None = GarbageCollectionConfig()
    """Schedules Python's garbage collector."""
    stragglers: StragglersConfig | None = StragglersConfig()
    """Names a rank that keeps the others waiting."""
    replica_check: ReplicaCheckConfig | None = ReplicaCheckConfig()
    """Stops the job if ranks that should hold the same values do not."""
    load_balancing: LoadBalancingConfig = LoadBalancingConfig()
    """Logs the experts' load, if the model has experts."""
    sampling: SamplingConfig | None = None
    """Generates text during training."""
    averaging: dict[Name, AverageConfig] = Field(default_factory=dict)
    """Running averages of the weights, each under a name of your choice."""
    stability: StabilityConfig | None = None
    """Logs early signs of divergence."""
    profiler: ProfilerConfig | None = None
    """Traces chosen steps."""
    custom: dict[Name, CustomConfig | None] = Field(default_factory=dict)
    """Composer callbacks of your own, each under a name of your choice."""
