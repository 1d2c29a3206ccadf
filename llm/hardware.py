"""How fast a device can multiply matrices: the denominator of MFU."""

import time

import torch

# Dense 16-bit TFLOP/s from the makers' data sheets. The first name found in the device's name counts.
GPU_TFLOPS = {
    "GB200": 2500, "B200": 2250, "H200 NVL": 835, "H200": 989, "H100 NVL": 835, "H100 PCIe": 756, "H100": 989,
    "A100": 312, "A10G": 70, "A10": 125, "A40": 150, "L40S": 362, "L40": 181, "L4": 121, "T4": 65, "V100": 125,
    "RTX 4090": 165, "RTX 3090": 71, "MI300X": 1307,
}  # fmt: skip


def listed_flops(name: str) -> float | None:
    words = f" {name.replace('-', ' ')} "
    return next((rate * 1e12 for model, rate in GPU_TFLOPS.items() if f" {model} " in words), None)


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
