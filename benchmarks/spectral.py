"""Compare the spectral layer with full and windowed attention, and time the computation of its filters."""

import functools
import time
from collections.abc import Callable

import torch

from benchmarks.common import argument_parser, median_seconds
from benchmarks.layers import build_one_block_model, forward_backward_fn
from dalsegno.commands.printing import show
from llm.model.context import token_positions
from llm.model.mixers.filters import top_eigenpairs

WIDTH = 256
SEQ_LEN = 8192
_SUBQUADRATIC_MIXERS = ("spectral", "window")


def _mixer_forward_backward_fn(mixer_name: str, seq_len: int, gpu: bool) -> Callable[[], None]:
    net = build_one_block_model(
        seq_len, gpu, d_model=WIDTH, n_heads=4, mixers=[mixer_name], window_size=256, positions="none"
    )
    token_ids = torch.zeros(1, seq_len, dtype=torch.int64, device=net.device)
    positions = token_positions(token_ids, 0, documents=None)
    context = net._context(token_ids, positions, documents=None, lengths=None, time=None, cache=None)
    mixer = net.blocks[0].mixer
    forward = functools.partial(mixer, context=context, cache=None)
    return forward_backward_fn(mixer, forward, (1, seq_len, WIDTH), gpu)


def main() -> None:
    arguments = argument_parser(__doc__).parse_args()
    gpu = torch.cuda.is_available()

    started = time.perf_counter()
    top_eigenpairs(32_768, 24, use_hankel_l=False)
    filter_seconds = time.perf_counter() - started

    functions = {f"attention_{SEQ_LEN}": _mixer_forward_backward_fn("attention", SEQ_LEN, gpu)}
    for mixer_name in _SUBQUADRATIC_MIXERS:
        for seq_len in (SEQ_LEN // 4, SEQ_LEN, 4 * SEQ_LEN):
            functions[f"{mixer_name}_{seq_len}"] = _mixer_forward_backward_fn(mixer_name, seq_len, gpu)
    seconds = median_seconds(functions, rounds=7, gpu=gpu)

    slowdown_at_fourfold_length = {}
    for mixer_name in _SUBQUADRATIC_MIXERS:
        for seq_len in (SEQ_LEN // 4, SEQ_LEN):
            slowdown = seconds[f"{mixer_name}_{4 * seq_len}"] / seconds[f"{mixer_name}_{seq_len}"]
            slowdown_at_fourfold_length[f"{mixer_name}_from_{seq_len}"] = slowdown

    result = {
        "seconds": seconds,
        "vs_attention": seconds[f"attention_{SEQ_LEN}"] / seconds[f"spectral_{SEQ_LEN}"],
        "fourfold_length": slowdown_at_fourfold_length,
        "filter_seconds": filter_seconds,
    }
    show(result, arguments.json)


if __name__ == "__main__":
    main()
