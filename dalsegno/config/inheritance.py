"""Fill in a config's architecture from the model at its `load_path`. This happens before the config is validated."""

from typing import Any

from llm.checkpoint.description import TRAINING_ONLY, ModelDescription
from llm.config.base import seconds
from llm.config.custom import custom_targets
from llm.errors import UserError

RawConfig = dict[str, Any]


def inherits_architecture(config: RawConfig) -> bool:
    """Whether the config has a `load_path`, and leaves the architecture to it by not setting `model.d_model`."""
    model = config.get("model", {})
    return bool(config.get("load_path")) and isinstance(model, dict) and "d_model" not in model


def inherit_architecture(config: RawConfig) -> RawConfig:
    """Return the config with the stored model's `model`, `objective` and `max_seq_len` as its defaults."""
    description = _starting_model(config)
    if description.objective.name == "custom" and "objective" not in config:
        # Inheriting it would import code that the stored model chose.
        raise UserError(
            f"{config['load_path']} was trained with the objective {description.objective.target}, which is not "
            "inherited. Set `objective`: to that target if you trust its code, or to `{name: next_token}`."
        )

    merged = {"max_seq_len": description.max_seq_len, "objective": description.objective.model_dump()}
    merged.update(config)
    stored_architecture = _without_training_keys(description.model.model_dump())
    merged["model"] = _deep_merge(stored_architecture, config.get("model", {}))
    _refuse_inherited_code(config, merged)
    return inherit_original_seq_len(merged, description)


def inherits_original_seq_len(config: RawConfig) -> bool:
    """Whether the config has a `load_path`, and starts with a RoPE scaling that leaves its original length to it."""
    if not config.get("load_path"):
        return False
    scaling = _banded_scaling(config.get("model")) or _banded_scaling(_first_stage(config))
    return scaling is not None and scaling.get("original_max_seq_len") is None


def inherit_original_seq_len(config: RawConfig, description: ModelDescription | None = None) -> RawConfig:
    """Return the config with the stored model's length before any scaling as its RoPE scaling's original length.

    That scaling is the one in `model`, which passes the length on to the stages, or else that of the first stage.
    """
    if not inherits_original_seq_len(config):
        return config
    description = description or _starting_model(config)
    length = description.model.original_seq_len or description.max_seq_len
    if _banded_scaling(config.get("model")):
        return config | {"model": _with_original_seq_len(config["model"], length)}

    state = _training_state(config)
    if state is not None:  # the description is then of the settings from before the first stage
        trained_scaling = _banded_scaling(_first_stage(state["config"])) or {}
        length = trained_scaling.get("original_max_seq_len") or length
    first_stage, *later_stages = config["stages"]
    return config | {"stages": [_with_original_seq_len(first_stage, length), *later_stages]}


def _first_stage(config: RawConfig) -> Any:
    stages = config.get("stages")
    return stages[0] if isinstance(stages, list) and stages else None


def _banded_scaling(section: Any) -> RawConfig | None:
    """The `rope_scaling` of `model` or of a stage, if it is of a kind that has an original length."""
    scaling = section.get("rope_scaling") if isinstance(section, dict) else None
    return scaling if isinstance(scaling, dict) and scaling.get("name") in ("llama3", "yarn") else None


def _with_original_seq_len(section: RawConfig, length: int) -> RawConfig:
    return section | {"rope_scaling": section["rope_scaling"] | {"original_max_seq_len": length}}


def _starting_model(config: RawConfig) -> ModelDescription:
    """Describe the run's newest checkpoint, or else the model at `load_path`.

    A run that goes on from a checkpoint takes the settings from before its first stage, since `stages` follow on them.
    """
    from llm.locate import read_starting_model  # slow to import, and seldom needed

    state = _training_state(config)
    if state is not None:
        return ModelDescription.from_run_config(state["config"])
    load_path = str(config["load_path"])
    return read_starting_model(_save_folder(config), load_path, lambda stored: stored.description, _timeout(config))


def _training_state(config: RawConfig) -> dict[str, Any] | None:
    """The `state.json` of the checkpoint that the run goes on from, if there is one."""
    from llm.locate import read_training_state

    load_path = None if config.get("load_weights_only") else str(config["load_path"])
    return read_training_state(_save_folder(config), load_path, _timeout(config))


def _save_folder(config: RawConfig) -> str | None:
    save_folder = config.get("save_folder", f"runs/{config['run_name']}")
    return str(save_folder) if save_folder else None


def _timeout(config: RawConfig) -> float:
    from dalsegno.config.run import RunConfig

    return seconds(config.get("store_timeout", RunConfig.model_fields["store_timeout"].default))


def _refuse_inherited_code(config: RawConfig, merged: RawConfig) -> None:
    """A class that only the stored model names would be imported without the user's having asked for it."""
    stated = custom_targets(config)
    inherited = [f"{key}: {target}" for key, target in custom_targets(merged).items() if stated.get(key) != target]
    if inherited:
        raise UserError(
            f"The model at load_path needs code from outside dalsegno ({', '.join(inherited)}), and a target is never "
            "inherited, since training would import and run it. If you trust that code, state it with its args in your "
            "own config."
        )


def _without_training_keys(section: RawConfig, prefix: str = "") -> RawConfig:
    """Drop the keys of `model`, such as dropout, that affect training and not what the weights mean."""
    kept = {}
    for key, value in section.items():
        dotted_key = prefix + key
        if dotted_key.startswith(TRAINING_ONLY):
            continue
        if isinstance(value, dict):
            value = _without_training_keys(value, f"{dotted_key}.")
        kept[key] = value
    return kept


def _deep_merge(defaults: Any, overrides: Any) -> Any:
    """Merge dicts key by key. Anything else in `overrides` replaces the default."""
    if not isinstance(defaults, dict) or not isinstance(overrides, dict):
        return overrides
    if "target" in overrides:
        return overrides  # The stored model must not choose the arguments of code that the user trusts.
    if overrides.get("name", defaults.get("name")) != defaults.get("name"):
        return overrides  # another kind of RoPE scaling, with keys of its own
    merged = dict(defaults)
    for key, value in overrides.items():
        merged[key] = _deep_merge(defaults.get(key), value)
    return merged
