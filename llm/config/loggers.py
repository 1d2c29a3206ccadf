"""The `loggers` section."""

from typing import Annotated, Literal

from pydantic import Field

from llm.config.base import Section, WallTime

Text = Annotated[str, Field(min_length=1)]


class WandBConfig(Section):
    """What is left out comes from W&B's own environment variables."""

    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")] | None = None
    entity: Text | None = None
    name: Text | None = None
    group: Text | None = None
    tags: tuple[Annotated[str, Field(min_length=1, max_length=64)], ...] = ()
    mode: Literal["online", "offline"] | None = None


class TensorBoardConfig(Section):
    log_dir: Text | None = None
    flush_interval: WallTime = "30s"


class LoggersConfig(Section):
    wandb: WandBConfig | None = None
    tensorboard: TensorBoardConfig | None = None
