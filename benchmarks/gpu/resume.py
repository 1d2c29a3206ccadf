"""The part `resume`: kill a run with SIGKILL, launch it again, and compare it with a run that was never killed."""

import json
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import audit
from benchmarks.gpu.cases import RESUME
from benchmarks.gpu.data import write_data
from benchmarks.gpu.results import Results
from benchmarks.gpu.runner import Failed, Runner
from dalsegno.config.load import load_config

SAVE_STEP = 4
KILL_STEP = 6
LAST_STEP = 8
MODES = {"default": [], "deterministic": ["deterministic=true"]}


def run(runner: Runner, results: Results, record: dict[str, Any], overrides: Sequence[str]) -> None:
    data = runner.scratch / "data"
    arguments = [*RESUME.arguments(results.toy, data), *overrides]
    arguments += [f"max_duration={LAST_STEP}ba", f"save_interval={SAVE_STEP}ba", "save_num_checkpoints_to_keep=1"]
    arguments += ["console_log_interval=1ba"]
    write_data(data, load_config(arguments[0], arguments[1:]), LAST_STEP)
    for mode, settings in MODES.items():
        record[mode] = kill_and_resume(runner, mode, [*arguments, *settings])
        results.save()
    # By default a GPU's kernels may add in any order, so there the difference is only reported.
    for mode in MODES if results.toy else ["deterministic"]:
        if not record[mode]["bitwise_equal"]:
            raise Failed(f"In {mode} mode, the resumed run differs from the run that was not killed.")


def kill_and_resume(runner: Runner, mode: str, arguments: Sequence[str]) -> dict[str, Any]:
    unbroken = runner.scratch / f"{mode}-unbroken"
    killed = runner.scratch / f"{mode}-killed"
    runner.run(f"{mode}, unbroken", ["train.py", *arguments, f"save_folder={unbroken}"])

    command = ["train.py", *arguments, f"save_folder={killed}"]
    kill = {"target": "benchmarks.gpu.hooks:KillAfterSave", "args": {"step": KILL_STEP, "folder": str(killed)}}
    runner.run(f"{mode}, killed", [*command, f"callbacks.custom.kill={json.dumps(kill)}"], exit_code=-signal.SIGKILL)
    output = runner.run(f"{mode}, resumed", command)
    # A run that silently began again at step 0 would end with the same weights.
    if f"step {SAVE_STEP + 1}/" not in output or "step 1/" in output:
        raise Failed(f"The relaunch did not resume from step {SAVE_STEP}:\n{output[-2000:]}")

    expected_losses = _losses(unbroken)
    losses = _losses(killed)
    differences = np.abs(losses - expected_losses)
    result = compare(audit.tensors(audit.local_files(unbroken)), audit.tensors(audit.local_files(killed)))
    return result | {
        "bitwise_equal": result["bitwise_equal"] and not differences.any(),
        "max_loss_difference_before_the_checkpoint": float(differences[:SAVE_STEP].max()),
        "max_loss_difference_after_the_checkpoint": float(differences[SAVE_STEP:].max()),
    }


def compare(expected: Mapping[str, np.ndarray], actual: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """How far apart two checkpoints' weights and optimizer states are. A relative difference is a ratio of norms."""
    if not expected or expected.keys() != actual.keys():
        raise Failed("The two runs' checkpoints do not hold the same tensors.")
    relative = {}
    for name, tensor in expected.items():
        if tensor.tobytes() != actual[name].tobytes():
            reference = tensor.astype(np.float64)
            relative[name] = float(np.linalg.norm(actual[name] - reference) / (np.linalg.norm(reference) or 1.0))
    return {
        "bitwise_equal": not relative,
        "tensors": len(expected),
        "tensors_that_differ": len(relative),
        "max_relative_difference": max(relative.values(), default=0.0),
    }


def _losses(run: Path) -> np.ndarray:
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    losses = [row["loss/train/total"] for row in rows if isinstance(row.get("loss/train/total"), float)]
    if len(losses) != LAST_STEP or not np.isfinite(losses).all():
        raise Failed(f"{run.name} did not log {LAST_STEP} finite losses: {losses}")
    return np.array(losses)
