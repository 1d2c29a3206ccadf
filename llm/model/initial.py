"""Initial weights that cost only as much as the shard that is asked for, and do not depend on the sharding.

A large matrix is drawn in tiles. Each tile has its own random stream, named by the tensor's seed and the tile's place,
so a rank draws only the tiles that its shard touches. All draws are on the CPU, so a run starts alike on any device.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from llm.errors import UserError
from llm.seeds import derive_seed

# Changing either of these changes the initial weights of every config.
TILE = (32, 1024)  # rows and columns
MIN_TILED_SIZE = 1_000_000  # a tensor of fewer elements is one stream, from the tensor's own seed


@dataclass(frozen=True)
class InitRequest:
    """The part of a tensor whose initial values are wanted. Each method returns that part."""

    seed: int
    shape: Sequence[int]  # of the whole tensor
    window: tuple[slice, ...]  # a start and a stop for each dimension

    def full(self, value: float) -> Tensor:
        """The same value everywhere."""
        return torch.full([side.stop - side.start for side in self.window], value)

    def normal(self, std: float, rows: int | None = None) -> Tensor:
        """Normal values of mean 0. With `rows`, only that many rows are drawn, and the others are zero."""
        part = self.full(0.0)
        if not std or not part.numel():
            return part
        shape = [self.shape[0] if rows is None else rows, *self.shape[1:]]
        tiled = len(shape) == len(TILE) and math.prod(shape) >= MIN_TILED_SIZE
        tile_shape = TILE if tiled else shape
        starts = [
            range(side.start // step * step, min(side.stop, size), step)
            for side, step, size in zip(self.window, tile_shape, shape, strict=True)
        ]
        generator = torch.Generator()
        for corner in itertools.product(*starts):
            generator.manual_seed(derive_seed(self.seed, *corner) if tiled else self.seed)
            sizes = [min(step, size - start) for start, step, size in zip(corner, tile_shape, shape, strict=True)]
            self._paste(torch.empty(sizes).normal_(0, std, generator=generator), corner, part)
        return part

    def _paste(self, tile: Tensor, corner: Sequence[int], part: Tensor) -> None:
        """Copy what lies in the window of a tile that starts at `corner`."""
        source = []
        target = []
        for side, start, size in zip(self.window, corner, tile.shape, strict=True):
            first = max(side.start, start)
            end = max(min(side.stop, start + size), first)
            source.append(slice(first - start, end - start))
            target.append(slice(first - side.start, end - side.start))
        part[tuple(target)] = tile[tuple(source)]


def constructor_values(subject: str, build: Callable[[], nn.Module], seed: int) -> dict[str, Tensor]:
    """The values that a module's constructor gives its parameters and buffers, when it runs on the CPU with this seed.

    This serves modules without an `init_values` method, such as a plain `nn.Linear`. Every rank builds the whole
    module and keeps its own shard. `subject` names the module in messages.
    """
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), _marking_uninitialized_memory():
        torch.default_generator.manual_seed(seed)
        module = build()
    values = {}
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        owner = module.get_submodule(name.rpartition(".")[0])
        if hasattr(owner, "init_values"):
            continue
        if _has_uninitialized_memory(tensor):
            raise UserError(
                f"{subject}: its constructor leaves {name} uninitialised or NaN. Fill it, as with nn.init.normal_."
            )
        values[name] = tensor.detach()
    return values


@contextlib.contextmanager
def _marking_uninitialized_memory() -> Iterator[None]:
    """In deterministic mode, torch fills the result of `torch.empty` with NaN, or with the largest integer."""
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    settings: Any = torch.utils.deterministic
    was_filling = settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True, warn_only=True)
    settings.fill_uninitialized_memory = True
    try:
        yield
    finally:
        settings.fill_uninitialized_memory = was_filling
        torch.use_deterministic_algorithms(was_deterministic, warn_only=was_warn_only)


def _has_uninitialized_memory(tensor: Tensor) -> bool:
    if tensor.dtype in (torch.int16, torch.int32, torch.int64):
        return bool((tensor == torch.iinfo(tensor.dtype).max).any())
    return bool(tensor.isnan().any())
