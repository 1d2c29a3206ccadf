"""Packs whole examples into rows, best fit, from a pool of bounded size."""

import bisect
import collections

import numpy as np

from llm.data.prepare.records import LabeledExample

POOL_TOKENS = 2**21
MIN_POOL_ROWS = 64  # for long rows, the pool holds this many rows' tokens instead
MAX_POOL_EXAMPLES = 2**16
_MAX_PAIRS_TRIED = 32

Row = list[LabeledExample]


class ExamplePool:
    """The examples that wait for a row.

    When the pool is full, its oldest example opens a row, and the example that fits best is added until none
    fits. The rows depend only on the examples and their order, so a resumed job needs only those that were waiting.
    """

    def __init__(self, seq_len: int) -> None:
        self._seq_len = seq_len
        self._capacity = max(POOL_TOKENS, MIN_POOL_ROWS * seq_len)
        self._examples: collections.OrderedDict[int, LabeledExample] = collections.OrderedDict()  # by arrival
        self._by_length: list[tuple[int, int]] = []  # (length, -arrival), sorted: of equal lengths, the oldest is last
        self._num_tokens = 0
        self._num_arrivals = 0

    def add(self, example: LabeledExample) -> list[Row]:
        """Add an example of at most `seq_len` tokens, and return the rows that had to leave to make room."""
        self._insert(example)
        rows = []
        while self._num_tokens > self._capacity or len(self._examples) > MAX_POOL_EXAMPLES:
            arrival, oldest = next(iter(self._examples.items()))
            rows.append(self._fill_row(first=bisect.bisect_left(self._by_length, (len(oldest.token_ids), -arrival))))
        return rows

    def drain(self) -> list[Row]:
        """Pack all that is left, the longest examples first."""
        rows = []
        while self._by_length:
            rows.append(self._fill_row(first=len(self._by_length) - 1))
        return rows

    def state_dict(self) -> dict[str, bytes]:
        """Return the waiting examples, oldest first. The keys are part of the stored format."""
        examples = self._examples.values()
        return {
            "lengths": np.array([len(example.token_ids) for example in examples], np.int64).tobytes(),
            "tokens": b"".join(example.token_ids.tobytes() for example in examples),
            "labels": b"".join(example.labels.tobytes() for example in examples),
        }

    def load_state_dict(self, state: dict[str, bytes], dtype: np.dtype) -> None:
        token_ids = np.frombuffer(state["tokens"], dtype)
        labels = np.frombuffer(state["labels"], np.int32)
        start = 0
        for length in np.frombuffer(state["lengths"], np.int64).tolist():
            self._insert(LabeledExample(token_ids[start : start + length], labels[start : start + length]))
            start += length

    def _insert(self, example: LabeledExample) -> None:
        self._examples[self._num_arrivals] = example
        bisect.insort(self._by_length, (len(example.token_ids), -self._num_arrivals))
        self._num_tokens += len(example.token_ids)
        self._num_arrivals += 1

    def _fill_row(self, first: int) -> Row:
        """Take a row's examples out of the pool, starting with the one at this index of `_by_length`."""
        row = []
        room = self._seq_len
        index = first
        while index >= 0:
            length, negative_arrival = self._by_length.pop(index)
            row.append(self._examples.pop(-negative_arrival))
            self._num_tokens -= length
            room -= length
            index = self._best_fit(room)
        return row

    def _best_fit(self, room: int) -> int:
        """Return the index of the example to add to a row with this much room, or -1 if none fits.

        It is the longest that fits, unless that would leave a gap that nothing fills, and two others leave less.
        """
        best = self._longest_within(room)
        if best < 0:
            return best
        best_gap = room - self._length(best)
        if best_gap >= self._length(0):
            return best

        shorter = self._longest_within(room // 2)
        for _ in range(_MAX_PAIRS_TRIED):
            if shorter < 0 or best_gap == 0:
                break
            longer = self._longest_within(room - self._length(shorter))
            gap = room - self._length(shorter) - self._length(longer)
            if longer != shorter and gap < best_gap:
                best = longer
                best_gap = gap
            shorter = self._longest_within(self._length(shorter) - 1)
        return best

    def _longest_within(self, length: int) -> int:
        return bisect.bisect_right(self._by_length, (length, 0)) - 1

    def _length(self, index: int) -> int:
        return self._by_length[index][0]
