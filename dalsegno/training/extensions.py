"""Build and check the user's own Composer callbacks and algorithms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from composer import Algorithm, Callback

from dalsegno.training.callback_state import CallbackStates
from llm.config.custom import CustomConfig
from llm.custom import build_custom_object
from llm.errors import UserError

Hook = TypeVar("Hook", Callback, Algorithm)
# They are recognised by module name, because importing Composer's algorithms takes seconds.
_AVERAGING_MODULES = ("composer.algorithms.ema", "composer.algorithms.swa")


@dataclass(frozen=True)
class UserHooks:
    """The callbacks and algorithms that the config names, by config key, and those that a program passes."""

    config_callbacks: dict[str, Callback]
    config_algorithms: dict[str, Algorithm]
    program_callbacks: Sequence[Callback]
    program_algorithms: Sequence[Algorithm]

    @property
    def callbacks(self) -> list[Callback]:
        return [*self.config_callbacks.values(), *self.program_callbacks]

    @property
    def algorithms(self) -> list[Algorithm]:
        return [*self.config_algorithms.values(), *self.program_algorithms]


def build_user_hooks(
    callback_configs: Mapping[str, CustomConfig | None],
    algorithm_configs: Mapping[str, CustomConfig | None],
    program_callbacks: Sequence[Callback],
    program_algorithms: Sequence[Algorithm],
) -> UserHooks:
    """Build those that the config names, and refuse any hook that a checkpoint could not restore."""
    hooks = UserHooks(
        _build_section("callbacks.custom", callback_configs, Callback),
        _build_section("algorithms", algorithm_configs, Algorithm),
        program_callbacks,
        program_algorithms,
    )
    states = CallbackStates()
    states.add_by_key(hooks.config_callbacks | hooks.config_algorithms)
    states.add_by_class_name([*program_callbacks, *program_algorithms])
    for key, hook in states.by_key.items():
        if type(hook).__module__.startswith(_AVERAGING_MODULES):
            raise UserError(f"{key} would corrupt a sharded or resumed run. Use callbacks.averaging.")
    states.state_dict()  # raises now what the first save would raise
    return hooks


def _build_section(section: str, configs: Mapping[str, CustomConfig | None], base_class: type[Hook]) -> dict[str, Hook]:
    hooks = {}
    for name, config in configs.items():
        if config is None:
            continue
        key = f"{section}.{name}"
        hook = build_custom_object(key, config)
        if not isinstance(hook, base_class):
            raise UserError(f"{key}: {config.target} is not a composer.{base_class.__name__}.")
        hooks[key] = hook
    return hooks
