"""Import and construct a class of the user's own, which a config names as `{target: ..., args: {...}}`.

Importing runs the user's code, so a target that comes from a stored model needs the user's trust first.
"""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from llm.errors import UserError

if TYPE_CHECKING:
    from llm.config.custom import CustomConfig


def load_custom_class(key: str, config: CustomConfig) -> Any:
    """Import the class that `config.target` names. `key` is its place in the config, for messages."""
    source, _, class_name = config.target.rpartition(":")
    try:
        module = _import_file(source) if source.endswith(".py") else _import_module(source)
        return getattr(module, class_name)
    except Exception as error:  # The user's module may raise anything.
        raise _cannot_be_made(key, config, error) from None


def build_custom_object(key: str, config: CustomConfig, /, *args: Any, **kwargs: Any) -> Any:
    """Construct the user's class from `args` and `kwargs`, followed by the config's own `args`."""
    custom_class = load_custom_class(key, config)
    try:
        return custom_class(*args, **kwargs, **config.args)
    except Exception as error:
        raise _cannot_be_made(key, config, error) from None


def _cannot_be_made(key: str, config: CustomConfig, error: Exception) -> UserError:
    return UserError(f"{key}: {config.target} cannot be made: {type(error).__name__}: {error}")


def _import_module(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that it hides no installed package
    return importlib.import_module(name)


def _import_file(file: str) -> ModuleType:
    """Run a Python file as a module, once for each process."""
    path = Path(file).expanduser().resolve()
    # torch.compile writes a module's name into the guards that it generates, so the name must be an identifier.
    name = "dalsegno_custom_" + hashlib.sha256(bytes(path)).hexdigest()[:16]
    if name in sys.modules:
        return sys.modules[name]
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]  # or the next attempt would find a half-run module
        raise
    return module
