"""Work that needs whole matrices, when ranks hold pieces of them. Each matrix is worked on once, by one rank.

Pieces travel to that rank within its replica, and the result returns the same way. The replicas then add up what
each has done.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from llm.parallel.local import local, offsets
from llm.parallel.mesh import Layout

ROUND = 2**26  # elements that a rank takes on, and that it holds pieces of, between two exchanges


class _Piece(NamedTuple):
    holder: int  # a rank, counted within its replica
    local_rows: slice
    window: tuple[slice, slice]  # within the job's rows
    shape: tuple[int, int]


class _Job(NamedTuple):
    """Neighbouring matrices of one tensor that have the same holders."""

    tensor: int
    shape: tuple[int, int, int]
    pieces: list[_Piece]
    replica: int = 0
    owner: int = 0


class MatrixWork:
    def __init__(self, stacks: list[tuple[Tensor, int]], layout: Layout | None) -> None:
        """Each tensor [N·rows, columns] comes with the rows of one of its matrices."""
        self.layout, self.device = layout, layout.device if layout else stacks[0][0].device
        self.replicas, rank = (layout.mesh["replicate"].size(), layout.ranks.rank) if layout else (1, 0)
        own = [(*offsets(tensor), *local(tensor).shape) for tensor, _ in stacks]
        blocks = layout.ranks.gather(own)[: layout.ranks.world // self.replicas] if layout else [own]
        self.size = len(blocks)
        self.replica, self.place = divmod(rank, self.size)
        jobs = [
            job
            for index, (tensor, rows) in enumerate(stacks)
            for job in _cut(index, tensor.shape[1], rows, [held[index] for held in blocks])
        ]
        self.rounds = self._deal(jobs)

    def _deal(self, jobs: list[_Job]) -> list[list[_Job]]:
        """The dearest first, each to the rank with the least to do. Whole stacks of experts stay where they are."""

        def cost(job: _Job) -> int:
            return _size(job.shape) * min(job.shape[1:])

        load = dict.fromkeys(itertools.product(range(self.replicas), range(self.size)), 0)
        rounds: list[list[_Job]] = [[]]
        taken = dict.fromkeys(load, 0)
        for job in sorted(jobs, key=cost, reverse=True):
            at_home = {piece.holder for piece in job.pieces if _size(piece.shape) == _size(job.shape)}
            rank = min((rank for rank in load if not at_home or rank[1] in at_home), key=load.__getitem__)
            if rounds[-1] and (taken[rank] >= ROUND or sum(taken.values()) >= 4 * ROUND * self.size):
                rounds, taken = [*rounds, []], dict.fromkeys(load, 0)
            load[rank], taken[rank] = load[rank] + cost(job), taken[rank] + _size(job.shape)
            rounds[-1].append(job._replace(replica=rank[0], owner=rank[1]))
        return rounds

    def map(
        self, work: Callable[[Tensor], Tensor], read: Callable[[int, slice], Tensor], dtype: torch.dtype
    ) -> Iterator[tuple[int, slice, Tensor]]:
        """Apply `work` to stacks [N, rows, columns], and yield this rank's pieces of the results.

        A piece is named by its tensor's number and by rows of the local part, for `read` as for the results.
        """
        for jobs in self.rounds:
            done = self._in_replica([job for job in jobs if job.replica == self.replica], work, read, dtype)
            held = [(job.tensor, piece) for job in jobs for piece in job.pieces if piece.holder == self.place]
            results = [done.get((tensor, piece.local_rows.start)) for tensor, piece in held]
            if self.layout and self.replicas > 1:
                flat = torch.zeros(sum(_size(piece.shape) for _, piece in held), dtype=dtype, device=self.device)
                views = _views(flat, [piece for _, piece in held])
                for view, result in zip(views, results, strict=True):
                    if result is not None:
                        view.copy_(result)
                dist.all_reduce(flat, group=self.layout.mesh["replicate"].get_group())
                results = list(views)
            for (tensor, piece), result in zip(held, results, strict=True):
                assert result is not None
                yield tensor, piece.local_rows, result

    def _in_replica(
        self,
        jobs: list[_Job],
        work: Callable[[Tensor], Tensor],
        read: Callable[[int, slice], Tensor],
        dtype: torch.dtype,
    ) -> dict[tuple[int, int], Tensor]:
        mine = {index: job for index, job in enumerate(jobs) if job.owner == self.place}
        # Both by the rank at the other end, and then in the order of the jobs.
        held = sorted(
            ((j.owner, i, p) for i, j in enumerate(jobs) for p in j.pieces if p.holder == self.place), key=_ends
        )
        wanted = sorted(((piece.holder, i, piece) for i, job in mine.items() for piece in job.pieces), key=_ends)

        pieces = [read(jobs[index].tensor, piece.local_rows).to(self.device, dtype) for _, index, piece in held]
        wholes = {i: torch.empty(job.shape, dtype=dtype, device=self.device).flatten(0, 1) for i, job in mine.items()}
        for (_, index, piece), values in zip(wanted, self._exchange(pieces, held, wanted, dtype), strict=True):
            wholes[index][piece.window] = values
        for index, job in mine.items():
            wholes[index] = work(wholes[index].view(job.shape)).flatten(0, 1)
        back = self._exchange([wholes[index][piece.window] for _, index, piece in wanted], wanted, held, dtype)
        return {(jobs[i].tensor, piece.local_rows.start): v for (_, i, piece), v in zip(held, back, strict=True)}

    def _exchange(self, pieces: list[Tensor], going: list, coming: list, dtype: torch.dtype) -> list[Tensor]:
        if self.layout is None or self.size == 1:
            return pieces
        sent, received = [0] * self.size, [0] * self.size
        for sizes, routes in ((sent, going), (received, coming)):
            for rank, _, piece in routes:
                sizes[rank] += _size(piece.shape)
        arrived = torch.empty(sum(received), dtype=dtype, device=self.device)
        outgoing = torch.cat([arrived[:0], *(piece.flatten() for piece in pieces)])
        dist.all_to_all_single(arrived, outgoing, received, sent, group=self.layout.replica_group)
        return _views(arrived, [piece for _, _, piece in coming])


def _cut(tensor: int, columns: int, rows: int, blocks: list[tuple[int, ...]]) -> Iterator[_Job]:
    """`blocks` holds each rank's first row, first column, rows and columns."""
    edges = {edge for top, _, height, _ in blocks if height for edge in (top, top + height)}
    cuts = sorted({edge // rows * rows for edge in edges} | {-(-edge // rows) * rows for edge in edges})
    for first, end in itertools.pairwise(cuts):
        pieces = []
        for holder, (top, left, height, width) in enumerate(blocks):
            start, stop = max(first, top), min(end, top + height)
            if start < stop and width:
                window = slice(start - first, stop - first), slice(left, left + width)
                pieces.append(_Piece(holder, slice(start - top, stop - top), window, (stop - start, width)))
        yield _Job(tensor, ((end - first) // rows, rows, columns), pieces)


def _size(shape: tuple[int, ...]) -> int:
    return torch.Size(shape).numel()


def _ends(route: tuple[int, int, _Piece]) -> tuple[int, int]:
    return route[:2]


def _views(flat: Tensor, pieces: list[_Piece]) -> list[Tensor]:
    parts = flat.split([_size(piece.shape) for piece in pieces]) if pieces else ()
    return [part.view(piece.shape) for part, piece in zip(parts, pieces, strict=True)]
