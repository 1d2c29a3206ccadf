"""Whether starting, resuming, saving and taking a step cost more with a large corpus or a long run.

The corpus is a made-up index of 15 trillion tokens on a loopback S3 server, and is compared with a tenth of it.
"""

import json
import multiprocessing
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import scale_rank
from benchmarks.common import argument_parser, log_progress
from benchmarks.scale_save import measure_saves
from benchmarks.scale_store import serve, write_dataset
from benchmarks.servers import CREDENTIALS
from llm.config.data import PrepareConfig

PARTS = ("start", "waiting", "save")
_STEPS_BEFORE_END = 100


def _call_as_rank(environment: dict[str, str], function: Callable[..., Any], *arguments: Any) -> Any:
    os.environ.update(environment)
    return function(*arguments)


def _run_rank(endpoint: str, cache: Path, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function of `scale_rank` in a new process, which has done its imports and has an empty shard cache."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.scale_rank"])
    environment = CREDENTIALS | {"AWS_ENDPOINT_URL": endpoint, "AWS_ENDPOINT_URL_S3": endpoint}
    environment["DALSEGNO_CACHE"] = str(cache)
    with context.Pool(1) as pool:  # leaving it ends the process, with whatever it still prefetches
        result = pool.apply(_call_as_rank, (environment, function, *arguments))
    shutil.rmtree(cache)
    return result


def measure_data(
    parts: list[str], tokens: float, shard_size: int, latency: float, steps: int, step_seconds: float
) -> dict[str, Any]:
    result: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder, serve(Path(folder), latency) as endpoint:
        cache = Path(folder, "cache")
        for size, num_tokens in {"tenth": tokens / 10, "full": tokens}.items():
            log_progress(f"Writing an index of {num_tokens:.3g} tokens")
            result[size] = {"tokens": num_tokens, "shards": write_dataset(Path(folder, size), num_tokens, shard_size)}
            if "start" in parts:
                for moment, steps_before_end in {"start": None, "resume": _STEPS_BEFORE_END}.items():
                    log_progress(f"Measuring a {moment}")
                    arguments = (f"s3://{size}", steps_before_end)
                    result[size][moment] = _run_rank(endpoint, cache, scale_rank.measure_start, *arguments)
        if "waiting" in parts:
            result["waiting"] = {}
            for name, fetch_ahead in {"fetching_ahead": True, "on_demand": False}.items():
                log_progress(f"Taking {steps} steps, {name.replace('_', ' ')}")
                options = ("s3://full", steps, step_seconds, fetch_ahead)
                result["waiting"][name] = _run_rank(endpoint, cache, scale_rank.measure_waiting, *options)
    return result


def _print_result(result: dict[str, Any]) -> None:
    def times(lap: dict[str, float]) -> str:
        return f"{lap['seconds']:5.2f} s ({lap['cpu_seconds']:.2f} s of CPU)"

    for size in ("tenth", "full"):
        if "start" not in result.get(size, {}):
            continue
        print(f"{result[size]['tokens']:.3g} tokens in {result[size]['shards']:,} shards")
        for moment in ("start", "resume"):
            laps = result[size][moment]
            print(
                f"  from step {laps['step']:>9,}: index {times(laps['index'])}, {laps['index']['peak_gb']:.2f} GB; "
                f"then first batch {times(laps['first_batch'])}, {laps['first_batch']['peak_gb']:.2f} GB in all"
            )
    for name, waiting in result.get("waiting", {}).items():
        print(
            f"Steps wait {waiting['waiting_share']:.2%} of {times(waiting)} {name.replace('_', ' ')}, "
            f"at most {waiting['longest_wait_seconds']:.3f} s at once; {waiting['peak_gb']:.2f} GB more at the peak"
        )
    if "save" in result:
        for save in (result["save"]["early"], result["save"]["late"]):
            print(
                f"A save at step {save['step']:>9,}: {save['seconds']:.3f} s ({save['cpu_seconds']:.3f} s of CPU), "
                f"{save['bytes'] / 1e6:.2f} MB stored"
            )
        print(f"The later one costs {result['save']['ratio']:.2f}x ({result['save']['cpu_ratio']:.2f}x of CPU)")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="measure just this part; may be repeated")
    parser.add_argument("--tokens", type=float, default=15e12, help="in the full corpus")
    parser.add_argument("--shard-size", type=int, default=PrepareConfig().shard_size, help="in bytes")
    parser.add_argument("--latency", type=float, default=0.1, help="seconds added to every request to the store")
    parser.add_argument("--steps", type=int, default=300, help="over which waiting is measured")
    parser.add_argument("--step-seconds", type=float, default=0.2, help="the time that a step takes")
    args = parser.parse_args()
    parts = args.only or list(PARTS)

    result: dict[str, Any] = {}
    if "start" in parts or "waiting" in parts:
        result = measure_data(parts, args.tokens, args.shard_size, args.latency, args.steps, args.step_seconds)
    if "save" in parts:
        log_progress("Saving checkpoints")
        result["save"] = measure_saves()
    if args.json:
        print(json.dumps(result, indent=2))
    else:
        _print_result(result)


if __name__ == "__main__":
    main()
