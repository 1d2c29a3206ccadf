"""Measures the machine's matmul rate. Its step is a fixed number of large square matmuls."""

import torch

from benchmarks.workers.step_channel import StepChannel


def main() -> None:
    channel = StepChannel()
    size = channel.settings["size"]
    if channel.settings["gpu"]:
        matrix = torch.randn(size, size, device="cuda", dtype=torch.bfloat16)
    else:
        matrix = torch.randn(size, size)
    out = torch.empty_like(matrix)
    while True:
        for _ in range(channel.settings["matmuls_per_step"]):
            torch.mm(matrix, matrix, out=out)
        channel.step_done()


if __name__ == "__main__":
    main()
