"""How long training waits for a save of the 125M model with AdamW state: ours, stock Composer's, and a bare copy."""

import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from composer import Callback, DataSpec, Logger, State, Trainer

from benchmarks.common import note, parser
from dalsegno.commands.printing import show
from dalsegno.config.load import load_config
from dalsegno.training.loop import train
from dalsegno.training.setup import build_setup
from dalsegno.training.signals import StopRequest
from llm.batch import split_batch
from llm.checkpoint.optimizer import built_in_tensors
from llm.checkpoint.state import model_tensors
from llm.optim.build import build_optimizer
from llm.parallel.parallelize import init_weights


class Gaps(Callback):
    """The time from the end of each step to the start of the next, which is where a save holds training up."""

    def __init__(self, every: int) -> None:
        self.every, self._ended = every, 0.0
        self.stalls: list[float] = []

    def batch_end(self, state: State, logger: Logger) -> None:
        self._ended = time.perf_counter()

    def before_dataloader(self, state: State, logger: Logger) -> None:
        if self._ended and int(state.timestamp.batch) % self.every == 0:
            self.stalls.append(time.perf_counter() - self._ended)


def copy_seconds(tensors: list[torch.Tensor]) -> float:
    """Into host memory that is already mapped, the best case."""
    targets = [torch.zeros(tensor.shape, pin_memory=tensor.is_cuda) for tensor in tensors]
    times = []
    for _ in range(5):
        started = time.perf_counter()
        for target, tensor in zip(targets, tensors, strict=True):
            target.copy_(tensor.detach())
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--saves", type=int, default=3, help="the median counts")
    options.add_argument("--every", type=int, default=15, help="steps between saves; enough for one to reach the disk")
    arguments = options.parse_args()
    saves, every = arguments.saves, arguments.every
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = ["data={path: python-stdlib, prepare: {tokenizer: bytes}}", "eval_interval=null", "compile=false"]
        settings += ["max_seq_len=128", "global_train_batch_size=1", "save_num_checkpoints_to_keep=1"]
        settings += [
            f"max_duration={saves * every + 1}ba",
            f"save_interval={every}ba",
            f"save_folder={folder / 'ours'}",
        ]
        config, ours, stock = load_config("125m", settings), Gaps(every), Gaps(1)
        note("Training with our saves")
        train(config, StopRequest(), lambda: [ours])
        times = [json.loads(line)["time/step"] for line in (folder / "ours/metrics.jsonl").open()]

        note("Training with Composer's saves")
        setup = build_setup(config)
        model = setup.build_model()
        init_weights(model.net, 0)
        optimizer, batch = build_optimizer(config.optimizer, model.net), setup.data.train.batch_at(0)
        batches = list(itertools.repeat(batch | {"totals": batch["counts"]}, saves + 2))
        Trainer(
            model=model,
            optimizers=optimizer,
            train_dataloader=DataSpec(batches, split_batch=split_batch, get_num_samples_in_batch=lambda _: 1),
            device_train_microbatch_size=1,
            max_duration=f"{saves + 1}ba",
            precision="fp32",
            save_folder=str(folder / "stock"),
            save_interval="1ba",
            callbacks=[stock],
            progress_bar=False,
        ).fit()
        tensors = list((model_tensors(model.net) | built_in_tensors(model.net, optimizer)).values())
        stall, composer, copy = statistics.median(ours.stalls), statistics.median(stock.stalls), copy_seconds(tensors)
    cycles = [times[start : start + every] for start in range(every, saves * every, every)]
    result = {
        "state_gb": sum(tensor.nbytes for tensor in tensors) / 1e9,
        "stall_seconds": {"dalsegno": stall, "composer": composer, "memory_copy": copy},
        "vs_composer": stall / composer,
        "vs_memory_copy": stall / copy,
        # Where training itself runs on the CPU, the background writer competes with it for cores.
        "slowdown_of_later_steps_seconds": statistics.median(sum(c) - every * statistics.median(c) for c in cycles),
    }
    show(result, arguments.json)


if __name__ == "__main__":
    main()
