"""The `callbacks` section."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from llm.config.base import Interval, Section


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


class CallbacksConfig(Section):
    nan_guard: NanGuardConfig | None = NanGuardConfig()
    garbage_collection: GarbageCollectionConfig | None = GarbageCollectionConfig()
    load_balancing: LoadBalancingConfig = LoadBalancingConfig()
    sampling: SamplingConfig | None = None
