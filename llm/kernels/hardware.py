"""What a device can do: its matmul rate (the denominator of MFU), its memory, and whether torch can run on it."""

import re
import time
from collections.abc import Sequence

import torch

from llm.errors import UserError

# Dense 16-bit TFLOP/s and GB, from the makers' data sheets. The first name found in the device's name counts.
GPUS = {
    "GB200": (2500, 186), "B200": (2250, 180), "H200 NVL": (835, 141), "H200": (989, 141), "H100 NVL": (835, 94),
    "H100 PCIe": (756, 80), "H100": (989, 80), "A100": (312, 80), "A10G": (70, 24), "A10": (125, 24), "A40": (150, 48),
    "L40S": (362, 48), "L40": (181, 48), "L4": (121, 24), "T4": (65, 16), "V100 PCIe": (112, 16), "V100": (125, 16),
    "RTX 4090": (165, 24), "RTX 3090": (71, 24), "MI300X": (1307, 192),
}  # fmt: skip
CURRENT_TORCH_COMMAND = "uv pip install --overrides overrides.txt ."

_MEMORY_SIZE = re.compile(r" (\d+) ?G(?:I?B)?(?= )")
_ARCHITECTURE = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")


def data_sheet(name: str) -> tuple[int, int] | None:
    """The TFLOP/s and GB of the GPU with this name. A size in the name, as in A100-SXM4-40GB, overrides the table's."""
    words = " " + re.sub(r"[-_\s]+", " ", name.upper()) + " "
    if " MIG " in words:  # a slice of a GPU has neither its rate nor its memory
        return None
    size = _MEMORY_SIZE.search(words)
    words = _MEMORY_SIZE.sub("", words)
    for model, (tflops, usual_gb) in GPUS.items():
        if f" {model.upper()} " in words:
            return tflops, int(size[1]) if size else usual_gb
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
        cure = "Install a torch built with CUDA 12.6, as `pip install .` does in a new environment."
    elif capability > max(built_for):
        cure = f"Install a newer torch, as `{CURRENT_TORCH_COMMAND}` does."
    else:
        cure = f"Install a build of torch that has sm_{capability[0]}{capability[1]}."
    gpu = f"{torch.cuda.get_device_name(device)} has compute capability {capability[0]}.{capability[1]}"
    raise UserError(f"{gpu}, and torch {torch.__version__} has kernels only for {', '.join(architectures)}. {cure}")


def listed_flops(name: str) -> float | None:
    return sheet[0] * 1e12 if (sheet := data_sheet(name)) else None


def measured_flops(device: torch.device, dtype: torch.dtype, seconds: float = 0.2) -> float:
    """The best rate of a large product, over about `seconds`."""
    size = 8192 if device.type == "cuda" else 1024 if dtype == torch.float32 else 256
    a = torch.rand(size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    out, best, deadline = a @ a, float("inf"), time.perf_counter() + seconds
    while best == float("inf") or time.perf_counter() < deadline:
        out[0, 0].item()
        start = time.perf_counter()
        torch.mm(a, a, out=out)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best


def peak_flops(device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    """The rate of one device, and where it comes from."""
    if device.type == "cuda" and dtype != torch.float32 and (rate := listed_flops(torch.cuda.get_device_name(device))):
        return rate, "data sheet"
    return measured_flops(device, dtype), "measured"
