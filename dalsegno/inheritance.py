"""A config that names `load_path` may leave the architecture to the model stored there."""

from typing import Any

from llm.checkpoint.description import TRAINING_ONLY
from llm.config.base import seconds

Tree = dict[str, Any]


def leaves_model_open(values: Tree) -> bool:
    model = values.get("model", {})
    return bool(values.get("load_path")) and isinstance(model, dict) and "d_model" not in model


def with_stored_model(values: Tree) -> Tree:
    """What the config gives holds; the rest of `model`, and `objective` and `max_seq_len`, come from the store."""
    from dalsegno.config import RunConfig
    from dalsegno.stored import with_origin  # slow to import, and most configs do without

    folder = values.get("save_folder", f"runs/{values['run_name']}")
    patience = seconds(values.get("store_timeout", RunConfig.model_fields["store_timeout"].default))
    stored = with_origin(folder and str(folder), str(values["load_path"]), lambda found: found.description, patience)
    inherited = {"max_seq_len": stored.max_seq_len, "objective": stored.objective.model_dump()}
    return inherited | values | {"model": _over(_architecture(stored.model.model_dump()), values.get("model", {}))}


def _architecture(section: Tree, prefix: str = "") -> Tree:
    return {
        key: _architecture(value, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in section.items()
        if not f"{prefix}{key}".startswith(TRAINING_ONLY)
    }


def _over(defaults: Any, given: Any) -> Any:
    if not (isinstance(defaults, dict) and isinstance(given, dict)):
        return given
    return defaults | {key: _over(defaults.get(key), value) for key, value in given.items()}
