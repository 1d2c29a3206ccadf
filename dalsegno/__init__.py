"""Dal Segno: pre-train language models on Composer and Streaming. `docs/python.md` describes these names."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dalsegno.api import build_trainer
    from dalsegno.config_file import load_config
    from dalsegno.models import load_model
    from llm.errors import RunError, UserError

__version__ = "0.1.0"
__all__ = ["RunError", "UserError", "build_trainer", "load_config", "load_model"]
_HOMES = {"build_trainer": "dalsegno.api", "load_config": "dalsegno.config_file", "load_model": "dalsegno.models"}


def __getattr__(name: str) -> Any:
    """Imported on first use, since torch and Composer take seconds."""
    if name not in __all__:
        raise AttributeError(f"module 'dalsegno' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, "llm.errors")), name)
