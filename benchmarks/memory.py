"""`dalsegno plan`'s memory beside the peak of two steps: real ones on a CPU, and large runs on fake tensors."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # teaches fake tensors the collectives
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.common import note, parser
from dalsegno.commands.printing import show
from dalsegno.config.load import load_config
from dalsegno.config.run import RunConfig
from dalsegno.planning.sizing import MemoryEstimator
from llm.batch import split_batch
from llm.model.transformer import Transformer
from llm.objectives.build import build_objective
from llm.optim.build import build_optimizer
from llm.parallel.mesh import build_meshes
from llm.parallel.parallelize import init_weights, parallelize
from llm.parallel.ranks import Ranks
from llm.parallel.shards import local_shard
from llm.training.composer_model import LanguageModel

REAL = {
    "vocabulary": ["tiny", "model.vocab_size=16384", "global_train_batch_size=4", "optimizer={name: adamw}"],
    "long_rows": ["tiny-stu", "model.vocab_size=512", "max_seq_len=1024", "global_train_batch_size=2"],
    "experts": ["tiny-moe", "model.vocab_size=512", "global_train_batch_size=8", "device_train_microbatch_size=4"],
}
ON_PAPER = {"1b_on_8": ("1b", 8), "7b_on_64": ("7b", 64), "7b_on_512": ("7b", 512)}


class Peak(TorchDispatchMode):
    """The most bytes that tensors held at once, which is what a GPU's allocator reports."""

    def __init__(self, resident: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.held = self.peak = 0
        for tensor in resident:
            self.note(local_shard(tensor).untyped_storage())

    def note(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if key not in self.sizes:
            weakref.finalize(storage, self._forget, key)
        self.held += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key], self.peak = storage.nbytes(), max(self.peak, self.held)

    def _forget(self, key: int) -> None:
        self.held -= self.sizes.pop(key)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.note((tensor._local_tensor if isinstance(tensor, DTensor) else tensor).untyped_storage())
        return result

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        resize = torch.UntypedStorage.resize_

        def resize_and_note(storage: torch.UntypedStorage, size: int) -> None:  # how FSDP frees what it gathered
            resize(storage, size)
            self.note(storage)

        with self, mock.patch.object(torch.UntypedStorage, "resize_", resize_and_note):
            yield


class _RanksOnPaper(Ranks):
    """Rank 0 of a fake group. It is asked only where each rank's rows of the matrices lie, which even shards imply."""

    def __init__(self, world: int, shards: int) -> None:
        self.rank, self.world_size, self.local_rank, self.shards = 0, world, 0, shards

    def all_gather(self, value: Any) -> list[Any]:
        return [
            [(rank % self.shards * rows, 0, rows, columns) for _, _, rows, columns in value]
            for rank in range(self.world_size)
        ]


def compare(config: RunConfig, world: int, fake: bool) -> dict[str, float]:
    """Fake runs are in bf16, uncompiled, with at most two microbatches."""
    dtype, cpu = torch.bfloat16 if fake else torch.float32, torch.device("cpu")
    replicas, shards = config.parallelism.degrees(world, min(world, 8))
    rows = config.global_train_batch_size // (replicas * shards)
    wanted = config.device_train_microbatch_size
    microbatch = 1 if wanted == "auto" else min(wanted or rows, rows)
    planned = (
        MemoryEstimator(config, False, dtype, compile=False)
        .memory(config.parallelism, replicas, shards, microbatch)
        .total
    )

    objective = build_objective(config.objective, config.model)
    ids = torch.randint(config.model.vocab_size or 0, (min(rows, 2 * microbatch), config.max_seq_len))
    lengths, places = torch.full((len(ids),), config.max_seq_len), torch.arange(len(ids))
    batch = objective.prepare(
        {"input_ids": ids, "labels": ids, "lengths": lengths, "places": places, "counts": {"tokens": ids.numel()}}
    )
    with contextlib.ExitStack() as stack:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)
        stack.callback(dist.destroy_process_group)
        parallel_dims = build_meshes(config.parallelism, cpu, replicas, shards, _RanksOnPaper(world, shards))
        with torch.device("meta"):
            net = Transformer(config.model, config.max_seq_len, objective.head_spec)
        if fake:
            stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            net.to_empty(device=cpu)
        parallelize(net, parallel_dims, dtype, compile=False)
        if not fake:
            init_weights(net, 0)
        model = LanguageModel(net, objective, dtype)
        optimizer, peak = (
            build_optimizer(config.optimizer, net, parallel_dims),
            Peak([*net.parameters(), *net.buffers()]),
        )
        with peak.watching():
            for parts in (1, 2):  # the first step is there to make the optimizer's state
                for part in split_batch(batch | {"totals": batch["counts"]}, microbatch)[:parts]:
                    model(part).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    return {"planned_gb": planned / 1e9, "peak_gb": peak.peak / 1e9, "ratio": planned / peak.peak}


def main() -> None:
    arguments, results = parser(__doc__).parse_args(), {}
    for name, (recipe, *overrides) in REAL.items():
        results[name] = compare(load_config(recipe, overrides), 1, fake=False)
    for name, (recipe, world) in ON_PAPER.items():
        note(f"Stepping {recipe} on {world} fake ranks")
        results[name] = compare(load_config(recipe), world, fake=True)
    show(results, arguments.json)


if __name__ == "__main__":
    main()
