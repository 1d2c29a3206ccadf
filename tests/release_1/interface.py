"""Describe the public interface of the checkout that this runs in.

`interface.json` is what `python -m tests.release_1.interface` printed with this file copied into a checkout of
release 1. It is never written again.
"""

import importlib
import inspect
import json
import tempfile
import tomllib
import typing
from pathlib import Path

import typer.main
from pydantic import BaseModel

import dalsegno
from tests.harness import ROOT, Run, prepare

EXPORT = ROOT / "tests/checkpoint/examples/version-1/export"
# Between them, these runs log every family of metrics that a CPU has.
RUNS = {
    "experts": [
        "model.moe={num_experts: 4, top_k: 2, hidden_size: 16, z_loss: 0.01}",
        "precision=amp_fp16",
        "objective.z_loss=0.01",
        "callbacks.load_balancing.batch_interval=1",
        "callbacks.stability.batch_interval=1",
        "callbacks.averaging={slow: {train_loss_interval: 1}}",
        "callbacks.sampling={num_samples: 1}",
    ],
    "multi_token": ["objective={name: multi_token, heads: 2}"],
    "flow": ["objective={name: flow_matching, cond_dim: 8}"],
}


def python_names():
    """Each public function and method with its parameters, in order, and their defaults."""
    model = dalsegno.load_model(str(EXPORT), "cpu")
    functions = {name: getattr(dalsegno, name) for name in ("load_config", "build_trainer", "load_model")}
    functions["model.generate"] = model.generate
    functions["model.tokenizer.encode"] = model.tokenizer.encode
    functions["model.tokenizer.decode"] = model.tokenizer.decode
    names = {name: [] for name in dalsegno.__all__}
    for name, function in functions.items():
        parameters = inspect.signature(function).parameters.values()
        names[name] = [f"{p.kind.name.lower()} {p.replace(annotation=p.empty)}" for p in parameters]
    return names


def commands():
    """Each command's arguments in order, and its options with their defaults."""
    entry_point = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["dalsegno"]
    app = importlib.import_module(entry_point.partition(":")[0]).app
    described = {}
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [p.name for p in command.params if p.param_type_name == "argument"]
        options = {}
        for parameter in command.params:
            if parameter.param_type_name == "option":
                options |= dict.fromkeys(parameter.opts + parameter.secondary_opts, parameter.default)
        described[name] = {"arguments": arguments, "options": options}
    return described


def _leaves(annotation):
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Literal:
        return list(arguments)
    return [leaf for argument in arguments for leaf in _leaves(argument)] if arguments else [annotation]


def config_keys(section=None, prefix=""):
    """Each key with its default, and each of its choices, as lines of text."""
    section = section or type(dalsegno.load_config("tiny"))
    name = section.model_fields.get("name")
    if name and isinstance(name.default, str):
        prefix += f"[{name.default}]."
    lines = []
    for key, field in section.model_fields.items():
        default = "required" if field.is_required() else field.get_default(call_default_factory=True)
        lines.append(f"{prefix}{key} = {'a section' if isinstance(default, BaseModel) else default}")
        for leaf in _leaves(field.annotation):
            if isinstance(leaf, str):
                lines.append(f"{prefix}{key}: {leaf}")
            elif isinstance(leaf, type) and issubclass(leaf, BaseModel):
                lines += config_keys(leaf, f"{prefix}{key}.")
    return lines


def recipes():
    """The settings of each recipe that differ from the defaults."""
    names = sorted(path.stem for path in (ROOT / "yamls").glob("*.yaml"))
    described = {}
    for name in names:
        config = dalsegno.load_config(name)
        described[name] = config.model_dump(mode="json", exclude_defaults=True)
        described[name]["kinds"] = [config.objective.name, config.optimizer.name, config.scheduler.name]
    return described


def metric_names(folder):
    corpus = folder / "corpus.jsonl"
    corpus.write_text("".join(json.dumps({"text": f"document number {n} of forty."}) + "\n" for n in range(40)))
    prepare([corpus], folder / "data", val_fraction=0.25)
    quiz = folder / "quiz.jsonl"
    quiz.write_text(json.dumps({"context": "a", "choices": ["b", "c"], "label": 0}))
    names = {}
    for name, overrides in RUNS.items():
        tasks = [] if name == "flow" else [f"eval_tasks={{quiz: {quiz}}}"]
        run = Run(folder / name, folder / "data", [*overrides, *tasks]).train()
        names[name] = sorted({key for row in run.metrics() for key in row})
    return names


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        interface = {
            "python": python_names(),
            "commands": commands(),
            "config_keys": config_keys(),
            "recipes": recipes(),
            "metrics": metric_names(Path(scratch)),
        }
    print(json.dumps(interface, indent=1))
