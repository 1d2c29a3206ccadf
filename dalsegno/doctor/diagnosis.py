"""The list of checks, the processes that run them, and the report."""

import dataclasses
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from dalsegno.config.load import load_config
from dalsegno.config.run import RunConfig
from dalsegno.doctor.check import Check, Outcome
from dalsegno.doctor.workers import Worker, run_workers
from dalsegno.launch.launcher import LaunchConfig
from llm.errors import Unavailable

ANSWER_TIMEOUT = 30.0  # seconds, for a driver, another rank or a store
_BUILD_TIMEOUT = 180.0  # seconds, for work that is slow where nothing is cached

LIBRARIES = Check(
    "libraries",
    "dalsegno.doctor.libraries:check_libraries",
    _BUILD_TIMEOUT,
    "Install dalsegno into a new environment, so that torch, torchvision and transformers match.",
)
DEVICE = Check(
    "device",
    "dalsegno.doctor.devices:check_device",
    ANSWER_TIMEOUT,
    "See whether `nvidia-smi` lists the GPU as free and healthy. If it does not, take another machine.",
)
RANKS = Check(
    "ranks",
    "dalsegno.doctor.devices:check_ranks",
    ANSWER_TIMEOUT,
    "Start the doctor on all nodes together, and let them reach each other on every port. Name the network interface "
    "in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME. In a container, enlarge /dev/shm.",
    needs=("device",),
)
COMPILE = Check(
    "compile",
    "dalsegno.doctor.devices:check_compile",
    _BUILD_TIMEOUT,
    "Install gcc, g++ and Python's headers, and the Triton that this torch asks for. Or set compile=false.",
    needs=("device",),
)
KERNELS = Check(
    "kernels",
    "dalsegno.doctor.kernels:check_attention_and_loss",
    _BUILD_TIMEOUT,
    "Name other kernels in attention_kernel and loss_kernel, or install another release of torch.",
    needs=("device", "compile"),
)
EXPERTS = Check(
    "experts",
    "dalsegno.doctor.kernels:check_experts",
    _BUILD_TIMEOUT,
    "Choose another model.moe.backend, or install another release of torch.",
    needs=("device", "compile"),
)
FLOAT8 = Check(
    "float8",
    "dalsegno.doctor.kernels:check_float8",
    _BUILD_TIMEOUT,
    "Install the torchao that was made for this torch, or set float8=null.",
    needs=("device", "compile"),
)
DATA = Check(
    "data",
    "dalsegno.doctor.storage:check_data",
    ANSWER_TIMEOUT,
    "Check the paths under `data`, and for an object store its endpoint, the network and the credentials.",
)
STORE = Check(
    "store",
    "dalsegno.doctor.storage:check_store",
    ANSWER_TIMEOUT,
    "Check that save_folder, compile_cache and DALSEGNO_CACHE can be written and load_path can be read. "
    "For an object store, check its endpoint, the network and the credentials.",
)
CHECKS = (LIBRARIES, DEVICE, RANKS, COMPILE, KERNELS, EXPERTS, FLOAT8, DATA, STORE)


def read_arguments(arguments: Sequence[str], timeout: float | None) -> tuple[RunConfig, list[Check]]:
    """Return the config that `[CONFIG] [key=value ...]` describes, and the checks to leave out for lack of one."""
    if arguments and ("=" not in arguments[0] or Path(arguments[0]).is_file()):
        return _load(arguments[0], arguments[1:], timeout), []
    # The `tiny` recipe stands in for a model. Its data and its run folder are not the user's.
    keys = {argument.partition("=")[0].partition(".")[0] for argument in arguments}
    left_out = []
    if "data" not in keys:
        left_out.append(DATA)
    if not keys & {"save_folder", "load_path", "compile_cache"}:
        left_out.append(STORE)
    return _load("tiny", ["compile=true", "save_folder=null", *arguments], timeout), left_out


def _load(source: str, overrides: Sequence[str], timeout: float | None) -> RunConfig:
    """Load a config, with a time limit: it may take its model from `load_path`, whose store may not answer."""
    loaded: Future[RunConfig] = Future()

    def load() -> None:
        try:
            loaded.set_result(load_config(source, overrides))
        except Exception as error:
            loaded.set_exception(error)

    threading.Thread(target=load, daemon=True).start()
    try:
        return loaded.result(timeout or ANSWER_TIMEOUT)
    except TimeoutError:
        cure = "Check that the store of its load_path answers, or raise --timeout."
        raise Unavailable(f"Reading {source} timed out. {cure}") from None


def diagnose(
    config: RunConfig, launch_config: LaunchConfig, timeout: float | None = None, left_out: Sequence[Check] = ()
) -> dict[str, Any]:
    """Run the checks, and return the report. `timeout` replaces each check's default."""

    def build_worker(checks: Sequence[Check], environment: dict[str, str]) -> Worker:
        remaining = [check for check in checks if check not in left_out]
        timed = [dataclasses.replace(check, timeout=timeout or check.timeout) for check in remaining]
        return Worker(timed, config, environment)

    # One process for each GPU, since a GPU in exclusive mode admits no second.
    first_rank, *other_ranks = launch_config.environments()
    workers = [build_worker([DEVICE, RANKS, COMPILE, KERNELS, EXPERTS, FLOAT8], first_rank)]
    workers += [build_worker([DEVICE, RANKS], environment) for environment in other_ranks]
    workers += [build_worker([check], {}) for check in (LIBRARIES, DATA, STORE)]
    run_workers(workers)

    outcomes = [Outcome(check.name, ok=True, skipped=True, detail="No config was given.") for check in left_out]
    outcomes += [outcome for worker in workers for outcome in worker.outcomes]
    checks = []
    for check in CHECKS:
        merged = _merge([outcome for outcome in outcomes if outcome.name == check.name])
        checks.append(dataclasses.asdict(merged) | {"seconds": round(merged.seconds, 1)})
    return {"ok": all(check["ok"] for check in checks), "checks": checks}


def _merge(by_local_rank: Sequence[Outcome]) -> Outcome:
    """One outcome for a check that several ranks ran."""
    for outcome in by_local_rank:
        if outcome.skipped:
            return outcome  # the ranks that waited for this one have failed for its sake
    failed = [rank for rank, outcome in enumerate(by_local_rank) if not outcome.ok]
    if not failed:
        return by_local_rank[0]
    # The rank that failed first is the likeliest cause.
    rank = min(failed, key=lambda rank: by_local_rank[rank].seconds)
    outcome = by_local_rank[rank]
    if len(failed) == len(by_local_rank):
        return outcome
    return dataclasses.replace(outcome, detail=f"Local rank {rank}: {outcome.detail}")


def format_report(report: dict[str, Any]) -> str:
    """The report as a table, with each failure's cure below it."""
    lines = []
    for check in report["checks"]:
        status = "ok" if check["ok"] else "FAILED"
        if check["skipped"]:
            status = "skipped"
        lines.append(f"{status:<9}{check['name']:<11}{check['detail']}")
        if check["cure"]:
            lines.append(f"{'':<20}Cure: {check['cure']}")
    failed = [check["name"] for check in report["checks"] if not check["ok"]]
    lines.append(f"\nFailed: {', '.join(failed)}." if failed else "\nNo check failed.")
    return "\n".join(lines)
