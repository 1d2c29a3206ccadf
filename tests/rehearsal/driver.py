"""Build the stand-in driver for the installed torch, and start a process on it. Imports no torch.

python -m tests.rehearsal.driver ARGUMENTS runs `python ARGUMENTS` on the stand-in.
"""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE = Path(__file__).with_name("driver.c")
BUILD = Path(os.environ.get("DALSEGNO_REHEARSAL_CACHE", SOURCE.parents[2] / "build/rehearsal"))

_TORCH_LIBRARIES = ("torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc")
_REPLACED = re.compile(r"cuda[A-Z]|__cuda|cu[A-Z]|nccl|cublas|cufft|cudnnBackend|cudnnSetStream|cudnnDestroy$")
# These need no device, or must be missing for the libraries that look for them.
_KEPT = re.compile(r"Error(String|Name)|ncclGetLastError|cublas.*Version|cuFile|cuGetProcAddress|cuGetExportTable")


def is_loaded():
    """Whether this process runs on the stand-in."""
    return hasattr(ctypes.CDLL(None), "stand_in_launches")


def restart_on_stand_in(arguments):
    """Replace this process by `python ARGUMENTS` on the stand-in, which must be loaded before torch is."""
    caches = BUILD / f"torch-{importlib.metadata.version('torch')}"
    library = _build(caches)
    environment = {
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
        "TRITON_CACHE_DIR": str(caches / "triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
    }
    environment |= os.environ
    environment |= {
        "LD_PRELOAD": str(library),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False",  # they need the driver's management library
    }
    os.execve(sys.executable, [sys.executable, *arguments], environment)


def _build(parent):
    version = hashlib.sha256(SOURCE.read_bytes() + Path(__file__).read_bytes()).hexdigest()[:12]
    library = parent / f"driver-{version}" / "libcuda.so.1"
    if library.exists():
        return library

    packages = Path(importlib.util.find_spec("torch").origin).parents[1]
    runtime_header = next(packages.glob("nvidia/*/include/cuda_runtime_api.h"), None)
    if runtime_header is None:
        sys.exit("The rehearsal needs a CUDA build of torch, with NVIDIA's wheels beside it. `make install` gives one.")
    headers = runtime_header.parent
    compiler = [
        "gcc",
        "-O1",
        "-fPIC",
        f"-I{headers}",
        f"-I{packages / 'triton/backends/nvidia/include'}",
        f"-DRUNTIME_VERSION={_constant(runtime_header, 'CUDART_VERSION')}",
        f"-DNCCL_VERSION={_constant(packages / 'nvidia/nccl/include/nccl.h', 'NCCL_VERSION_CODE')}",
    ]
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as temporary:
        written, generated, linked = (Path(temporary, name) for name in ("written.o", "generated.c", library.name))
        subprocess.run([*compiler, "-c", SOURCE, "-o", written], check=True)
        missing = _calls_to_replace(packages, headers) - _symbols("--defined-only", written)
        generated.write_text("".join(f"int {name}(void) {{ return 0; }}\n" for name in sorted(missing)))
        subprocess.run(
            [*compiler, "-shared", f"-Wl,-soname,{library.name}", written, generated, "-o", linked, "-ldl"], check=True
        )
        link = Path(temporary, "libcuda.so")  # the name by which Triton links to it
        link.symlink_to(library.name)
        link.replace(library.with_name(link.name))
        linked.replace(library)
    return library


def _calls_to_replace(packages, headers):
    """All that torch imports from NVIDIA's libraries, and the whole driver interface, which Triton uses."""
    libraries = [packages / f"torch/lib/lib{name}.so" for name in _TORCH_LIBRARIES]
    names = _symbols("--dynamic", "--undefined-only", *libraries)
    for name in re.findall(r"CUDAAPI (cu\w+)", (headers / "cuda.h").read_text()):
        names |= {name, f"{name}_v2"}
    return {name for name in names if _REPLACED.match(name) and not _KEPT.search(name)}


def _symbols(*arguments):
    listing = subprocess.run(["nm", *arguments], check=True, capture_output=True, text=True).stdout
    return set(re.findall(r" [A-Za-z] (\w+)", listing))


def _constant(header, name):
    return re.search(rf"#define {name}\s+(\d+)", header.read_text())[1]


if __name__ == "__main__":
    restart_on_stand_in(sys.argv[1:])
