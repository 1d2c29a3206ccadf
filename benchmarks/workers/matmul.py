"""The machine's rate for one large matrix product, as a rival whose step is a fixed number of them."""

import torch

from benchmarks.workers.turns import Turns

if __name__ == "__main__":
    turns = Turns()
    size, gpu = turns.settings["size"], turns.settings["gpu"]
    a = torch.randn(size, size, device="cuda" if gpu else "cpu", dtype=torch.bfloat16 if gpu else torch.float32)
    out = torch.empty_like(a)
    while True:
        for _ in range(turns.settings["products"]):
            torch.mm(a, a, out=out)
        turns.step_done()
