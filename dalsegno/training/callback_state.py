"""The state of callbacks and algorithms, and the keys under which a checkpoint stores it.

- A built-in callback declares its key, as the class attribute `state_key`, so that renaming the class loses nothing.
- One that the config names is stored under its config key, such as `callbacks.custom.alert`.
- One that a program passes to `build_trainer` is stored under the name of its class.

A key that is taken already gets a number: `Throughput`, `Throughput-1`, `Throughput-2`. A built-in callback takes its
key even if it has no state, so its key must never change. A new one needs a key that cannot be a class's name, such
as `dalsegno.spot_notice`, or it could push a user's callback off its stored state.
"""

import json
import logging
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from callbacks.update import Update
from llm.errors import UserError

log = logging.getLogger("dalsegno")


class Stateful(Protocol):
    """Anything whose state goes into a checkpoint's `state.json`."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class CallbackStates:
    """An attempt's callbacks and algorithms by key. The order in which they are added decides their numbers."""

    def __init__(self) -> None:
        self.by_key: dict[str, Stateful] = {}

    def add_built_in(self, callbacks: Iterable[Any]) -> None:
        for callback in callbacks:
            self._add(callback.state_key, callback)
            if isinstance(callback, Update) and callback.loss_scaler is not None:
                self._add(callback.loss_scaler.state_key, callback.loss_scaler)

    def add_by_class_name(self, hooks: Iterable[Stateful]) -> None:
        for hook in hooks:
            self._add(type(hook).__name__, hook)

    def add_by_key(self, hooks: Mapping[str, Stateful]) -> None:
        for key, hook in hooks.items():
            self._add(key, hook)

    def _add(self, name: str, stateful: Stateful) -> None:
        key = name
        number = 0
        while key in self.by_key:
            number += 1
            key = f"{name}-{number}"
        self.by_key[key] = stateful

    def state_dict(self) -> dict[str, Any]:
        """Each state that is not empty, by key. Checkpoints hold no pickles, so one that is not JSON is refused."""
        states = {}
        for key, stateful in self.by_key.items():
            state = stateful.state_dict()
            try:
                json.dumps(state)
            except (TypeError, ValueError) as error:
                raise UserError(f"The state_dict() of {key} must hold only what JSON can: {error}.") from None
            if state:
                states[key] = state
        return states

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for key, state in states.items():
            if key in self.by_key:
                self.by_key[key].load_state_dict(state)
            else:
                log.info(f"The callback {key} is no longer in use, so its state is not restored.")
