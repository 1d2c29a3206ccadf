"""A speed part: one model, trained by `train.py` and then by each peer, one at a time."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpu.cases import Case
from benchmarks.gpu.data import write_data
from benchmarks.gpu.results import Results
from benchmarks.gpu.runner import Failed, Runner, TimedOut
from benchmarks.gpu.steps import TOTAL_STEPS
from dalsegno.config.load import load_config

OURS = "dalsegno"
PEERS = {"plain_loop": "benchmarks.gpu.plain_loop", "torchtitan": "benchmarks.gpu.titan"}


def run(
    runner: Runner, results: Results, record: dict[str, Any], case: Case, overrides: Sequence[str], peers: bool
) -> None:
    data = runner.scratch / "data"
    arguments = [*case.arguments(results.toy, data), *overrides, f"max_duration={TOTAL_STEPS}ba", "save_folder=null"]
    config = load_config(arguments[0], arguments[1:])
    write_data(data, config, TOTAL_STEPS)
    record["shape"] = {
        "layers": config.model.n_layers,
        "width": config.model.d_model,
        "sequence_length": config.max_seq_len,
        "batch_size": config.global_train_batch_size,
        "microbatch_size": config.device_train_microbatch_size,
    }
    trainers = record["trainers"] = {}
    for name in [OURS, *PEERS] if peers else [OURS]:
        trainers[name] = time_trainer(runner, name, arguments, results.host["peak_tflops"] * 1e12)
        record.update(compare_with_peers(trainers))
        results.save()
        if trainers[name]["status"] == "timed_out":
            raise TimedOut(trainers[name]["error"])
    failures = [trainer["error"] for trainer in trainers.values() if trainer["status"] == "failed"]
    if failures:
        raise Failed("\n".join(failures))


def time_trainer(runner: Runner, name: str, arguments: Sequence[str], peak_flops: float) -> dict[str, Any]:
    """One trainer's record. Its timings are kept even if it then fails in the profiled step."""
    path = runner.scratch / f"{name}.json"
    trainer: dict[str, Any] = {"status": "measured"}
    try:
        if name == OURS:
            trainer["settings"] = _train(runner, path, arguments)
        else:
            runner.run(name, ["-m", PEERS[name], path, *arguments])
    except Failed as error:
        trainer = {"status": "timed_out" if isinstance(error, TimedOut) else "failed", "error": str(error)}
    if not path.exists():
        return trainer if "error" in trainer else {"status": "failed", "error": f"{name} reported no timings."}

    measured = json.loads(path.read_text())
    if "unavailable" in measured:
        return {"status": "unavailable", "reason": measured["unavailable"]}
    if not math.isfinite(measured["loss"]):
        return {"status": "failed", "error": f"The loss of {name} was not finite, so its timings are discarded."}
    flops_by_foundry = measured["flops_per_token_by_llm_foundry"]
    rate = measured["tokens_per_sec"]
    trainer["mfu_by_matmuls"] = rate * measured["flops_per_token"] / peak_flops
    trainer["mfu_by_llm_foundry"] = rate * flops_by_foundry / peak_flops if flops_by_foundry else None
    return trainer | measured


def compare_with_peers(trainers: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Our matmul FLOPs a second over the best peer's. For the same model, that is the ratio of tokens a second."""
    mfu = {name: trainer["mfu_by_matmuls"] for name, trainer in trainers.items() if "mfu_by_matmuls" in trainer}
    ours = mfu.pop(OURS, None)
    best = max(mfu, key=mfu.__getitem__, default=None)
    return {"best_peer": best, "vs_best_peer": ours / mfu[best] if ours and best else None}


def _train(runner: Runner, path: Path, arguments: Sequence[str]) -> str | None:
    """Run `train.py`. Returns the line of its start-up summary that names the precision and the kernels."""
    timer = {"target": "benchmarks.gpu.hooks:TimeSteps", "args": {"path": str(path)}}
    output = runner.run(OURS, ["train.py", *arguments, f"callbacks.custom.timer={json.dumps(timer)}"])
    layout = re.search(r"^ +layout +(.*)$", output, re.MULTILINE)
    return layout[1] if layout else None
