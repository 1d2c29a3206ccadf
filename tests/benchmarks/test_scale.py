"""The scale benchmark still runs through today's loader. Its figures are not judged here."""

import json
import subprocess
import sys

import pytest

from tests.harness import ROOT


@pytest.mark.slow
def test_the_scale_benchmark_starts_resumes_and_takes_steps():
    options = ["--only=start", "--only=waiting", "--tokens=1e10", "--shard-size=1000000", "--latency=0"]
    command = [sys.executable, "-m", "benchmarks.scale", "--json", *options, "--steps=3", "--step-seconds=0"]
    result = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    assert result["full"]["shards"] == pytest.approx(10 * result["tenth"]["shards"], rel=0.01)
    assert result["full"]["start"]["step"] == 0
    assert result["full"]["resume"]["step"] == pytest.approx(1e10 / 4096 / 1024 - 100, abs=1)
    assert result["waiting"].keys() == {"fetching_ahead", "on_demand"}
