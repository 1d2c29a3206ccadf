"""Choose this rank's device, precision and whether to compile, and configure the process for them."""

import ctypes
import importlib.util
import logging
import os
import platform
import shutil
from dataclasses import dataclass

import torch

from dalsegno.config.run import SELECTIVE_BREAKS, RunConfig
from dalsegno.planning.gpu_count import GPU_INDEX_VARIABLE, visible_gpus
from dalsegno.planning.host_memory import host_memory
from llm.data.prepare.pipeline import usable_cores
from llm.errors import UserError
from llm.kernels.hardware import check_torch_supports

log = logging.getLogger("dalsegno")
DTYPES = {"fp32": torch.float32, "amp_bf16": torch.bfloat16, "amp_fp16": torch.float16}

# Options of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


@dataclass(frozen=True)
class Machine:
    """The config's `device`, `precision` and `compile`, with each `auto` resolved for this rank."""

    device: torch.device
    precision: str
    compile: bool

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of matmuls and activations."""
        return DTYPES[self.precision]

    @property
    def memory(self) -> float:
        """This rank's memory in bytes. It is the total, not what is free, so that every launch gets the same figure."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return host_memory() / _ranks_per_node()


def configure_machine(config: RunConfig) -> Machine:
    """Resolve the config's `auto` settings and set torch's global options. Call it before anything starts CUDA."""
    # CUDA reads both variables when it starts.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)

    device = pick_device(config.device)
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32
    else:
        _keep_freed_memory()
        _share_cores_among_ranks()

    precision = _pick_precision(config.precision, device)
    compile = _pick_compile(config.compile, device, config.deterministic)
    if compile and config.selective_would_break:
        raise UserError(f"parallelism.recompute: {SELECTIVE_BREAKS}.")
    return Machine(device, precision, compile)


def pick_device(setting: str = "auto") -> torch.device:
    """The device for `auto`, `cpu` or `gpu`. A GPU is chosen by LOCAL_RANK, and becomes the current device."""
    if setting == "cpu":
        return torch.device("cpu")
    if setting == "auto" and not torch.cuda.is_available():
        if visible_gpus():
            log.warning("Torch cannot use this machine's GPU, so the CPU is used. `dalsegno doctor` names the cure.")
        return torch.device("cpu")
    index = int(os.environ.get(GPU_INDEX_VARIABLE) or os.environ.get("LOCAL_RANK", "0"))
    count = torch.cuda.device_count()
    if index >= count:
        raise UserError(f"This rank needs GPU {index}, and torch sees {count}. Start fewer ranks, or set device=cpu.")
    torch.cuda.set_device(index)
    device = torch.device("cuda", index)
    check_torch_supports(device)
    return device


def resolve_precision(setting: str, gpu: bool, has_bf16: bool = True) -> str:
    """What `precision` means on such a device."""
    if setting != "auto":
        return setting
    if not gpu:
        return "fp32"
    return "amp_bf16" if has_bf16 else "amp_fp16"


def resolve_compile(setting: bool | str, gpu: bool, deterministic: bool) -> bool:
    """What `compile` means on such a device, if it has a compiler."""
    if isinstance(setting, bool):
        return setting
    # Compilation tunes kernels by timing them, so two launches may round differently.
    return gpu and not deterministic


def _pick_precision(setting: str, device: torch.device) -> str:
    gpu = device.type == "cuda"
    has_bf16 = not gpu or torch.cuda.is_bf16_supported(including_emulation=False)
    if setting == "amp_bf16" and not has_bf16:
        raise UserError(f"{torch.cuda.get_device_name(device)} has no bfloat16. Set precision=amp_fp16.")
    return resolve_precision(setting, gpu, has_bf16)


def _pick_compile(setting: bool | str, device: torch.device, deterministic: bool) -> bool:
    gpu = device.type == "cuda"
    if gpu:
        compiler = os.environ.get("CC", "gcc")
        requirements = f"{compiler} and triton"
        can_compile = shutil.which(compiler) is not None and importlib.util.find_spec("triton") is not None
    else:
        compiler = os.environ.get("CXX", "g++")
        requirements = compiler
        can_compile = shutil.which(compiler) is not None
    if setting is True and not can_compile:
        raise UserError(f"compile needs {requirements}. Install it, or set compile=false.")
    return can_compile and resolve_compile(setting, gpu, deterministic)


def _keep_freed_memory() -> None:
    """Keep glibc from returning each large tensor's pages to the system, which every step would fault in again."""
    is_glibc = platform.libc_ver()[0] == "glibc"
    set_by_user = any(name.startswith("MALLOC_") for name in os.environ)
    if is_glibc and not set_by_user:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**27)


def _share_cores_among_ranks() -> None:
    if "OMP_NUM_THREADS" not in os.environ and _ranks_per_node() > 1:
        torch.set_num_threads(max(usable_cores() // _ranks_per_node(), 1))


def _ranks_per_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))
