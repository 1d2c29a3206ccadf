"""The number of GPUs on this node."""

import os
import shutil
import subprocess

GPU_INDEX_VARIABLE = "DALSEGNO_GPU_INDEX"  # the rank's GPU among those it sees, where that is not LOCAL_RANK


def visible_gpus() -> int:
    """Count this node's GPUs without importing torch, which takes seconds."""
    devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if devices is not None:
        return len([name for name in devices.split(",") if name.strip() not in ("", "-1")])
    if shutil.which("nvidia-smi") is None:
        return 0
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    return len([line for line in listing.splitlines() if line.startswith("GPU ")])
