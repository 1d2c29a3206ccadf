"""How a global batch is divided among the data-parallel ranks, and each rank's share into microbatches."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class BatchShares:
    """The ranks' shares of a global batch, which differ by at most one sequence.

    Where they differ, each rank's share is filled up with empty sequences, to the same number of whole microbatches.
    """

    global_batch_size: int
    data_parallel_size: int

    @property
    def are_equal(self) -> bool:
        return self.global_batch_size % self.data_parallel_size == 0

    @property
    def largest(self) -> int:
        return math.ceil(self.global_batch_size / self.data_parallel_size)

    def of_rank(self, data_parallel_rank: int) -> slice:
        """A rank's sequences within the global batch. The first ranks take the remainder."""
        size, remainder = divmod(self.global_batch_size, self.data_parallel_size)
        start = data_parallel_rank * size + min(data_parallel_rank, remainder)
        has_one_more = data_parallel_rank < remainder
        return slice(start, start + size + has_one_more)

    def microbatch_size(self, limit: int) -> int:
        """The size to use, if `limit` is the most that is allowed.

        For unequal shares it is the smallest that needs no more microbatches than `limit`, and so the least padding.
        """
        if self.are_equal:
            return min(limit, self.largest)
        num_microbatches = math.ceil(self.largest / limit)
        return math.ceil(self.largest / num_microbatches)

    def microbatch_choices(self) -> list[int]:
        """The sizes that give all microbatches one shape without needless padding, from the largest down."""
        sizes = range(self.largest, 0, -1)
        if self.are_equal:
            return [size for size in sizes if self.largest % size == 0]
        return [size for size in sizes if self.microbatch_size(size) == size]

    def padded_size(self, microbatch_size: int) -> int:
        """The sequences that each rank runs in a step, with the empty ones."""
        if self.are_equal:
            return self.largest
        return math.ceil(self.largest / microbatch_size) * microbatch_size

    def padding_fraction(self, microbatch_size: int) -> float:
        """The part of all ranks' sequences that is empty."""
        return 1 - self.global_batch_size / (self.padded_size(microbatch_size) * self.data_parallel_size)
