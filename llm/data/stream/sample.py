"""`Sample`, a stored row or a sequence on its way to the collator, and how samples are cut and joined."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Sample(NamedTuple):
    """The token ids of a stored row or of a sequence, with its labels and boundaries if it has any."""

    token_ids: np.ndarray
    labels: np.ndarray | None
    boundaries: np.ndarray | None = None
    """The offsets, ascending and above 0, at which another example or an unrelated row starts.

    Neither attention nor a target crosses a boundary, whatever `data.document_masking` says.
    """
    has_delimiters: bool = True
    """Whether an EOS or BOS token separates documents. Within a conversation or a packed example, it does not."""

    def cut(self, start: int, end: int) -> "Sample":
        """Return the tokens from `start` up to `end`, with the boundaries between them."""
        token_ids = self.token_ids[start:end]
        labels = None if self.labels is None else self.labels[start:end]
        boundaries = None
        if self.boundaries is not None:
            offsets = self.boundaries.astype(np.int64) - start
            boundaries = offsets[(offsets > 0) & (offsets < len(token_ids))]
        return Sample(token_ids, labels, boundaries, self.has_delimiters)

    def split_at_boundaries(self) -> list["Sample"]:
        """Return the pieces between the boundaries."""
        if self.boundaries is None:
            return [self]
        offsets = [0, *self.boundaries.tolist(), len(self.token_ids)]
        return [self.cut(start, end) for start, end in itertools.pairwise(offsets)]


def join_samples(samples: Sequence[Sample], mark_boundaries: bool = True) -> Sample:
    """Join one or more samples of a source, and keep their boundaries.

    With `mark_boundaries`, there is also one wherever two samples meet. Leave it out for text that runs on.
    """
    token_ids = np.concatenate([sample.token_ids for sample in samples])
    labels = None
    if any(sample.labels is not None for sample in samples):
        labels = np.concatenate([sample.token_ids if sample.labels is None else sample.labels for sample in samples])

    offsets: set[int] = set()
    start = 0
    for sample in samples:
        if mark_boundaries:
            offsets.add(start)
        if sample.boundaries is not None:
            offsets.update(start + offset for offset in sample.boundaries.tolist())
        start += len(sample.token_ids)
    offsets -= {0, len(token_ids)}
    boundaries = np.array(sorted(offsets), np.int64) if offsets else None
    return Sample(token_ids, labels, boundaries, samples[0].has_delimiters)


def sample_of_examples(token_ids: np.ndarray, labels: np.ndarray, example_starts: np.ndarray) -> Sample:
    """Make the sample of a stored row that has an `example_starts` column."""
    return Sample(token_ids, labels, boundaries=example_starts[1:].astype(np.int64), has_delimiters=False)
