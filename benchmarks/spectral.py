"""The spectral layer beside full and windowed attention, forward and backward, and the time to find its filters."""

import functools
import time
from collections.abc import Callable

import torch

from benchmarks.common import median_seconds, parser
from benchmarks.layers import one_block, there_and_back
from dalsegno.commands.printing import show
from llm.model.context import token_positions
from llm.model.mixers.filters import top_eigenpairs

WIDTH, LENGTH = 256, 8192


def mixer(kind: str, length: int, gpu: bool) -> Callable[[], None]:
    net = one_block(length, gpu, d_model=WIDTH, n_heads=4, mixers=[kind], window_size=256, positions="none")
    ids = torch.zeros(1, length, dtype=torch.int64, device=net.embedding.weight.device)
    layer, context = net.blocks[0].mixer, net._context(ids, token_positions(ids, 0, None), None, None, None, None)
    return there_and_back(layer, functools.partial(layer, context=context, cache=None), (1, length, WIDTH), gpu)


def main() -> None:
    arguments, gpu = parser(__doc__).parse_args(), torch.cuda.is_available()
    started = time.perf_counter()
    top_eigenpairs(32_768, 24, use_hankel_l=False)
    filters = time.perf_counter() - started
    cases = [
        ("attention", LENGTH),
        *((kind, n) for kind in ("spectral", "window") for n in (LENGTH // 4, LENGTH, 4 * LENGTH)),
    ]
    seconds = median_seconds({f"{kind}_{length}": mixer(kind, length, gpu) for kind, length in cases}, 7, gpu)
    growth = {
        f"{kind}_from_{length}": seconds[f"{kind}_{4 * length}"] / seconds[f"{kind}_{length}"]
        for kind in ("spectral", "window")
        for length in (LENGTH // 4, LENGTH)
    }
    speedup = seconds[f"attention_{LENGTH}"] / seconds[f"spectral_{LENGTH}"]
    result = {"seconds": seconds, "vs_attention": speedup, "fourfold_length": growth, "filter_seconds": filters}
    show(result, arguments.json)


if __name__ == "__main__":
    main()
