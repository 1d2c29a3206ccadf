"""Settle the device, the precision and compilation, and set the process up for them."""

import ctypes
import importlib.util
import logging
import os
import platform
import shutil
from dataclasses import dataclass

import psutil
import torch

from dalsegno.config.run import SELECTIVE_BREAKS, RunConfig
from dalsegno.planning.gpu_count import visible_gpus
from llm.data.prepare.pipeline import usable_cores
from llm.errors import UserError
from llm.kernels.hardware import check_torch_supports

log = logging.getLogger("dalsegno")
DTYPES = {"fp32": torch.float32, "amp_bf16": torch.bfloat16, "amp_fp16": torch.float16}


@dataclass(frozen=True)
class Machine:
    device: torch.device
    precision: str
    compile: bool

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def memory(self) -> float:
        """All of this rank's device, not what is free, so that every launch comes to the same figure."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return psutil.virtual_memory().total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def pick_device(wanted: str = "auto") -> torch.device:
    if wanted == "cpu":
        return torch.device("cpu")
    if wanted == "auto" and not torch.cuda.is_available():
        if visible_gpus():
            log.warning("Torch cannot use this machine's GPU, so the CPU is used. `dalsegno doctor` names the cure.")
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        raise UserError(f"This rank needs GPU {index}, and torch sees {count}. Start fewer ranks, or set device=cpu.")
    torch.cuda.set_device(index)
    device = torch.device("cuda", index)
    check_torch_supports(device)
    return device


def _keep_freed_memory() -> None:
    """glibc hands each large tensor's pages back to the system, so that every step would fault them in again."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**30)
        libc.mallopt(mmap_threshold, 2**27)


def configure_machine(config: RunConfig) -> Machine:
    # Both are read when CUDA starts.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    device = pick_device(config.device)
    gpu = device.type == "cuda"
    if gpu:
        torch.set_float32_matmul_precision("high")  # TF32
    else:
        _keep_freed_memory()
        if "OMP_NUM_THREADS" not in os.environ and (ranks := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > 1:
            torch.set_num_threads(max(usable_cores() // ranks, 1))

    has_bf16 = not gpu or torch.cuda.is_bf16_supported(including_emulation=False)
    if config.precision == "amp_bf16" and not has_bf16:
        raise UserError(f"{torch.cuda.get_device_name(device)} has no bfloat16. Set precision=amp_fp16.")
    automatic = "fp32" if not gpu else "amp_bf16" if has_bf16 else "amp_fp16"

    compiler = os.environ.get("CC", "gcc") if gpu else os.environ.get("CXX", "g++")
    can_compile = shutil.which(compiler) is not None and (not gpu or importlib.util.find_spec("triton") is not None)
    if config.compile is True and not can_compile:
        raise UserError(f"compile needs {compiler}{' and triton' * gpu}. Install it, or set compile=false.")
    # Compilation tunes kernels by timing them, so two launches may round differently.
    compile = gpu and can_compile and not config.deterministic if config.compile == "auto" else config.compile
    if compile and config.selective_would_break:
        raise UserError(f"parallelism.recompute: {SELECTIVE_BREAKS}.")
    return Machine(device, automatic if config.precision == "auto" else config.precision, compile)
