"""How fast a device can multiply matrices: the denominator of MFU."""

import time

import torch

# Dense 16-bit TFLOP/s and GB, from the makers' data sheets. The first name found in the device's name counts.
GPUS = {
    "GB200": (2500, 186), "B200": (2250, 180), "H200 NVL": (835, 141), "H200": (989, 141), "H100 NVL": (835, 94),
    "H100 PCIe": (756, 80), "H100": (989, 80), "A100 40GB": (312, 40), "A100": (312, 80), "A10G": (70, 24),
    "A10": (125, 24), "A40": (150, 48), "L40S": (362, 48), "L40": (181, 48), "L4": (121, 24), "T4": (65, 16),
    "V100": (125, 16), "RTX 4090": (165, 24), "RTX 3090": (71, 24), "MI300X": (1307, 192),
}  # fmt: skip


def listed(name: str) -> tuple[int, int] | None:
    words = f" {name.replace('-', ' ').upper()} "
    return next((sheet for model, sheet in GPUS.items() if f" {model.upper()} " in words), None)


def listed_flops(name: str) -> float | None:
    return sheet[0] * 1e12 if (sheet := listed(name)) else None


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
