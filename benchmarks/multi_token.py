"""Compare the peak memory and time of a training step with four prediction heads and with one, at a 50k vocabulary."""

import tempfile
from pathlib import Path

from benchmarks.common import argument_parser
from benchmarks.interleaved import Worker, time_steps
from benchmarks.workload import SHAPES, write_config, write_data
from dalsegno.commands.printing import show
from dalsegno.planning.gpu_count import visible_gpus

_TIMED_STEPS = 2


def _build_worker(num_heads: int, config: str, gpu: bool) -> Worker:
    overrides = [f"objective={{name: multi_token, heads: {num_heads}}}", "compile=true" if gpu else "compile=false"]
    return Worker(f"{num_heads}_heads", "train_ours", config=config, overrides=overrides)


def main() -> None:
    arguments = argument_parser(__doc__).parse_args()
    gpu = visible_gpus() > 0
    shape = SHAPES["125m"] if gpu else SHAPES["small"]._replace(layers=8)

    with tempfile.TemporaryDirectory() as folder_name:
        folder = Path(folder_name)
        write_data(folder, shape)
        config = write_config(folder, shape)
        one_head = _build_worker(1, config, gpu)
        four_heads = _build_worker(4, config, gpu)
        time_steps([one_head, four_heads], _TIMED_STEPS, folder, gpu)

    result = {
        "peak_memory_gb": {worker.name: worker.peak_gb for worker in (one_head, four_heads)},
        "memory_vs_one_head": four_heads.peak_gb / one_head.peak_gb,
        "time_vs_one_head": four_heads.step_seconds / one_head.step_seconds,
    }
    show(result, arguments.json)


if __name__ == "__main__":
    main()
