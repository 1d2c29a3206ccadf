"""Each of the doctor's checks passes on a sound machine, and fails with a cure where a fault is planted."""

import dataclasses
import json
import os
import shutil
import signal
import socket
import subprocess
import time
import types

import psutil
import pytest
import torch
import torch.distributed as dist
from typer.testing import CliRunner

from dalsegno.commands.cli import app
from dalsegno.config.load import load_config
from dalsegno.doctor import devices, diagnosis, kernels, workers
from dalsegno.doctor.check import Check
from dalsegno.doctor.diagnosis import COMPILE, DATA, DEVICE, EXPERTS, FLOAT8, KERNELS, LIBRARIES, RANKS, STORE
from dalsegno.launch.launcher import LaunchConfig, free_port
from dalsegno.planning import machine
from llm.checkpoint.lock import FolderLock
from llm.errors import Unavailable
from llm.objectives import fused_loss
from llm.stores import open_store
from llm.stores.remote import RemoteStore
from tests.harness import FORKS, FSDP, command
from tests.rehearsal import driver

MOE = "model.moe={num_experts: 4, top_k: 2, hidden_size: 16}"
FLOAT8_WIDTHS = ("model.d_model=32", "model.ffn_hidden_size=48")


@pytest.fixture(autouse=True)
def _forked_workers(monkeypatch):
    monkeypatch.setattr(workers, "_PROCESSES", FORKS)  # which have imported torch already
    monkeypatch.setattr(machine, "_keep_freed_memory", lambda: None)


@pytest.fixture
def configure(new_run):
    path = new_run().config
    return lambda *overrides: load_config(path, overrides)


def assert_passes(check, config):
    outcome = workers.run_check(check, config)
    assert outcome.ok and not outcome.skipped, outcome
    return outcome.detail


def assert_fails(check, config, cause, cure):
    outcome = workers.run_check(check, config)
    assert not outcome.ok and cause in outcome.detail and cure in outcome.cure, outcome


def by_name(report):
    return {check["name"]: check for check in report["checks"]}


def test_a_sound_machine_passes_and_nothing_is_written(new_run):
    run = new_run()
    result = CliRunner().invoke(app, ["doctor", str(run.config), "--json", "--timeout", "300"])
    report = json.loads(result.stdout)
    assert result.exit_code == 0 and report["ok"] and set(report) == {"ok", "checks"}, result.stdout
    assert [check["name"] for check in report["checks"] if check["skipped"]] == ["compile", "experts", "float8"]
    assert "gloo, with a world size of 2" in by_name(report)["ranks"]["detail"]
    assert list(run.root.iterdir()) == [run.config]


def test_a_failure_is_shown_with_its_cure_and_what_needs_it_is_not_run(new_run, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    arguments = ["doctor", str(new_run().config), "compile=true", f"data.path={tmp_path / 'absent'}", "-n", "1"]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 1
    assert "FAILED   compile" in result.stdout and "Cure: Install it, or set compile=false." in result.stdout
    assert "skipped  kernels    Not run, because the compile check failed." in result.stdout
    assert "dalsegno prepare YOUR_FILES" in result.stdout and "Failed: compile, data." in result.stdout


def test_without_a_config_only_what_the_overrides_name_is_read_or_written():
    assert diagnosis.read_arguments([], None)[1] == [DATA, STORE]
    config, left_out = diagnosis.read_arguments(["save_folder=here"], None)
    assert (config.save_folder, config.compile, left_out) == ("here", True, [DATA])
    assert diagnosis.read_arguments(["tiny", "seed=1"], None)[1] == []


def hang(config):
    with open(config.save_folder, "w") as file:
        file.write(str(subprocess.Popen(["sleep", "600"]).pid))
    time.sleep(600)


def crash(config):
    print("last words", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_hang_or_a_crash_fails_its_own_check_and_the_rest_go_on(configure, tmp_path):
    checks = [Check("hang", f"{__name__}:hang", 1, "Wait."), Check("crash", f"{__name__}:crash", 60, "Mend."), DEVICE]
    worker = workers.Worker(checks, configure(f"save_folder={tmp_path / 'pid'}"), {})
    workers.run_workers([worker])
    hung, crashed, last = worker.outcomes
    assert not hung.ok and "Timed out" in hung.detail and hung.cure.startswith("Wait.")
    assert not crashed.ok and "SIGKILL, after printing: last words" in crashed.detail and crashed.cure == "Mend."
    assert last.ok
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"


def test_libraries_that_do_not_match(configure, monkeypatch):
    def mismatch(name):
        raise RuntimeError("operator torchvision::nms does not exist")

    monkeypatch.setattr("dalsegno.doctor.libraries.importlib", types.SimpleNamespace(import_module=mismatch))
    assert_fails(LIBRARIES, configure(), "torchvision::nms", "new environment")


def test_a_gpu_that_torch_cannot_see(configure, monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert_fails(DEVICE, configure("device=auto"), "cannot use it", "CUDA")
    assert_passes(DEVICE, configure("device=cpu"))
    assert machine.pick_device().type == "cpu" and "dalsegno doctor" in caplog.text


def test_a_gpu_that_torch_has_no_kernels_for(configure, monkeypatch):
    answers = {
        "is_available": True,
        "device_count": 1,
        "set_device": None,
        "get_device_name": "NVIDIA B200",
        "get_device_capability": (10, 0),
        "get_arch_list": ["sm_80", "sm_90"],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert_fails(DEVICE, configure("device=auto"), "B200 has compute capability 10.0", "Install a newer torch")


def test_a_device_that_multiplies_wrongly(configure, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: torch.mm(a, b) + a.is_floating_point())
    assert_fails(DEVICE, configure(), "wrong result", "another machine")


def ranks_with_a_faulty_link(config):
    all_reduce = dist.all_reduce

    def damaged(tensor):
        all_reduce(tensor)
        tensor[-1] += dist.get_rank()

    dist.all_reduce = damaged
    return devices.check_ranks(config)


def test_a_collective_that_is_wrong_on_one_rank(configure):
    check = dataclasses.replace(RANKS, function=f"{__name__}:ranks_with_a_faulty_link", timeout=120)
    ranks = [workers.Worker([check], configure(), environment) for environment in LaunchConfig(2).environments()]
    workers.run_workers(ranks)
    assert all("gave wrong values" in rank.outcomes[0].detail for rank in ranks)


def test_a_node_that_never_comes(configure, monkeypatch):
    monkeypatch.setattr(diagnosis, "RANKS", dataclasses.replace(RANKS, timeout=1))
    report = diagnosis.diagnose(configure(), LaunchConfig(1, 2, 0, "127.0.0.1", free_port()))
    assert [check["name"] for check in report["checks"] if not check["ok"]] == ["ranks"] and not report["ok"]
    assert "NCCL_SOCKET_IFNAME" in by_name(report)["ranks"]["cure"]
    assert not by_name(report)["kernels"]["skipped"]


@pytest.mark.slow
def test_a_compiler_that_fails_or_is_wrong_is_not_hidden_by_the_cache(configure, monkeypatch):
    assert_passes(COMPILE, configure("compile=true"))
    with torch._inductor.config.patch({"cpp.cxx": (shutil.which("false"),)}):
        assert_fails(COMPILE, configure("compile=true"), "compile", "Install gcc")
    monkeypatch.setattr(torch, "compile", lambda function, **_: lambda x: function(x) + x - x.detach())
    assert_fails(COMPILE, configure("compile=true"), "disagrees", "compile=false")


def test_a_loss_kernel_that_is_wrong_and_an_attention_kernel_that_does_not_run(configure, monkeypatch):
    assert "flash attention, eager loss" in assert_passes(KERNELS, configure("attention_kernel=flash"))
    assert_fails(KERNELS, configure("attention_kernel=cudnn"), "cudnn does not run", "attention_kernel")
    score = fused_loss.chunk_loss_in_place

    def doubled_gradient(*arguments):
        nll, z, gradient = score(*arguments)
        return nll, z, 2 * gradient

    monkeypatch.setattr(fused_loss, "chunk_loss_in_place", doubled_gradient)
    assert_fails(KERNELS, configure(), "loss: eager disagrees", "loss_kernel")


@pytest.mark.parametrize("name", ["sorted", "grouped"])
def test_experts_with_a_wrong_gradient(configure, monkeypatch, name):
    if name == "grouped" and not hasattr(torch.nn.functional, "grouped_mm"):
        pytest.skip("needs a torch with grouped matmuls")
    config = configure(MOE, f"model.moe.backend={name}", "precision=amp_bf16")
    assert f"{name} experts" in assert_passes(EXPERTS, config)
    _, backend = kernels.choose_backend(config.model, torch.device("cpu"), torch.bfloat16)

    def half_the_routers_gradient(x, weights, choices, matrices):
        return backend(x, (weights + weights.detach()) / 2, choices, matrices)

    monkeypatch.setattr(kernels, "choose_backend", lambda *_: (name, half_the_routers_gradient))
    assert_fails(EXPERTS, config, f"{name} disagrees", "model.moe.backend")


@pytest.mark.parametrize("scaling", ["tensorwise", "rowwise"])
def test_float8_with_a_wrong_scale(configure, monkeypatch, scaling):
    linear = pytest.importorskip("torchao.float8.float8_linear").Float8Linear
    config = configure(*FLOAT8_WIDTHS, FSDP, f"float8={scaling}", "precision=amp_bf16")
    assert scaling in assert_passes(FLOAT8, config)
    forward = linear.forward
    monkeypatch.setattr(linear, "forward", lambda self, x: 1.1 * forward(self, x))
    assert_fails(FLOAT8, config, "disagrees", "float8=null")


def test_data_is_read_and_not_prepared(configure, corpus, dataset, tmp_path):
    assert "raw files: 1" in assert_passes(DATA, configure(f"data.path={corpus}", "data.prepare.tokenizer=bytes"))
    assert not (tmp_path / "cache").exists()
    copy = shutil.copytree(dataset, tmp_path / "copy")
    max(copy.glob("val/*.mds")).unlink()
    assert_fails(DATA, configure(f"data.validation={{other: {copy}}}"), "is missing", "Restore it")


def test_a_folder_in_use_is_left_as_it_is(configure, reference):
    folder = reference().folder
    lock = FolderLock(folder)
    assert lock.acquire()
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    try:
        worker = workers.Worker([STORE], configure(f"save_folder={folder}", f"load_path={folder}"), {})
        workers.run_workers([worker])
    finally:
        lock.release()
    assert worker.outcomes[0].ok and "starting weights" in worker.outcomes[0].detail
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before


def test_local_places_that_cannot_be_used(configure, corpus, tmp_path):
    assert_fails(STORE, configure(f"save_folder={corpus}/run"), "cannot be written", "another folder")
    assert_fails(STORE, configure(f"compile_cache={corpus}"), "cannot be written", "another folder")
    assert_fails(STORE, configure(f"load_path={tmp_path / 'absent'}"), "no checkpoint or model", "Give a run folder")


def test_an_object_store_is_probed_and_not_claimed(configure, gate, url, monkeypatch):
    config = configure(f"save_folder={url}")
    assert_passes(STORE, config)
    changes = [line for line in gate.requests if not line.startswith(("GET", "HEAD"))]
    assert changes and all("/.doctor-" in line or line.endswith("?delete") for line in changes)
    gate.fault, gate.only = 403, "PUT"
    assert_fails(STORE, config, "refused the request", "credentials")
    gate.fault = None
    monkeypatch.setattr(RemoteStore, "create", lambda self, key, data: self.write(key, data) or True)
    assert_fails(STORE, config, "ignores create-only writes", "If-None-Match")
    assert not open_store(url).list()


def test_a_store_that_never_answers(configure, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        config = configure("save_folder=s3://bucket/run", "data.path=s3://bucket/data")
        both = [workers.Worker([dataclasses.replace(check, timeout=1)], config, {}) for check in (DATA, STORE)]
        workers.run_workers(both)
        assert all("Timed out" in worker.outcomes[0].detail for worker in both)
        with pytest.raises(Unavailable, match="timed out"):
            overrides = ["model={}", "load_path=s3://bucket/run", "save_folder=null", "store_timeout=1s"]
            diagnosis.read_arguments(["tiny", *overrides], 0.5)


@pytest.mark.gpu
@pytest.mark.skipif(driver.is_loaded(), reason="the doctor rightly fails a GPU that computes nothing")
@pytest.mark.parametrize("arguments", [["1b", "float8=tensorwise"], ["moe-1b", "data.document_masking=true"]])
def test_the_gpu_recipes_pass(dataset, arguments):
    if "float8=tensorwise" in arguments:
        pytest.importorskip("torchao.float8")
        if torch.cuda.get_device_capability() < (8, 9):
            pytest.skip("needs a GPU with float8")
    report = json.loads(command("doctor", *arguments, f"data.path={dataset}", "save_folder=null", "--json").stdout)
    assert "nccl" in by_name(report)["ranks"]["detail"]
    assert not by_name(report)["compile"]["skipped"]
