"""Check that the libraries of a run can be imported together."""

import importlib
import importlib.metadata

from dalsegno.config.run import RunConfig


def check_libraries(config: RunConfig) -> str:
    """Import everything that training needs, and return the main libraries' versions."""
    importlib.import_module("dalsegno.training.loop")
    packages = {
        "torch": "torch",
        "transformers": "transformers",
        "Composer": "mosaicml",
        "Streaming": "mosaicml-streaming",
    }
    return ", ".join(f"{label} {importlib.metadata.version(name)}" for label, name in packages.items())
