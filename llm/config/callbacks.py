"""The `callbacks` section."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from llm.config.base import Section


class NanGuardConfig(Section):
    max_skips: PositiveInt = 3
    spike_steps: PositiveInt | None = 20
    spike_deviations: PositiveFloat = 6.0
    spike_window: Annotated[int, Field(ge=2)] = 128
    max_rollbacks: NonNegativeInt = 3
    extra_batches: NonNegativeInt = 0


class GarbageCollectionConfig(Section):
    batch_interval: PositiveInt = 100


class CallbacksConfig(Section):
    """Each entry is switched off by null."""

    nan_guard: NanGuardConfig | None = NanGuardConfig()
    garbage_collection: GarbageCollectionConfig | None = GarbageCollectionConfig()
