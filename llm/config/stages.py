"""One entry of `stages`."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from llm.config.base import Interval, Name, Section
from llm.config.model import MAX_SEQ_LEN
from llm.config.rope import RopeScaling

MAX_STAGES = 1024


class StageConfig(Section):
    """One [stage](stages.md) of a run. It keeps what it does not set from the stage before, or from the top level."""

    name: Name
    """Names the stage in the log, the plan and the report."""
    duration: Interval | None = None
    """The stage's length, in `ba`, `tok`, `ep` or `dur`. The last stage needs none: it runs to `max_duration`."""
    weights: dict[Name, NonNegativeFloat | None] | None = None
    """The whole mixture: the weight of each of `data.sources`. A source that is left out has the weight 0.

    With `null` for each weight, the sources that are named count by their sizes.
    """
    global_train_batch_size: PositiveInt | None = None
    """Sequences in a step, over all ranks."""
    max_seq_len: Annotated[int, Field(ge=2, le=MAX_SEQ_LEN)] | None = None
    """The sequence length."""
    rope_theta: PositiveFloat | None = None
    """In place of `model.rope_theta`."""
    rope_scaling: RopeScaling | None = None
    """In place of `model.rope_scaling`. `{name: linear, factor: 1}` ends the scaling of the stages before."""
