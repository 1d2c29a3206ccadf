"""Resolve a config's `${...}` interpolations, within the limits on a config and without importing anything."""

from collections.abc import Callable
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dalsegno.config.errors import Mistakes
from dalsegno.config.limits import (
    MAX_INTERPOLATION_DEPTH,
    MAX_INTERPOLATIONS,
    MAX_INTERPOLATIONS_BEHIND_A_VALUE,
    check_totals,
    check_value,
    check_yaml,
    too_large,
)
from llm.compat.omegaconf import watching_interpolations
from llm.errors import UserError

# Those of OmegaConf's own resolvers that only read. `oc.coerce` imports whichever module its argument names.
_BUILT_IN_RESOLVERS = (
    "oc.env",
    "oc.select",
    "oc.decode",
    "oc.create",
    "oc.deprecated",
    "oc.dict.keys",
    "oc.dict.values",
)


def resolve(tree: DictConfig, mistakes: Mistakes, name: str) -> dict[str, Any]:
    """The config as plain values. Each interpolation that fails is added to `mistakes`. `name` is for messages."""
    resolver = _Resolver(mistakes, name)
    with watching_interpolations(resolver.evaluate, resolver.check_resolver):
        return resolver.to_plain(tree, prefix="", nesting=1)


class _Resolver:
    """Resolves one config, and counts the work that this takes."""

    def __init__(self, mistakes: Mistakes, name: str) -> None:
        self._mistakes = mistakes
        self._name = name
        self._values = 0
        self._characters = 0
        self._interpolations = 0
        self._interpolations_behind_value = 0
        self._depth = 0
        self._refusal: UserError | None = None  # kept here, since OmegaConf wraps errors and `oc.select` drops them

    def to_plain(self, node: Any, prefix: str, nesting: int) -> Any:
        """The node as plain values. A section that an interpolation stands for is copied, and counts again."""
        self._values += 1
        if not OmegaConf.is_config(node):
            self._characters += len(node) if isinstance(node, str) else 0
            check_totals(self._values, self._characters, 0, self._name)
            return node
        check_totals(self._values, self._characters, nesting, self._name)

        is_dict = OmegaConf.is_dict(node)
        keys = list(node) if is_dict else range(len(node))
        values = {}
        for key in keys:
            try:
                values[key] = self.to_plain(node[key], f"{prefix}{key}.", nesting + 1)
            except OmegaConfBaseException as error:
                self._mistakes[f"{prefix}{key}"] = str(error).splitlines()[0]
            if self._refusal is not None:
                raise self._refusal
        return values if is_dict else list(values.values())

    def evaluate(self, interpolate: Callable[[], Any]) -> Any:
        """Evaluate one value that has interpolations. Those that it refers to come through here too."""
        self._interpolations += 1
        self._interpolations_behind_value = self._interpolations_behind_value + 1 if self._depth else 0
        self._depth += 1
        try:
            if self._depth > MAX_INTERPOLATION_DEPTH:
                raise too_large(self._name, f"a chain of more than {MAX_INTERPOLATION_DEPTH} interpolations")
            if self._interpolations_behind_value > MAX_INTERPOLATIONS_BEHIND_A_VALUE:
                limit = MAX_INTERPOLATIONS_BEHIND_A_VALUE
                raise too_large(self._name, f"a value that leads to more than {limit} further interpolations")
            if self._interpolations > MAX_INTERPOLATIONS:
                raise too_large(self._name, f"more than {MAX_INTERPOLATIONS:,} interpolations to resolve")
            result = interpolate()
            if isinstance(result, str):
                check_value(result, self._name)
            return result
        except UserError as error:
            self._refusal = self._refusal or error
            raise
        finally:
            self._depth -= 1

    def check_resolver(self, resolver: str, arguments: tuple[Any, ...]) -> None:
        """Vet a call such as `${oc.env:NAME}`. A resolver that the user's own program registered may do anything."""
        try:
            if resolver.startswith("oc.") and resolver not in _BUILT_IN_RESOLVERS:
                allowed = ", ".join(_BUILT_IN_RESOLVERS)
                raise UserError(f"{self._name} calls the resolver {resolver}. A config may call only {allowed}.")
            if resolver == "oc.create" and arguments and isinstance(arguments[0], str):
                check_yaml(arguments[0], self._name)
        except UserError as error:
            self._refusal = self._refusal or error
            raise
