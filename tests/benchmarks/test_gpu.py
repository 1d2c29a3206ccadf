import json
import signal
import subprocess
import sys
import tomllib
import zipfile

import numpy as np
import packaging
import psutil
import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from torch.nn.attention import SDPBackend

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import bundle, marked_tests, resume, speed
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.plain_model import PlainModel
from benchmarks.gpu.runner import Failed, Runner, TimedOut
from benchmarks.gpu.steps import TOTAL_STEPS
from benchmarks.gpu.stopwatch import Stopwatch, count_model
from dalsegno.config.load import load_config
from llm.errors import UserError
from tests.harness import ROOT

HOST = {"gpu": False, "device": "CPU", "torch": "2.0", "peak_tflops": 1.0}


def config_of(name, toy=False):
    recipe, *overrides = CASES[name].arguments(toy, "data")
    return load_config(recipe, overrides)


def test_llm_foundrys_shape_and_formula_give_its_published_figures():
    counts = count_model(config_of("foundry-1b").model, 2048)
    assert round(counts["parameters"] / 1e9, 3) == 1.316
    assert round(45_455 * counts["flops_per_token_by_llm_foundry"] / 989e12, 3) == 0.418


@pytest.mark.parametrize("toy", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_the_plain_model_has_the_parameters_of_ours(name, toy):
    config = config_of(name, toy)
    vocab_size = -(-config.model.vocab_size // 64) * 64
    with torch.device("meta"):
        plain = PlainModel(config.model, vocab_size, config.max_seq_len, torch.float32, SDPBackend.MATH)
    assert sum(p.numel() for p in plain.parameters()) == count_model(config.model, config.max_seq_len)["parameters"]


def test_the_stopwatch_times_neither_warm_up_nor_the_profiled_step(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("benchmarks.gpu.stopwatch.time.perf_counter", lambda: clock[0])
    stopwatch = Stopwatch(tmp_path / "figures.json", tokens_per_step=100, gpu=False, facts={})
    for step, seconds in zip(range(1, TOTAL_STEPS + 1), [50] * 3 + [2] * 10 + [50], strict=True):
        torch.ones(4, 4) @ torch.ones(4, 4)
        clock[0] += seconds
        stopwatch.step_done(step, lambda: 1.5)
    figures = json.loads(stopwatch.path.read_text())
    assert figures["tokens_per_sec"] == 50
    assert {kernel["name"]: kernel["calls"] for kernel in figures["kernels"]}["aten::mm"] == 1


def test_the_best_peer_is_the_fastest_that_ran():
    trainers = {"dalsegno": {"mfu_by_matmuls": 0.6}, "absent": {"status": "unavailable"}}
    assert speed.compare_with_peers(trainers) == {"best_peer": None, "vs_best_peer": None}
    trainers |= {"slow": {"mfu_by_matmuls": 0.2}, "fast": {"mfu_by_matmuls": 0.3}}
    assert speed.compare_with_peers(trainers) == {"best_peer": "fast", "vs_best_peer": 2.0}


def test_a_difference_between_checkpoints_is_measured():
    expected = {"same": np.ones(2, np.float32), "other": np.array([3, 4], np.float32)}
    assert resume.compare(expected, expected)["bitwise_equal"]
    result = resume.compare(expected, expected | {"other": np.array([3, 5], np.float32)})
    assert result == {"bitwise_equal": False, "tensors": 2, "tensors_that_differ": 1, "max_relative_difference": 0.2}


def test_a_time_out_kills_the_whole_process_tree(tmp_path):
    sleeper = "import subprocess; child = subprocess.Popen(['sleep', '60']); print('pid', child.pid); child.wait()"
    runner = Runner(tmp_path / "log.txt", tmp_path, seconds=2)
    with pytest.raises(TimedOut):
        runner.run("sleeper", ["-S", "-c", sleeper])
    pid = int(runner.log.read_text().split()[-1])
    try:
        psutil.Process(pid).wait(5)
    except psutil.TimeoutExpired:
        assert psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        pass


def test_outcomes_survive_a_test_that_ends_pytest(tmp_path):
    (tmp_path / "test_some.py").write_text(
        "import os, pytest\n"
        "def test_passes(): pass\n"
        "def test_fails(): assert 1 == 2\n"
        "def test_skips(): pytest.skip('no reason')\n"
        "def test_crashes(): os._exit(3)\n"
    )
    outcomes = tmp_path / "outcomes.jsonl"
    arguments = ["-m", "pytest", "-p", marked_tests.__name__, f"--outcomes={outcomes}", tmp_path / "test_some.py"]
    with pytest.raises(Failed, match="exit code 3"):
        Runner(tmp_path / "log.txt", tmp_path, seconds=120).run("pytest", arguments)
    summary = marked_tests.summarize(outcomes)
    assert [summary[key] for key in ("passed", "failed", "skipped", "unfinished")] == [1, 1, 1, 1]
    assert summary["skipped_because"] == {"no reason": 1}
    assert "1 == 2" in next(iter(summary["failures"].values()))


def test_every_dependency_is_in_the_bundle_or_expected_of_the_host():
    def names(requirements):
        return {canonicalize_name(Requirement(line).name) for line in requirements if line and not line.startswith("#")}

    dependencies = names(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    bundled = names((ROOT / "benchmarks/gpu/wheels.txt").read_text().splitlines())
    on_the_host = {"torch", "transformers", "psutil", "pyarrow", "tensorboard", "xxhash"}
    on_the_host |= {"jinja2", "protobuf", "requests"}  # torch, TensorBoard and Composer need them too
    come_with_transformers = {
        "filelock",
        "huggingface-hub",
        "numpy",
        "pyyaml",
        "rich",
        "safetensors",
        "tokenizers",
        "typer",
    }
    imported_only_if_configured = {"google-auth", "wandb"}
    assert dependencies - bundled - on_the_host - come_with_transformers == imported_only_if_configured


def test_the_command_imports_nothing_from_the_bundle_before_it_has_unpacked_it(tmp_path):
    for package in (packaging, psutil):  # the host has these
        (tmp_path / package.__name__).symlink_to(package.__path__[0])
    without_site_packages = [sys.executable, "-S", "-m", "benchmarks.gpu", "--help"]
    subprocess.run(without_site_packages, cwd=ROOT, env={"PYTHONPATH": str(tmp_path)}, check=True)


def test_only_wheels_that_the_host_lacks_and_can_run_are_unpacked(tmp_path):
    for name in ("lacking-1-py3-none-any", "numpy-1-py3-none-any", "foreign-1-cp27-cp27m-win32"):
        with zipfile.ZipFile(tmp_path / f"{name}.whl", "w") as wheel:
            wheel.writestr(f"{name.split('-')[0]}.py", "")
    assert bundle.unpack(tmp_path, tmp_path / "site") == ["lacking"]
    assert [path.name for path in (tmp_path / "site").iterdir()] == ["lacking.py"]
    (tmp_path / "lacking-1-py3-none-any.whl").write_bytes(b"cut short")
    with pytest.raises(UserError, match="make bundle"):
        bundle.unpack(tmp_path, tmp_path / "site")


def test_a_failed_part_is_recorded_and_the_others_go_on(tmp_path, monkeypatch, capsys):
    def run(*arguments, host=HOST):
        monkeypatch.setattr(command, "describe_host", lambda runner: host)
        monkeypatch.setattr(sys, "argv", ["gpu", "--json", "--out", str(tmp_path), *arguments])
        return command.main()

    def time_out(*_):
        raise TimedOut("too slow")

    def time_trainer(runner, name, arguments, peak_flops):
        if name == "torchtitan" and arguments[0] == "1b":
            return {"status": "failed", "error": "out of memory"}
        return {"status": "measured", "mfu_by_llm_foundry": 0.55, "mfu_by_matmuls": 0.5 if name == "dalsegno" else 0.4}

    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(bundle, "activate", lambda *_: [])
    monkeypatch.setattr(resume, "run", time_out)
    monkeypatch.setattr(speed, "time_trainer", time_trainer)
    assert run("resume", "1b") == 1
    capsys.readouterr()
    assert run("foundry-1b") == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["statuses"] == {"resume": "timed_out", "1b": "failed", "foundry-1b": "passed"}
    assert (printed["mfu"], printed["vs_best_peer"]) == (0.55, 1.25)
    assert printed["sizes"].startswith("toy")

    assert run("1b", host=HOST | {"device": "H100"}) == 2
    assert run("1b", "--set", "model.d_model=8") == 2
    assert json.loads((tmp_path / "results.json").read_text()) == printed
