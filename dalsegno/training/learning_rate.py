"""The learning-rate curve of an attempt. A run that branches off another decays from the rate reached there."""

import dataclasses
import logging
import math
from typing import Any

from dalsegno.config.run import RunConfig
from llm.optim.schedules import Cooldown, LearningRateCurve
from llm.schedule import Schedule

log = logging.getLogger("dalsegno")


def planned_curve(config: RunConfig, schedule: Schedule) -> LearningRateCurve:
    """The curve as the config gives it. Raises `Conflicts` if the warm-up and the decay do not fit into the run."""
    warmup, decay = config.phases(schedule)
    return LearningRateCurve(config.scheduler, schedule.total_steps, warmup, decay)


def curve_record(curve: LearningRateCurve, step: int) -> dict[str, Any]:
    """What the checkpoint of `step` stores of its curve."""
    return {"multiplier": curve.at(step), "total_steps": curve.total, "cooldown": curve.cooldown}


def resumed_curve(config: RunConfig, schedule: Schedule, state: dict[str, Any], is_branch: bool) -> LearningRateCurve:
    """The curve on which to go on from a checkpoint: one of the run's own, or with `is_branch` that of `load_path`."""
    step = state["step"]
    stored_config = RunConfig.model_validate(state["config"])
    record = state.get("learning_rate")
    if record is None and not is_branch:
        return planned_curve(config, schedule)
    if record is None:  # release 1, whose only stage is this run's first
        stored_schedule = stored_config.build_schedule(schedule.step_sizes[:1])
        record = curve_record(planned_curve(stored_config, stored_schedule), step)

    planned = planned_curve(config, schedule)
    inherited = dataclasses.replace(planned, cooldown=Cooldown(*record["cooldown"]) if record["cooldown"] else None)
    if is_branch and config.optimizer.lr != stored_config.optimizer.lr:
        return planned  # the user has chosen the rate
    reached = record["multiplier"]
    if math.isclose(inherited.at(step), reached, rel_tol=1e-12):
        return inherited
    if not is_branch:
        _warn_of_jump(step, reached, inherited)
        return inherited

    scheduler = config.scheduler
    only_trains_longer = scheduler == stored_config.scheduler and planned.total > record["total_steps"]
    if scheduler.name == "constant" or step < planned.warmup or reached <= scheduler.alpha_f or only_trains_longer:
        _warn_of_jump(step, reached, planned)
        return planned
    log.info(f"The learning rate decays from {reached:.3g} of its peak, where load_path has left it at step {step}.")
    return dataclasses.replace(planned, cooldown=Cooldown(step, reached))


def _warn_of_jump(step: int, reached: float, curve: LearningRateCurve) -> None:
    if step < curve.total:
        log.warning(
            f"After step {step} the learning rate jumps from {reached:.3g} to {curve.at(step):.3g} of its peak."
        )
