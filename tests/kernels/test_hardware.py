import pytest
import torch

from dalsegno.planning.cluster import describe_cluster
from dalsegno.planning.machine import pick_device
from llm.errors import UserError
from llm.kernels.hardware import has_kernels

CUDA_12_6 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.mark.parametrize(
    ("name", "tflops", "memory_gb"),
    [
        ("A100", 312, 80),
        ("A100 40GB", 312, 40),
        ("a100_40g", 312, 40),
        ("A100-SXM4-40GB", 312, 40),
        ("NVIDIA A100 80GB PCIe", 312, 80),
        ("Tesla V100-SXM2-32GB", 125, 32),
        ("Tesla V100-PCIE-16GB", 112, 16),
        ("NVIDIA H100 80GB HBM3", 989, 80),
        ("H100 80 GB PCIe", 756, 80),
        ("NVIDIA H100 NVL", 835, 94),
        ("NVIDIA A10G", 70, 24),
        ("NVIDIA GB200", 2500, 186),
    ],
)
def test_a_gpu_is_known_by_its_drivers_name(name, tflops, memory_gb):
    cluster = describe_cluster(name, 1, 8, None, None)
    assert (cluster.flops, cluster.memory) == (tflops * 1e12, memory_gb * 1e9)


def test_a_slice_of_a_gpu_is_not_taken_for_the_whole():
    with pytest.raises(UserError, match="--memory-gb"):
        describe_cluster("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 1, 8, None, None)


@pytest.mark.parametrize(
    ("capability", "architectures", "runs"),
    [
        ((9, 0), CUDA_12_6, True),
        ((8, 9), CUDA_12_6, True),
        ((10, 0), CUDA_12_6, False),
        ((10, 0), [*CUDA_12_6, "compute_90"], True),
        ((10, 0), ["compute_90a"], False),
        ((9, 0), ["sm_90a"], True),
        ((8, 0), ["sm_86", "compute_86"], False),
        ((7, 0), CUDA_13, False),
        ((10, 3), ["sm_100a"], False),
        ((10, 3), ["sm_100f"], True),
        ((12, 0), ["compute_100f"], False),
        ((13, 0), CUDA_13, True),
    ],
)
def test_which_builds_run_on_which_gpus(capability, architectures, runs):
    assert has_kernels(capability, architectures) == runs


@pytest.mark.parametrize(
    ("capability", "architectures", "cure"),
    [
        ((10, 0), CUDA_12_6, "uv pip install --overrides"),
        ((7, 0), CUDA_13, "built with CUDA 12.6"),
        ((11, 0), CUDA_13, "that has sm_110"),
        ((10, 0), CUDA_13, None),
        ((9, 4), ["gfx90a", "gfx942"], None),
    ],
)
def test_a_gpu_without_kernels_is_refused_at_start_up(monkeypatch, capability, architectures, cure):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "This GPU")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
    if cure is None:
        assert pick_device("gpu") == torch.device("cuda", 0)
    else:
        with pytest.raises(UserError, match=f"This GPU has compute capability .*{cure}"):
            pick_device("gpu")
