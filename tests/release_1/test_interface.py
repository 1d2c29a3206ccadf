"""A program written against release 1 must keep working. Its interface may grow, and may not change or shrink."""

import importlib
import json
from pathlib import Path

import pytest
import typer

from dalsegno import messages
from dalsegno.commands.training import train
from dalsegno.launch import launcher
from tests.release_1 import interface

RELEASED = json.loads((Path(__file__).parent / "interface.json").read_text())


def test_python_names_keep_their_parameters_and_new_ones_are_optional():
    current = interface.python_names()
    for name, parameters in RELEASED["python"].items():
        assert current[name][: len(parameters)] == parameters
        assert all("=" in added for added in current[name][len(parameters) :])


def test_a_copy_of_its_train_script_still_finds_the_entry_point():
    assert callable(importlib.import_module("dalsegno.rank").main)


@pytest.fixture
def options_of_a_plain_launch(monkeypatch):
    """These options take their defaults from a scheduler, so this asks what they come to where there is none."""
    launches = []
    monkeypatch.setattr(launcher, "launch", lambda arguments, config, grace: launches.append(config) or 0)
    monkeypatch.setattr(messages, "configure_logging", lambda quiet: None)
    with pytest.raises(typer.Exit):
        train("tiny")
    return {"--nodes": launches[0].nodes, "--node-rank": launches[0].node_rank}


def test_commands_keep_their_arguments_options_and_defaults(options_of_a_plain_launch):
    current = json.loads(json.dumps(interface.commands()))
    for name, command in RELEASED["commands"].items():
        assert len(current[name]["arguments"]) == len(command["arguments"])
        options = current[name]["options"] | (options_of_a_plain_launch if name == "train" else {})
        assert {option: options[option] for option in command["options"]} == command["options"]


def test_config_keys_keep_their_defaults_and_choices():
    assert set(RELEASED["config_keys"]) - set(interface.config_keys()) == set()


def test_recipes_resolve_to_the_same_configs():
    current = interface.recipes()
    assert {name: current[name] for name in RELEASED["recipes"]} == RELEASED["recipes"]


def test_metrics_keep_their_names(tmp_path):
    current = interface.metric_names(tmp_path)
    for run, names in RELEASED["metrics"].items():
        assert set(names) - set(current[run]) == set()
