"""Finding the programs that `.ci/install-deploy-tools` installs, and running their servers."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def tool(path):
    """The path of an installed file. If it is missing, the test skips; where DALSEGNO_DEPLOY_TOOLS is set, it fails."""
    named_folder = os.environ.get("DALSEGNO_DEPLOY_TOOLS")
    found = Path(named_folder or ROOT / ".tools/deploy") / path
    if not found.exists():
        give_up = pytest.fail if named_folder else pytest.skip
        give_up(f"needs {path}, which .ci/install-deploy-tools installs")
    return found


def run(*command, **options):
    """Run a command that must succeed, and return its standard output."""
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@contextlib.contextmanager
def server(command, log, environment=None):
    with open(log, "w") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
        )
    try:
        yield
    finally:
        process.kill()
        process.wait()


def wait_until(condition, log_folder):
    """Poll `condition`. If it stays false for minutes, fail with the ends of the logs."""
    deadline = time.monotonic() + 400
    while not condition():
        if time.monotonic() > deadline:
            pytest.fail("\n".join(f"{log.name}:\n{log.read_text()[-3000:]}" for log in log_folder.glob("*.log")))
        time.sleep(0.3)
