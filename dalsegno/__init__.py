"""Dal Segno: pre-train language models on Composer and Streaming. `docs/python.md` describes these names."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dalsegno.config.load import load_config
    from dalsegno.models.loaded import load_model
    from dalsegno.training.api import build_trainer
    from llm.batch import Batch
    from llm.config.model import ModelConfig
    from llm.errors import RunError, UserError
    from llm.model.context import Context, LayerCache
    from llm.model.feed_forwards.base import FeedForward
    from llm.model.mixers.base import Mixer
    from llm.objectives.causal import CausalObjective

__version__ = "0.1.0"
__all__ = [
    "Batch",
    "CausalObjective",
    "Context",
    "FeedForward",
    "LayerCache",
    "Mixer",
    "ModelConfig",
    "RunError",
    "UserError",
    "build_trainer",
    "load_config",
    "load_model",
]
_MODULES = {
    "Batch": "llm.batch",
    "CausalObjective": "llm.objectives.causal",
    "Context": "llm.model.context",
    "FeedForward": "llm.model.feed_forwards.base",
    "LayerCache": "llm.model.context",
    "Mixer": "llm.model.mixers.base",
    "ModelConfig": "llm.config.model",
    "RunError": "llm.errors",
    "UserError": "llm.errors",
    "build_trainer": "dalsegno.training.api",
    "load_config": "dalsegno.config.load",
    "load_model": "dalsegno.models.loaded",
}


def __getattr__(name: str) -> Any:
    """Import a public name on its first use, since torch and Composer take seconds."""
    if name not in __all__:
        raise AttributeError(f"module 'dalsegno' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
