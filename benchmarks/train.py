"""Compare training speed and memory with llm-foundry and a plain compiled PyTorch loop, on the same GPT."""

import os
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.common import argument_parser
from benchmarks.interleaved import Worker, time_startups, time_steps
from benchmarks.workload import SHAPES, Shape, foundry_worker, write_config, write_data
from dalsegno.commands.printing import show
from dalsegno.planning.gpu_count import visible_gpus

_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33)}


def compare(shape: Shape, steps: int, gpu: bool, foundry: bool, float8: bool, folder: Path) -> dict[str, Any]:
    """Time every trainer on one shape. On a GPU only the compiled ones run, and llm-foundry does not."""
    write_data(folder, shape)
    config = write_config(folder, shape)
    ours = Worker("dalsegno", "train_ours", config=config)
    ours_eager = Worker("dalsegno_not_compiled", "train_ours", config=config, overrides=["compile=false"])
    ours_bare = Worker("dalsegno_bare_loop", "train_ours", config=config, bare=True)
    plain_loop = Worker("compiled_loop", "train_plain", shape=shape._asdict())
    trainers = [ours, plain_loop] if gpu else [ours, ours_eager, ours_bare, plain_loop]
    if foundry:
        foundry_eager = foundry_worker("llm_foundry", folder, shape, compile=False)
        foundry_compiled = foundry_worker("llm_foundry_compiled", folder, shape, compile=True)
        trainers += [foundry_eager, foundry_compiled]
    if float8:
        trainers.append(Worker("dalsegno_float8", "train_ours", config=config, overrides=["float8=tensorwise"]))

    matrix_size = 8192 if gpu else 2048
    matmuls_per_step = 50 if gpu else 4
    matmul = Worker("matmul", "matmul", size=matrix_size, matmuls_per_step=matmuls_per_step)
    time_steps([matmul, *trainers], steps, folder, gpu)

    matmul_flops_per_sec = 2 * matrix_size**3 * matmuls_per_step / matmul.step_seconds
    figures = {trainer.name: _trainer_figures(trainer, shape, matmul_flops_per_sec) for trainer in trainers}
    result: dict[str, Any] = {
        "shape": shape._asdict(),
        "matmul_gflops": matmul_flops_per_sec / 1e9,
        "trainers": figures,
        **figures[ours.name],
        "vs_compiled_loop": plain_loop.step_seconds / ours.step_seconds,
        "vs_llm_foundry": None,
    }
    if gpu:
        result["mfu"] = _mfu(shape.tokens_per_step * shape.flops_per_token / ours.step_seconds)
    else:
        result["cost_of_trainer_and_callbacks"] = ours.step_seconds / ours_bare.step_seconds - 1

    if foundry:  # against whichever of its two settings does better on each count
        result["vs_llm_foundry"] = min(foundry_eager.step_seconds, foundry_compiled.step_seconds) / ours.step_seconds
        result["memory_vs_llm_foundry"] = ours.peak_gb / min(foundry_eager.peak_gb, foundry_compiled.peak_gb)
        our_startup, foundry_startup = time_startups([ours_eager, foundry_eager], folder)
        result["first_step_alone"] = our_startup
        result["first_step_vs_llm_foundry"] = our_startup / foundry_startup
    return result


def _trainer_figures(trainer: Worker, shape: Shape, matmul_flops_per_sec: float) -> dict[str, float]:
    tokens_per_sec = shape.tokens_per_step / trainer.step_seconds
    return {
        "tokens_per_sec": tokens_per_sec,
        "share_of_matmul_rate": tokens_per_sec * shape.flops_per_token / matmul_flops_per_sec,
        "peak_memory_gb": trainer.peak_gb,
        "seconds_to_first_step": trainer.seconds_to_first_step,
    }


def _mfu(flops_per_sec: float) -> float | None:
    """Return the share of this GPU's peak rate, or None if we do not know its peak."""
    import torch

    from llm.kernels.hardware import listed_flops

    peak_flops = listed_flops(torch.cuda.get_device_name())
    return flops_per_sec / peak_flops if peak_flops else None


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "--shape", action="append", choices=SHAPES, help="default: small on a CPU, 125m and 1b on a GPU"
    )
    parser.add_argument("--steps", type=int, default=12, help="steps to time; the median is reported")
    parser.add_argument("--no-foundry", action="store_true", help="leave llm-foundry out, as on a GPU")
    parser.add_argument("--float8", action="store_true", help="also time float8 linear layers; needs torchao")
    parser.add_argument("--keep-memory", action="store_true", help="have glibc keep freed memory, for every trainer")
    arguments = parser.parse_args()

    gpu = visible_gpus() > 0
    foundry = not (gpu or arguments.no_foundry)
    default_shapes = ["125m", "1b"] if gpu else ["small"]
    if arguments.keep_memory:
        os.environ.update(_KEEP_FREED_MEMORY)

    results = {}
    for name in arguments.shape or default_shapes:
        with tempfile.TemporaryDirectory() as folder:
            results[name] = compare(SHAPES[name], arguments.steps, gpu, foundry, arguments.float8, Path(folder))
    # The first shape's figures stand at the top level, and the others' under their names.
    first_result = results.pop(next(iter(results)))
    show(first_result | results, arguments.json)


if __name__ == "__main__":
    main()
