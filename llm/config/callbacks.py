"""The `callbacks` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from llm.config.base import Interval, Name, Probability, Section, Span, require


class NanGuardConfig(Section):
    max_skips: PositiveInt = 3
    spike_steps: PositiveInt | None = 20
    spike_deviations: PositiveFloat = 6.0
    spike_window: Annotated[int, Field(ge=2)] = 128
    max_rollbacks: NonNegativeInt = 3
    extra_batches: NonNegativeInt = 0


class GarbageCollectionConfig(Section):
    batch_interval: PositiveInt = 100


class LoadBalancingConfig(Section):
    batch_interval: PositiveInt = 10
    dead_after: PositiveInt = 100


class SamplingConfig(Section):
    interval: Interval = "1000ba"
    prompts: Annotated[tuple[str, ...], Field(min_length=1)] = ("",)
    num_samples: PositiveInt = 4
    max_new_tokens: PositiveInt | None = None
    temperature: NonNegativeFloat = 1.0
    top_k: PositiveInt | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    judge: str | None = None


class AverageConfig(Section):
    method: Literal["ema", "polynomial", "mean"] = "ema"
    decay: Probability = 0.99
    power: NonNegativeFloat = 8.0
    period: Interval = "1ba"
    start: Span = "0ba"
    host_memory: bool = False
    train_loss_interval: PositiveInt | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        usual = {key: getattr(self, key) == type(self).model_fields[key].default for key in ("decay", "power")}
        require(
            (usual["decay"] or self.method == "ema", "decay", "needs method: ema"),
            (usual["power"] or self.method == "polynomial", "power", "needs method: polynomial"),
        )
        return self


class StabilityConfig(Section):
    batch_interval: PositiveInt = 10


class ProfilerConfig(Section):
    steps: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (5,)
    memory: bool = False
    stacks: bool = False


class CustomConfig(Section):
    target: str
    args: dict[str, JsonValue] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _names_a_class(self) -> Self:
        source, _, name = self.target.rpartition(":")
        require((source and name.isidentifier(), "target", "is written package.module:Class or file.py:Class"))
        return self


class CallbacksConfig(Section):
    nan_guard: NanGuardConfig | None = NanGuardConfig()
    garbage_collection: GarbageCollectionConfig | None = GarbageCollectionConfig()
    load_balancing: LoadBalancingConfig = LoadBalancingConfig()
    sampling: SamplingConfig | None = None
    averaging: dict[Name, AverageConfig] = Field(default_factory=dict)
    stability: StabilityConfig | None = None
    profiler: ProfilerConfig | None = None
    custom: dict[Name, CustomConfig | None] = Field(default_factory=dict)
