"""Applying a function to whole matrices of which each rank holds only a shard, as Muon's orthogonalisation needs.

Each matrix is processed once, by one rank: its owner. An all-to-all within the owner's replica of the model brings it
the pieces, and another returns the result. An all-reduce then shares the results among the replicas. To bound memory
this happens in rounds. In a round, a rank processes all its matrices of one shape as one batch.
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

MAX_ROUND_ELEMENTS = 2**26  # the most that a rank processes in one round, unless a single matrix is larger

BatchFunction = Callable[[Tensor], Tensor]
Read = Callable[[int, slice], Tensor]
Write = Callable[[int, slice, Tensor], None]


class ShardBounds(NamedTuple):
    """Where one rank's shard lies in a 2-D tensor."""

    first_row: int
    first_column: int
    rows: int
    columns: int


class _Worker(NamedTuple):
    """A rank, named by its replica of the model and its place in that replica."""

    replica: int
    rank_in_replica: int


class _Piece(NamedTuple):
    """The part of a job that one rank holds."""

    tensor_index: int
    holder: int  # a rank, counted within its replica
    local_rows: slice  # where the piece lies in the holder's shard
    slices: tuple[slice, slice]  # where it lies in the job's stacked matrices
    shape: tuple[int, int]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def key(self) -> tuple[int, int]:
        """Tells apart the pieces of one holder."""
        return self.tensor_index, self.local_rows.start


class _Job(NamedTuple):
    """Neighbouring matrices of one tensor that have the same holders, and so go to one owner together."""

    num_matrices: int
    matrix_shape: tuple[int, int]
    pieces: list[_Piece]
    owner: _Worker = _Worker(0, 0)  # set by `_schedule`

    @property
    def numel(self) -> int:
        return self.num_matrices * math.prod(self.matrix_shape)

    @property
    def cost(self) -> int:
        """Proportional to the FLOPs of the matrices' Gram matrices."""
        return self.numel * min(self.matrix_shape)


class _Transfer(NamedTuple):
    """A piece on its way to or from another rank of the replica."""

    peer: int
    job_index: int
    piece: _Piece


class ShardedMatrixMap:
    """A fixed plan for applying a function to every matrix of some sharded or replicated tensors."""

    def __init__(self, stacks: list[tuple[Tensor, int]], parallel_dims: ParallelDims | None) -> None:
        """Each tensor [N·rows, columns] is a stack of N matrices, and comes with the rows of one of them."""
        self.parallel_dims = parallel_dims
        local_bounds = [ShardBounds(*shard_offsets(tensor), *local_shard(tensor).shape) for tensor, _ in stacks]
        if parallel_dims is None:
            self.device = stacks[0][0].device
            self.num_replicas = 1
            self.worker = _Worker(0, 0)
            self.replica_size = 1
            bounds_by_rank = [local_bounds]
        else:
            group = parallel_dims.replica_group
            self.device = parallel_dims.device
            self.num_replicas = parallel_dims.dp_replicate_size
            self.worker = _Worker(parallel_dims.dp_replicate_mesh.get_local_rank(), group.rank())
            self.replica_size = group.size()
            # Every replica is sharded like the first.
            bounds_by_rank = parallel_dims.ranks.all_gather(local_bounds)[: self.replica_size]

        jobs: list[_Job] = []
        for index, (tensor, rows) in enumerate(stacks):
            shards = [ShardBounds(*bounds[index]) for bounds in bounds_by_rank]
            jobs.extend(_cut_into_jobs(index, rows, tensor.shape[1], shards))
        self.rounds = _schedule(jobs, self.num_replicas, self.replica_size)

    def apply(self, function: BatchFunction, read: Read, write: Write, dtype: torch.dtype) -> None:
        """Call `function` on batches [N, rows, columns], and `write` with each of this rank's pieces of the results.

        `read` and `write` name a piece by its tensor's index and by rows of the local shard.
        """
        for jobs in self.rounds:
            self._run_round(jobs, function, read, write, dtype)

    def _run_round(
        self, jobs: list[_Job], function: BatchFunction, read: Read, write: Write, dtype: torch.dtype
    ) -> None:
        replica_jobs = [job for job in jobs if job.owner.replica == self.worker.replica]
        results = self._run_in_replica(replica_jobs, function, read, dtype)
        local_pieces = [piece for job in jobs for piece in job.pieces if piece.holder == self.worker.rank_in_replica]
        if self.parallel_dims is not None and self.num_replicas > 1:
            # Each replica fills in its own results and leaves zeros for the others', so the sum has them all.
            flat = torch.zeros(sum(piece.numel for piece in local_pieces), dtype=dtype, device=self.device)
            views = {piece.key: view for piece, view in zip(local_pieces, _views(flat, local_pieces), strict=True)}
            _copy_all([views[key] for key in results], list(results.values()))
            results = views
            dist.all_reduce(flat, group=self.parallel_dims.dp_replicate_mesh.get_group())
        for piece in local_pieces:
            write(piece.tensor_index, piece.local_rows, results[piece.key])

    def _run_in_replica(
        self, jobs: list[_Job], function: BatchFunction, read: Read, dtype: torch.dtype
    ) -> dict[tuple[int, int], Tensor]:
        """Run this replica's jobs of a round, and return this rank's pieces of the results by their keys."""
        rank = self.worker.rank_in_replica
        owned_jobs = {index: job for index, job in enumerate(jobs) if job.owner == self.worker}
        to_owners = []
        from_holders = []
        for index, job in enumerate(jobs):
            for piece in job.pieces:
                if piece.holder == rank:
                    to_owners.append(_Transfer(job.owner.rank_in_replica, index, piece))
                if index in owned_jobs:
                    from_holders.append(_Transfer(piece.holder, index, piece))
        to_owners.sort(key=lambda transfer: (transfer.peer, transfer.job_index))
        from_holders.sort(key=lambda transfer: (transfer.peer, transfer.job_index))

        batches = _Batches(owned_jobs, dtype, self.device)
        values = [read(piece.tensor_index, piece.local_rows).to(self.device, dtype) for _, _, piece in to_owners]
        values = self._all_to_all(values, to_owners, from_holders, dtype)
        _copy_all(batches.views(from_holders), values)
        del values  # before the function runs, which is the peak of memory
        batches.map(function)
        results = self._all_to_all(batches.views(from_holders), from_holders, to_owners, dtype)
        return {transfer.piece.key: result for transfer, result in zip(to_owners, results, strict=True)}

    def _all_to_all(
        self, values: list[Tensor], sends: list[_Transfer], receives: list[_Transfer], dtype: torch.dtype
    ) -> list[Tensor]:
        """Send one tensor for each of `sends`, and return one for each of `receives`."""
        if self.parallel_dims is None or self.replica_size == 1:
            return values
        send_sizes = self._elements_by_peer(sends)
        receive_sizes = self._elements_by_peer(receives)
        outgoing = torch.empty(sum(send_sizes), dtype=dtype, device=self.device)
        _copy_all(_views(outgoing, [transfer.piece for transfer in sends]), values)
        incoming = torch.empty(sum(receive_sizes), dtype=dtype, device=self.device)
        dist.all_to_all_single(incoming, outgoing, receive_sizes, send_sizes, group=self.parallel_dims.replica_group)
        return _views(incoming, [transfer.piece for transfer in receives])

    def _elements_by_peer(self, transfers: list[_Transfer]) -> list[int]:
        elements = [0] * self.replica_size
        for transfer in transfers:
            elements[transfer.peer] += transfer.piece.numel
        return elements


class _Batches:
    """Buffers for the matrices of some jobs: one tensor [N, rows, columns] for each shape of matrix."""

    def __init__(self, jobs: dict[int, _Job], dtype: torch.dtype, device: torch.device) -> None:
        self._jobs = jobs
        self._job_slices: dict[int, slice] = {}  # which matrices of its batch are each job's
        batch_sizes: dict[tuple[int, int], int] = defaultdict(int)
        for index, job in jobs.items():
            start = batch_sizes[job.matrix_shape]
            self._job_slices[index] = slice(start, start + job.num_matrices)
            batch_sizes[job.matrix_shape] += job.num_matrices
        self._batches = {
            shape: torch.empty(size, *shape, dtype=dtype, device=device) for shape, size in batch_sizes.items()
        }

    def map(self, function: BatchFunction) -> None:
        for shape in self._batches:
            self._batches[shape] = function(self._batches[shape]).contiguous()

    def views(self, transfers: list[_Transfer]) -> list[Tensor]:
        """A view of each transfer's piece."""
        views = []
        for transfer in transfers:
            batch = self._batches[self._jobs[transfer.job_index].matrix_shape]
            stacked = batch[self._job_slices[transfer.job_index]].flatten(0, 1)
            views.append(stacked[transfer.piece.slices])
        return views


def _cut_into_jobs(tensor_index: int, rows: int, columns: int, shards: list[ShardBounds]) -> Iterator[_Job]:
    """Cut a stack of matrices [rows, columns] between matrices, wherever the holders change or a round is full."""
    cuts = set()
    for shard in shards:
        if shard.rows == 0:
            continue
        for edge in (shard.first_row, shard.first_row + shard.rows):
            cuts.add(edge // rows * rows)
            cuts.add(math.ceil(edge / rows) * rows)

    max_job_rows = max(MAX_ROUND_ELEMENTS // (rows * columns), 1) * rows
    for cut, next_cut in itertools.pairwise(sorted(cuts)):
        for start in range(cut, next_cut, max_job_rows):
            stop = min(start + max_job_rows, next_cut)
            pieces = list(_pieces(tensor_index, start, stop, shards))
            yield _Job((stop - start) // rows, (rows, columns), pieces)


def _pieces(tensor_index: int, job_start: int, job_stop: int, shards: list[ShardBounds]) -> Iterator[_Piece]:
    """Where each rank's shard overlaps the rows of a job."""
    for holder, shard in enumerate(shards):
        start = max(job_start, shard.first_row)
        stop = min(job_stop, shard.first_row + shard.rows)
        if start >= stop or shard.columns == 0:
            continue
        local_rows = slice(start - shard.first_row, stop - shard.first_row)
        job_rows = slice(start - job_start, stop - job_start)
        job_columns = slice(shard.first_column, shard.first_column + shard.columns)
        yield _Piece(tensor_index, holder, local_rows, (job_rows, job_columns), (stop - start, shard.columns))


def _schedule(jobs: list[_Job], num_replicas: int, replica_size: int) -> list[list[_Job]]:
    """Give each job an owner, and return the jobs of each round.

    The costliest job goes first, to the rank with the least work. A job that one rank holds whole stays there.
    """
    workers = [_Worker(replica, rank) for replica in range(num_replicas) for rank in range(replica_size)]
    load = dict.fromkeys(workers, 0)
    current_round = dict.fromkeys(workers, 0)
    rounds: dict[int, list[_Job]] = defaultdict(list)
    worker_elements: dict[tuple[int, _Worker], int] = defaultdict(int)
    round_elements: dict[int, int] = defaultdict(int)

    def fits(job: _Job, worker: _Worker, round_index: int) -> bool:
        taken = worker_elements[round_index, worker]
        if taken and taken + job.numel > MAX_ROUND_ELEMENTS:
            return False
        # A rank also receives its pieces of what the other replicas have done.
        return round_elements[round_index] < 4 * MAX_ROUND_ELEMENTS * replica_size

    for job in sorted(jobs, key=lambda job: (job.cost, job.num_matrices, job.matrix_shape), reverse=True):
        candidates = workers
        whole_holders = {piece.holder for piece in job.pieces if piece.numel == job.numel}
        if whole_holders:
            candidates = [worker for worker in workers if worker.rank_in_replica in whole_holders]
        owner = min(candidates, key=lambda worker: load[worker])
        while not fits(job, owner, current_round[owner]):
            current_round[owner] += 1
        round_index = current_round[owner]
        load[owner] += job.cost
        worker_elements[round_index, owner] += job.numel
        round_elements[round_index] += job.numel
        rounds[round_index].append(job._replace(owner=owner))
    return list(rounds.values())


def _views(flat: Tensor, pieces: list[_Piece]) -> list[Tensor]:
    """Divide a flat buffer among the pieces, each in its shape."""
    if not pieces:
        return []
    parts = flat.split([piece.numel for piece in pieces])
    return [part.view(piece.shape) for part, piece in zip(parts, pieces, strict=True)]


def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source to its target. On a GPU, one kernel copies many contiguous tensors."""
    if targets:
        torch._foreach_copy_(targets, sources)
