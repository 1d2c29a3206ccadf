"""The `loggers` section."""

from typing import Annotated, Literal

from pydantic import Field

from llm.config.base import Section, WallTime

Text = Annotated[str, Field(min_length=1)]


class WandBConfig(Section):
    """Logging to Weights & Biases. What is left out comes from W&B's own environment variables."""

    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")] | None = None
    """The project; by default `dalsegno`."""
    entity: Text | None = None
    """The user or team."""
    name: Text | None = None
    """The run's name there; by default `run_name`."""
    group: Text | None = None
    """The group of runs."""
    tags: tuple[Annotated[str, Field(min_length=1, max_length=64)], ...] = ()
    """The run's tags."""
    mode: Literal["online", "offline"] | None = None
    """By default `online`."""


class TensorBoardConfig(Section):
    """Writing TensorBoard event files."""

    log_dir: Text | None = None
    """A folder or a store's URL, in which each run gets its own folder; by default `<save_folder>/tensorboard`."""
    flush_interval: WallTime = "30s"
    """How often the event file is written."""


class LoggersConfig(Section):
    """Where metrics go, besides `metrics.jsonl` and the console. `{}` turns a logger on with its defaults."""

    wandb: WandBConfig | None = None
    """Weights & Biases. Log in with `wandb login` or `WANDB_API_KEY`."""
    tensorboard: TensorBoardConfig | None = None
    """TensorBoard."""
