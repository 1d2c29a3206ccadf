"""What a device can do: its peak FLOP/s (the denominator of MFU), its memory, and whether torch can run on it."""

import re
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from llm.errors import UserError


class DataSheet(NamedTuple):
    """A GPU's figures as its maker gives them."""

    tflops: int  # of dense 16-bit matmuls
    memory_gb: int


# The first name that is found in the device's name counts, so a variant stands before its plain model.
GPUS = {
    "GB200": DataSheet(2500, 186),
    "B200": DataSheet(2250, 180),
    "H200 NVL": DataSheet(835, 141),
    "H200": DataSheet(989, 141),
    "H100 NVL": DataSheet(835, 94),
    "H100 PCIe": DataSheet(756, 80),
    "H100": DataSheet(989, 80),
    "A100": DataSheet(312, 80),
    "A10G": DataSheet(70, 24),
    "A10": DataSheet(125, 24),
    "A40": DataSheet(150, 48),
    "L40S": DataSheet(362, 48),
    "L40": DataSheet(181, 48),
    "L4": DataSheet(121, 24),
    "T4": DataSheet(65, 16),
    "V100 PCIe": DataSheet(112, 16),
    "V100": DataSheet(125, 16),
    "RTX 4090": DataSheet(165, 24),
    "RTX 3090": DataSheet(71, 24),
    "MI300X": DataSheet(1307, 192),
}
CURRENT_TORCH_COMMAND = "uv pip install --overrides overrides.txt ."

_MEMORY_SIZE = re.compile(r" (\d+) ?G(?:I?B)?(?= )")
_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")


def data_sheet(name: str) -> DataSheet | None:
    """The figures of the GPU with this name. A size in the name, as in A100-SXM4-40GB, overrides the table's."""
    words = " " + re.sub(r"[-_\s]+", " ", name.upper()) + " "
    if " MIG " in words:  # a slice of a GPU has neither its speed nor its memory
        return None
    size = _MEMORY_SIZE.search(words)
    words = _MEMORY_SIZE.sub("", words)
    for model, sheet in GPUS.items():
        if f" {model.upper()} " in words:
            return sheet._replace(memory_gb=int(size[1])) if size else sheet
    return None


def has_kernels(capability: tuple[int, int], architectures: Sequence[str]) -> bool:
    """Whether code built for these architectures, as `torch.cuda.get_arch_list()` names them, runs on a GPU.

    Machine code (sm_80) runs on later minor versions of its major version. PTX (compute_80) is compiled by the driver
    for any later GPU. The suffix `a` ties either to one version, and `f` to one major version.
    """
    for match in filter(None, map(_ARCHITECTURE.fullmatch, architectures)):
        kind, major, minor, suffix = match.groups()
        built_for = (int(major), int(minor))
        if suffix == "a":
            runs = capability == built_for
        elif kind == "sm" or suffix == "f":
            runs = capability >= built_for and capability[0] == built_for[0]
        else:
            runs = capability >= built_for
        if runs:
            return True
    return False


def check_torch_supports(device: torch.device) -> None:
    """Refuse a GPU that this build of torch has no kernels for. Otherwise its first kernel would fail."""
    architectures = torch.cuda.get_arch_list()
    built_for = [(int(match[2]), int(match[3])) for match in map(_ARCHITECTURE.fullmatch, architectures) if match]
    if not built_for:  # ROCm, whose architectures have other names
        return
    capability = torch.cuda.get_device_capability(device)
    if has_kernels(capability, architectures):
        return
    if capability < min(built_for):
        advice = "Install a torch built with CUDA 12.6, as `pip install .` does in a new environment."
    elif capability > max(built_for):
        advice = f"Install a newer torch, as `{CURRENT_TORCH_COMMAND}` does."
    else:
        advice = f"Install a build of torch that has sm_{capability[0]}{capability[1]}."
    gpu = f"{torch.cuda.get_device_name(device)} has compute capability {capability[0]}.{capability[1]}"
    build = f"torch {torch.__version__} has kernels only for {', '.join(architectures)}"
    raise UserError(f"{gpu}, and {build}. {advice}")


def listed_flops(name: str) -> float | None:
    """The FLOP/s on the data sheet of the GPU with this name."""
    sheet = data_sheet(name)
    return None if sheet is None else sheet.tflops * 1e12


def measured_flops(device: torch.device, dtype: torch.dtype, seconds: float = 0.2) -> float:
    """The FLOP/s of the fastest among large matmuls that are repeated for about `seconds`."""
    if device.type == "cuda":
        size = 8192
    elif dtype == torch.float32:
        size = 1024
    else:
        size = 256  # many CPUs are slow at 16 bits
    matrix = torch.rand(size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    out = matrix @ matrix
    deadline = time.perf_counter() + seconds
    durations: list[float] = []
    while not durations or time.perf_counter() < deadline:
        out[0, 0].item()  # reading a value waits for the device
        start = time.perf_counter()
        torch.mm(matrix, matrix, out=out)[0, 0].item()
        durations.append(time.perf_counter() - start)
    return 2 * size**3 / min(durations)


def peak_flops(device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    """The peak FLOP/s of one device, and where that figure comes from."""
    if device.type == "cuda" and dtype != torch.float32:
        flops = listed_flops(torch.cuda.get_device_name(device))
        if flops:
            return flops, "data sheet"
    return measured_flops(device, dtype), "measured"
