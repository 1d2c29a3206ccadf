"""Test and time Dal Segno on one GPU, with no network. Without a GPU, the same parts run at toy sizes.

Results go to results.json as they are measured, and all output to log.txt. The exit code is 1 if a part failed or
timed out, and 2 if nothing could start. See docs/benchmarks.md.
"""

import argparse
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

from benchmarks.common import ROOT, argument_parser, log_progress
from benchmarks.gpu import bundle
from benchmarks.gpu.cases import CASES, check_overrides
from benchmarks.gpu.results import Results
from benchmarks.gpu.runner import Failed, Runner, TimedOut
from llm.errors import EXIT_FAILED, EXIT_REFUSED, UserError

PARTS = ("tests", "resume", *CASES)


def parse_arguments() -> argparse.Namespace:
    options = argument_parser(__doc__)
    options.prog = "python -m benchmarks.gpu"
    options.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
    options.add_argument(
        "--out", type=Path, default=ROOT / "runs/gpu-benchmark", metavar="DIR", help="default: runs/gpu-benchmark"
    )
    options.add_argument("--time-limit", type=float, default=560, metavar="SECONDS", help="for each part; default: 560")
    options.add_argument("--no-peers", action="store_true", help="time Dal Segno alone")
    options.add_argument(
        "--set",
        action="append",
        default=[],
        dest="overrides",
        metavar="KEY=VALUE",
        help="override a config key in every part but `tests`, as in device_train_microbatch_size=16",
    )
    arguments = options.parse_args()
    for name in arguments.parts:
        if name not in PARTS:
            options.error(f"there is no part named {name}; choose from {', '.join(PARTS)}")
    if not arguments.time_limit > 0:
        options.error("--time-limit must be above 0")
    return arguments


def run_part(name: str, arguments: argparse.Namespace, runner: Runner, results: Results) -> bool:
    """Run one part and record how it ended. Returns False if it failed or timed out."""
    record = results.start_part(name, arguments.overrides)
    started = time.monotonic()
    try:
        # Imported here, because they need packages from the bundle.
        from benchmarks.gpu import marked_tests, resume, speed

        if name == "tests":
            marked_tests.run(runner, results, record)
        elif name == "resume":
            resume.run(runner, results, record, arguments.overrides)
        else:
            speed.run(runner, results, record, CASES[name], arguments.overrides, peers=not arguments.no_peers)
        if record["status"] == "running":
            record["status"] = "passed"
    except TimedOut as error:
        record.update(status="timed_out", error=str(error))
    except (Failed, UserError) as error:
        record.update(status="failed", error=str(error))
    except Exception:
        record.update(status="failed", error=traceback.format_exc())
    finally:
        if record["status"] == "running":
            record["status"] = "interrupted"
        record["seconds"] = round(time.monotonic() - started, 1)
        results.save()
    log_progress(f"{name}: {record['status']} after {record['seconds']:.0f} s")
    if "error" in record:
        log_progress(record["error"])
    return record["status"] in ("passed", "skipped")


def describe_host(runner: Runner) -> dict[str, Any]:
    try:
        return runner.run_worker("host", "benchmarks.gpu.host")
    except Failed as error:
        raise UserError(f"This host cannot run the benchmark. Does it have torch?\n{error}") from None


def run_parts(arguments: argparse.Namespace, scratch: Path) -> int:
    check_overrides(arguments.overrides)
    arguments.out.mkdir(parents=True, exist_ok=True)
    log = arguments.out / "log.txt"
    bundled = bundle.activate(ROOT / ".bundle", scratch / "site")
    host = describe_host(Runner(log, scratch, seconds=300))
    results = Results(arguments.out / "results.json", host | {"from_bundle": bundled})
    if results.toy:
        log_progress("There is no GPU, so every part runs at a toy size. The figures say nothing about a GPU.")
    passed = []
    for name in arguments.parts or PARTS:
        with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
            passed.append(run_part(name, arguments, Runner(log, Path(folder), arguments.time_limit), results))
    from dalsegno.commands.printing import show  # only now, since it needs packages from the bundle

    show(results.as_dict(), arguments.json)
    return 0 if all(passed) else EXIT_FAILED


def main() -> int:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that child processes are stopped
    try:
        with tempfile.TemporaryDirectory(prefix="dalsegno-benchmark-", ignore_cleanup_errors=True) as scratch:
            return run_parts(arguments, Path(scratch))
    except (UserError, OSError) as error:
        log_progress(f"error: {error}")
        return EXIT_REFUSED


if __name__ == "__main__":
    sys.exit(main())
