"""The part `tests`: every test marked `gpu`. This module is also the pytest plugin that records each outcome."""

import collections
import importlib.util
import json
import os
from pathlib import Path
from typing import Any

from benchmarks.common import ROOT
from benchmarks.gpu.results import Results
from benchmarks.gpu.runner import Failed, Runner

MAX_WORKERS = 6  # the tests are tiny, and spend their time on starting processes and compiling


def run(runner: Runner, results: Results, record: dict[str, Any]) -> None:
    # Other test files import packages that the bundle has no room for.
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "pytest.mark.gpu" in path.read_text()]
    outcomes = runner.scratch / "outcomes.jsonl"
    outcomes.touch()
    arguments = ["-m", "pytest", "-m", "gpu", "-v", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    arguments += ["-p", __name__, f"--outcomes={outcomes}", f"--basetemp={runner.scratch / 'pytest'}"]
    workers = min(MAX_WORKERS, (os.cpu_count() or 1) // 2)
    if not results.toy and workers > 1 and importlib.util.find_spec("xdist"):
        arguments += ["-n", str(workers)]
    try:
        runner.run("pytest", [*arguments, *(path.relative_to(ROOT) for path in files)])
    finally:
        record.update(summarize(outcomes))
    if results.toy:
        record.update(status="skipped", reason="The tests were collected, but they need a GPU.")
    elif not record["passed"]:
        raise Failed("Every test was skipped, although there is a GPU.")


def summarize(outcomes: Path) -> dict[str, Any]:
    """Counts, failures and reasons for skipping, from the lines that `OutcomeLog` wrote."""
    final: dict[str, dict[str, str]] = {}
    for line in outcomes.read_text().splitlines():
        entry = json.loads(line)
        final[entry["test"]] = entry
    counts = collections.Counter(entry["outcome"] for entry in final.values())
    skips = collections.Counter(entry["message"] for entry in final.values() if entry["outcome"] == "skipped")
    return {
        **{outcome: counts[outcome] for outcome in ("passed", "failed", "skipped", "unfinished")},
        "failures": {test: entry["message"] for test, entry in final.items() if entry["outcome"] == "failed"},
        "unfinished_tests": [test for test, entry in final.items() if entry["outcome"] == "unfinished"],
        "skipped_because": dict(skips),
    }


class OutcomeLog:
    """Appends a line when a test starts and when it ends, so that a time-out loses no result."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def _append(self, test: str, outcome: str, message: str = "") -> None:
        with self.path.open("a") as file:
            file.write(json.dumps({"test": test, "outcome": outcome, "message": message}) + "\n")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._append(nodeid, "unfinished")

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            self._append(report.nodeid, "failed", report.longreprtext[-2000:])
        elif report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
            self._append(report.nodeid, "skipped", reason.removeprefix("Skipped: "))
        elif report.when == "call":
            self._append(report.nodeid, "passed")

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self.pytest_runtest_logreport(report)


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--outcomes", type=Path, help="the file to append each test's outcome to")


def pytest_configure(config: Any) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers send their reports to the main process
        config.pluginmanager.register(OutcomeLog(config.getoption("outcomes")))
