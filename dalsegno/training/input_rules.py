"""Keeps a run on the rules by which its raw files were first read, so that it resumes on the same sequences."""

from typing import Any

from dalsegno.config.run import RunConfig
from llm.config.base import seconds
from llm.config.data import DataConfig, PrepareConfig
from llm.locate import read_training_state


def data_config_to_resume(config: RunConfig) -> DataConfig:
    """Return the `data` section, with `input_rules: 1` wherever the checkpoint that the run goes on from had it."""
    load_path = None if config.load_weights_only else config.load_path
    state = read_training_state(config.save_folder, load_path, seconds(config.store_timeout))
    if state is None:
        return config.data
    return with_stored_rules(config.data, state["config"]["data"])


def with_stored_rules(data: DataConfig, stored_data: dict[str, Any]) -> DataConfig:
    """Apply the rules of a stored `data` section. A source that it does not have is read by the current ones."""
    stored_sources = stored_data["sources"] or {"main": {"prepare": None}}
    default_settings = _keep_rules(data.prepare, stored_data["prepare"])
    if data.path and "main" in stored_sources:
        default_settings = _keep_rules(data.prepare, stored_sources["main"]["prepare"] or stored_data["prepare"])
    elif data.path:
        default_settings = data.prepare

    sources = {}
    for name, source in data.sources.items():
        settings = source.prepare or data.prepare
        if name in stored_sources:
            settings = _keep_rules(settings, stored_sources[name]["prepare"] or stored_data["prepare"])
        if source.prepare is None and settings == default_settings:
            sources[name] = source
        else:
            sources[name] = source.model_copy(update={"prepare": settings})
    return data.model_copy(update={"prepare": default_settings, "sources": sources})


def _keep_rules(settings: PrepareConfig, stored_settings: dict[str, Any]) -> PrepareConfig:
    if stored_settings.get("input_rules", 1) == 1:  # release 1 stored no such key
        return settings.model_copy(update={"input_rules": 1})
    return settings
