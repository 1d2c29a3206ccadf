"""A worker that describes the host. It is a process of its own so that the main one holds no GPU memory."""

import json
import platform
import sys
from pathlib import Path

import torch

from llm.kernels.hardware import peak_flops


def main() -> None:
    gpu = torch.cuda.is_available()
    device = torch.device("cuda" if gpu else "cpu")
    flops, origin = peak_flops(device, torch.bfloat16 if gpu else torch.float32)
    host = {
        "gpu": gpu,
        "device": torch.cuda.get_device_name() if gpu else "CPU",
        "python": platform.python_version(),
        "torch": torch.__version__,
        "peak_tflops": flops / 1e12,
        "peak_tflops_origin": origin,
    }
    Path(sys.argv[1]).write_text(json.dumps(host))


if __name__ == "__main__":
    main()
