"""The stages that a checkpoint was trained in. A resumed run may change any step after them, and none of them."""

import dataclasses
import itertools
import json
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from dalsegno.config.run import RunConfig
from dalsegno.config.stages import NO_SCALING, top_level_stage
from llm.config.rope import RopeScaling
from llm.schedule import Schedule, Stage

_ROPE_SCALING: TypeAdapter[RopeScaling | None] = TypeAdapter(RopeScaling | None)
# Text that YAML takes for text without quotes: a number of batches, or a word that is not a boolean or null.
_PLAIN_TEXT = re.compile(r"\d+ba|(?!(true|false|yes|no|on|off|null)$)[a-z][\w-]*", re.IGNORECASE)
# The top-level key of each setting that a stage may change.
_TOP_LEVEL_KEYS = {
    "weights": "the sources' weights",
    "global_train_batch_size": "global_train_batch_size",
    "max_seq_len": "max_seq_len",
    "rope_theta": "model.rope_theta",
    "rope_scaling": "model.rope_scaling",
}


class _Stretch(NamedTuple):
    """Some of the steps of one stage."""

    stage: Stage
    steps: range


def stage_records(schedule: Schedule) -> list[dict[str, Any]]:
    """The schedule's stages as a checkpoint stores them, those that lie ahead too."""
    records = []
    for stage, steps in zip(schedule.stages, schedule.stage_steps, strict=True):
        place = {"name": stage.name, "duration": stage.duration, "start_step": steps.start, "end_step": steps.stop}
        records.append(place | _settings(stage))
    return records


def passed_stage_lengths(config: RunConfig, state: dict[str, Any]) -> list[int]:
    """The steps of the first stages, as far as the checkpoint is past their ends and their durations are as written.

    A duration in tokens, epochs or `dur` could now come to another number of steps.
    """
    lengths = []
    for record, stage in zip(state.get("stages", [])[:-1], config.resolved_stages, strict=False):
        if record["end_step"] > state["step"] or record["duration"] != stage.duration:
            break
        lengths.append(record["end_step"] - record["start_step"])
    return lengths


def edits_to_the_past(schedule: Schedule, state: dict[str, Any]) -> list[str]:
    """A line for each setting that the schedule gives otherwise than a step of the checkpoint was trained with."""
    edits = []
    for trained in _trained_stretches(state):
        for planned in _stretches(schedule, trained.steps):
            where = f"in steps {planned.steps.start + 1} to {planned.steps.stop}"
            if state["config"].get("stages"):
                where += f" (stage {trained.stage.name})"
            old = _settings(trained.stage)
            for key, new in _changed_settings(trained.stage, planned.stage).items():
                edits.append(f"{_TOP_LEVEL_KEYS[key]}: {_as_yaml(old[key])} -> {_as_yaml(new)}, {where}")
    return edits


def advise_stages(config: RunConfig, schedule: Schedule, state: dict[str, Any]) -> str:
    """Say how to keep the trained steps as they were, and to apply the schedule to the steps after them."""
    step = state["step"]
    ahead = _stretches(schedule, range(step, max(schedule.total_steps, step + 1)))
    stretches = _trained_stretches(state)
    for stretch in ahead:
        last = stretches[-1]
        if stretch.stage.name == last.stage.name and stretch.stage.trains_like(last.stage):
            stretches[-1] = _Stretch(last.stage, range(last.steps.start, stretch.steps.stop))
        else:
            stretches.append(stretch)
    entries = _as_config_entries(stretches, top_level_stage(config), is_open_ended=True)

    lines = [f"Only the steps after {step} can change. Undo that, or let it take effect from there, with:", "  stages:"]
    lines += [f"    - {_as_yaml(entry)}" for entry in entries]
    lines.append(f"On the command line, that is 'stages={_as_yaml(entries)}'")
    if schedule.total_steps <= step:
        lines.append("Raise max_duration too, to give the new stage its steps.")
    return "\n".join(lines)


def advise_new_source(state: dict[str, Any]) -> str:
    """Say how to go on with other data: as a further source, which a further stage reads."""
    stored_config = RunConfig.model_validate(state["config"])
    sources = {
        name: source.model_dump(mode="json", exclude_defaults=True)
        for name, source in stored_config.data.named_sources.items()
    }
    new_name = _unused_name("new", sources)
    sources[new_name] = {"path": "NEW_PATH", "weight": 0}
    entries = _as_config_entries(_trained_stretches(state), top_level_stage(stored_config), is_open_ended=False)
    entries.append({"name": _unused_name("next", [entry["name"] for entry in entries]), "weights": {new_name: 1}})
    return (
        "To go on with other data, keep the sources that were trained on, and add a source and a stage, as in:\n"
        f"  data.path=null 'data.sources={_as_yaml(sources)}' 'stages={_as_yaml(entries)}'"
    )


def _trained_stretches(state: dict[str, Any]) -> list[_Stretch]:
    step = state["step"]
    if "stages" not in state:  # release 1
        return [_Stretch(RunConfig.model_validate(state["config"]).first_stage, range(step))]
    stretches = []
    for record in state["stages"]:
        stage = Stage(
            global_batch_size=record["global_train_batch_size"],
            seq_len=record["max_seq_len"],
            weights=record["weights"],
            name=record["name"],
            rope_theta=record["rope_theta"],
            rope_scaling=_ROPE_SCALING.validate_python(record["rope_scaling"]),
        )
        # A program that calls `fit()` itself may have trained beyond the end.
        end_step = step if record is state["stages"][-1] else min(record["end_step"], step)
        if record["start_step"] < end_step:
            stretches.append(_Stretch(stage, range(record["start_step"], end_step)))
    return stretches


def _stretches(schedule: Schedule, steps: range) -> list[_Stretch]:
    """Cut `steps` at the schedule's boundaries."""
    starts = [steps.start, *(boundary for boundary in schedule.boundaries if steps.start < boundary < steps.stop)]
    ends = [*starts[1:], steps.stop]
    return [_Stretch(schedule.at(start), range(start, end)) for start, end in zip(starts, ends, strict=True)]


def _settings(stage: Stage) -> dict[str, Any]:
    """All that a stage may change, under the keys of an entry of `stages`."""
    return {
        "weights": {name: weight for name, weight in stage.weights.items() if weight != 0},
        "global_train_batch_size": stage.global_batch_size,
        "max_seq_len": stage.seq_len,
        "rope_theta": stage.rope_theta,
        "rope_scaling": _ROPE_SCALING.dump_python(stage.rope_scaling, mode="json", exclude_none=True),
    }


def _changed_settings(old: Stage, new: Stage) -> dict[str, Any]:
    """The settings of `new` that differ from those of `old`. Weights in the same ratio do not differ."""
    if old.mixture == new.mixture:
        old = dataclasses.replace(old, weights=new.weights)
    old_settings = _settings(old)
    return {key: value for key, value in _settings(new).items() if value != old_settings[key]}


def _as_config_entries(stretches: Sequence[_Stretch], top_level: Stage, is_open_ended: bool) -> list[dict[str, Any]]:
    """The value of `stages` that gives these stretches. Each entry has only what it does not inherit.

    With `is_open_ended`, the last entry has no duration.
    """
    entries: list[dict[str, Any]] = []
    previous = top_level
    for stretch in stretches:
        entry: dict[str, Any] = {"name": _unused_name(stretch.stage.name, [entry["name"] for entry in entries])}
        if stretch is not stretches[-1] or not is_open_ended:
            entry["duration"] = f"{len(stretch.steps)}ba"
        entry |= _changed_settings(previous, stretch.stage)
        if "rope_scaling" in entry and entry["rope_scaling"] is None:
            entry["rope_scaling"] = NO_SCALING.model_dump()
        entries.append(entry)
        previous = stretch.stage
    return entries


def _unused_name(name: str, used: Collection[str]) -> str:
    candidates = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in used)


def _as_yaml(value: Any) -> str:
    """A value on one line, with no single quotes, so that it can be pasted into a file or a shell."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_yaml(key)}: {_as_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_yaml, value)) + "]"
    if isinstance(value, str) and _PLAIN_TEXT.fullmatch(value):
        return value
    return json.dumps(value)
