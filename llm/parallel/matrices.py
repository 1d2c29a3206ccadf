"""Work that needs whole matrices, when ranks hold pieces of them. Each matrix is worked on once, by one rank.

Pieces travel to that rank within its replica, and the result returns the same way. The replicas then add up what
each has done. To bound memory this happens in rounds. In a round, a rank works on all its matrices of one shape as
one batch.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from llm.parallel.mesh import ParallelDims
from llm.parallel.shards import local_shard, shard_offsets

MAX_ROUND_ELEMENTS = 2**26  # the most elements that a rank works on in one round, unless a single matrix is larger

Work = Callable[[Tensor], Tensor]
Read = Callable[[int, slice], Tensor]
Write = Callable[[int, slice, Tensor], None]


class _Piece(NamedTuple):
    """The part of a job that one rank holds."""

    tensor: int
    holder: int  # a rank, counted within its replica
    local_rows: slice
    window: tuple[slice, slice]  # within the job's rows
    shape: tuple[int, int]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def key(self) -> tuple[int, int]:
        """Tells apart the pieces of one holder."""
        return self.tensor, self.local_rows.start


class _Job(NamedTuple):
    """Neighbouring matrices of one tensor that have the same holders."""

    shape: tuple[int, int, int]  # matrices, rows, columns
    pieces: list[_Piece]
    replica: int = 0
    owner: int = 0  # the rank within that replica that does the work

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def cost(self) -> int:
        return self.size * min(self.shape[1:])


class _Route(NamedTuple):
    """A piece on its way to or from another rank."""

    peer: int
    job: int
    piece: _Piece


class ShardedMatrixMap:
    """A fixed plan for applying a function to every matrix of some sharded or replicated tensors."""

    def __init__(self, stacks: list[tuple[Tensor, int]], parallel_dims: ParallelDims | None) -> None:
        """Each tensor [N·rows, columns] comes with the rows of one of its matrices."""
        self.parallel_dims = parallel_dims
        self.device = parallel_dims.device if parallel_dims else stacks[0][0].device
        self.replicas = parallel_dims.mesh["replicate"].size() if parallel_dims else 1
        own = [(*shard_offsets(tensor), *local_shard(tensor).shape) for tensor, _ in stacks]
        blocks = (
            parallel_dims.ranks.all_gather(own)[: parallel_dims.ranks.world_size // self.replicas]
            if parallel_dims
            else [own]
        )
        self.size = len(blocks)
        self.replica, self.place = divmod(parallel_dims.ranks.rank if parallel_dims else 0, self.size)
        jobs: list[_Job] = []
        for index, (tensor, rows) in enumerate(stacks):
            jobs.extend(_cut(index, tensor.shape[1], rows, [held[index] for held in blocks]))
        self.rounds = self._schedule(jobs)

    def _schedule(self, jobs: list[_Job]) -> list[list[_Job]]:
        """Give the costliest job first to the rank with the least work. A job that one rank holds whole stays there."""
        load = dict.fromkeys(itertools.product(range(self.replicas), range(self.size)), 0)
        current_round = dict.fromkeys(load, 0)
        rounds: dict[int, list[_Job]] = defaultdict(list)
        rank_elements: dict[tuple[int, tuple[int, int]], int] = defaultdict(int)
        round_elements: dict[int, int] = defaultdict(int)

        def fits(job: _Job, rank: tuple[int, int], number: int) -> bool:
            taken = rank_elements[number, rank]
            if taken and taken + job.size > MAX_ROUND_ELEMENTS:
                return False
            # A rank also receives its pieces of what the other replicas have done.
            return round_elements[number] < 4 * MAX_ROUND_ELEMENTS * self.size

        for job in sorted(jobs, key=lambda job: (job.cost, job.shape), reverse=True):
            whole_at = {piece.holder for piece in job.pieces if piece.size == job.size}
            rank = min((rank for rank in load if not whole_at or rank[1] in whole_at), key=load.__getitem__)
            while not fits(job, rank, current_round[rank]):
                current_round[rank] += 1
            number = current_round[rank]
            load[rank] += job.cost
            rank_elements[number, rank] += job.size
            round_elements[number] += job.size
            rounds[number].append(job._replace(replica=rank[0], owner=rank[1]))
        return list(rounds.values())

    def apply(self, work: Work, read: Read, write: Write, dtype: torch.dtype) -> None:
        """Call `work` on batches [N, rows, columns], and `write` with each of this rank's pieces of the results.

        `read` and `write` name a piece by its tensor's number and by rows of the local part.
        """
        for jobs in self.rounds:
            self._run_round(jobs, work, read, write, dtype)

    def _run_round(self, jobs: list[_Job], work: Work, read: Read, write: Write, dtype: torch.dtype) -> None:
        results = self._run_in_replica([job for job in jobs if job.replica == self.replica], work, read, dtype)
        held = [piece for job in jobs for piece in job.pieces if piece.holder == self.place]
        if self.parallel_dims and self.replicas > 1:
            flat = torch.zeros(sum(piece.size for piece in held), dtype=dtype, device=self.device)
            views = {piece.key: view for piece, view in zip(held, _views(flat, held), strict=True)}
            _copy([views[key] for key in results], list(results.values()))
            results = views
            dist.all_reduce(flat, group=self.parallel_dims.mesh["replicate"].get_group())
        for piece in held:
            write(piece.tensor, piece.local_rows, results[piece.key])

    def _run_in_replica(
        self, jobs: list[_Job], work: Work, read: Read, dtype: torch.dtype
    ) -> dict[tuple[int, int], Tensor]:
        """This rank's pieces of the results, by their keys."""
        owned = {index: job for index, job in enumerate(jobs) if job.owner == self.place}
        held = [
            _Route(job.owner, index, piece)
            for index, job in enumerate(jobs)
            for piece in job.pieces
            if piece.holder == self.place
        ]
        needed = [_Route(piece.holder, index, piece) for index, job in owned.items() for piece in job.pieces]
        held.sort(key=lambda route: (route.peer, route.job))
        needed.sort(key=lambda route: (route.peer, route.job))

        batches = _Batches(owned, dtype, self.device)
        pieces = [read(route.piece.tensor, route.piece.local_rows).to(self.device, dtype) for route in held]
        pieces = self._exchange(pieces, held, needed, dtype)
        _copy(batches.windows(needed), pieces)
        del pieces  # before the work, which is the peak
        batches.map(work)
        results = self._exchange(batches.windows(needed), needed, held, dtype)
        return {route.piece.key: result for route, result in zip(held, results, strict=True)}

    def _exchange(
        self, pieces: list[Tensor], going: list[_Route], coming: list[_Route], dtype: torch.dtype
    ) -> list[Tensor]:
        if self.parallel_dims is None or self.size == 1:
            return pieces
        sent = self._elements_by_peer(going)
        received = self._elements_by_peer(coming)
        outgoing = torch.empty(sum(sent), dtype=dtype, device=self.device)
        _copy(_views(outgoing, [route.piece for route in going]), pieces)
        arrived = torch.empty(sum(received), dtype=dtype, device=self.device)
        dist.all_to_all_single(arrived, outgoing, received, sent, group=self.parallel_dims.replica_group)
        return _views(arrived, [route.piece for route in coming])

    def _elements_by_peer(self, routes: list[_Route]) -> list[int]:
        elements = [0] * self.size
        for route in routes:
            elements[route.peer] += route.piece.size
        return elements


class _Batches:
    """Room for the matrices of some jobs: one tensor [N, rows, columns] for each shape."""

    def __init__(self, jobs: dict[int, _Job], dtype: torch.dtype, device: torch.device) -> None:
        counts: dict[tuple[int, int], int] = defaultdict(int)
        self._places = {}
        for index, job in jobs.items():
            count, shape = job.shape[0], job.shape[1:]
            self._places[index] = shape, slice(counts[shape], counts[shape] + count)
            counts[shape] += count
        self._tensors = {
            shape: torch.empty(count, *shape, dtype=dtype, device=device) for shape, count in counts.items()
        }

    def map(self, work: Work) -> None:
        for shape in self._tensors:
            self._tensors[shape] = work(self._tensors[shape]).contiguous()

    def windows(self, routes: list[_Route]) -> list[Tensor]:
        """A view of each route's piece."""
        views = []
        for route in routes:
            shape, matrices = self._places[route.job]
            views.append(self._tensors[shape][matrices].flatten(0, 1)[route.piece.window])
        return views


def _cut(tensor: int, columns: int, rows: int, blocks: list[tuple[int, ...]]) -> Iterator[_Job]:
    """Cut a stack of matrices into jobs. `blocks` holds each rank's first row, first column, rows and columns."""
    edges = {edge for top, _, height, _ in blocks if height for edge in (top, top + height)}
    cuts = {edge // rows * rows for edge in edges} | {math.ceil(edge / rows) * rows for edge in edges}
    most_rows = max(MAX_ROUND_ELEMENTS // (rows * columns), 1) * rows
    for first, end in itertools.pairwise(sorted(cuts)):
        for start in range(first, end, most_rows):
            stop = min(start + most_rows, end)
            yield _Job(((stop - start) // rows, rows, columns), list(_pieces(tensor, start, stop, blocks)))


def _pieces(tensor: int, first: int, end: int, blocks: list[tuple[int, ...]]) -> Iterator[_Piece]:
    for holder, (top, left, height, width) in enumerate(blocks):
        start = max(first, top)
        stop = min(end, top + height)
        if start < stop and width:
            window = slice(start - first, stop - first), slice(left, left + width)
            yield _Piece(tensor, holder, slice(start - top, stop - top), window, (stop - start, width))


def _views(flat: Tensor, pieces: list[_Piece]) -> list[Tensor]:
    parts = flat.split([piece.size for piece in pieces]) if pieces else ()
    return [part.view(piece.shape) for part, piece in zip(parts, pieces, strict=True)]


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """On a GPU, contiguous tensors are copied many to a launch."""
    if targets:
        torch._foreach_copy_(targets, sources)
