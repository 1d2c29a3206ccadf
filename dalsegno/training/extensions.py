"""A user's own Composer callbacks and algorithms."""

import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from composer import Algorithm, Callback

from llm.config.custom import CustomConfig
from llm.errors import UserError

T = TypeVar("T", Callback, Algorithm)


def build_custom(section: str, chosen: Mapping[str, CustomConfig | None], kind: type[T]) -> dict[str, T]:
    """By their keys in the config, under which checkpoints file their state."""
    return {f"{section}.{key}": _build(f"{section}.{key}", own, kind) for key, own in chosen.items() if own}


def _build(key: str, config: CustomConfig, kind: type[T]) -> T:
    source, _, name = config.target.rpartition(":")
    try:
        made = getattr(_load(source), name)(**config.args)
    except Exception as error:
        raise UserError(f"{key}: {config.target} cannot be made: {type(error).__name__}: {error}") from None
    if not isinstance(made, kind):
        raise UserError(f"{key}: {config.target} is not a composer.{kind.__name__}.")
    return made


def _load(source: str) -> ModuleType:
    if not source.endswith(".py"):
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # last, so that it hides no installed package
        return importlib.import_module(source)
    path = Path(source).expanduser().resolve()
    if str(path) not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(str(path), path)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules[str(path)]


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
