"""A user's own Composer callbacks and algorithms."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from composer import Algorithm, Callback

from llm.config.custom import CustomConfig
from llm.custom import build_custom_object
from llm.errors import UserError

T = TypeVar("T", Callback, Algorithm)


def build_custom(section: str, chosen: Mapping[str, CustomConfig | None], kind: type[T]) -> dict[str, T]:
    """By their keys in the config, under which checkpoints file their state."""
    return {f"{section}.{key}": _build(f"{section}.{key}", own, kind) for key, own in chosen.items() if own}


def _build(key: str, config: CustomConfig, kind: type[T]) -> T:
    made = build_custom_object(key, config)
    if not isinstance(made, kind):
        raise UserError(f"{key}: {config.target} is not a composer.{kind.__name__}.")
    return made


def stored_state(name: str, owner: Callback | Algorithm) -> dict[str, Any]:
    """Checkpoints hold no pickle, so the state must be plain."""
    # By name, since importing the algorithms takes seconds.
    if type(owner).__module__.startswith(("composer.algorithms.ema", "composer.algorithms.swa")):
        raise UserError(f"{name} would corrupt a sharded or resumed run. Use callbacks.averaging.")
    state = owner.state_dict()
    try:
        json.dumps(state)
    except (TypeError, ValueError) as error:
        raise UserError(f"The state_dict() of {name} must hold only what JSON can: {error}.") from None
    return state
