"""`Batch`, the dict that passes from the collator, through the objective, to the callbacks."""

from typing import Any, NotRequired, TypedDict, cast

import torch
from torch import Tensor

_IGNORE_INDEX = -100
# What an empty sequence has in place of the values that would make it count.
_EMPTY_VALUES = {"lengths": 0, "places": -1, "labels": _IGNORE_INDEX, "targets": _IGNORE_INDEX, "ahead": _IGNORE_INDEX}


class Batch(TypedDict):
    """One rank's share of a global batch, or one microbatch of that. B is its number of sequences, L their length.

    Every tensor has one entry for each sequence, and is split into microbatches. Every other value stays on the host
    and describes the rank's whole batch, in a microbatch too. Users' callbacks index these keys, so they keep their
    names.
    """

    # From the collator.
    input_ids: Tensor
    """[B, L] token ids."""
    labels: Tensor
    """[B, L] token ids, aligned with `input_ids` and not shifted. A label of -100 is not scored."""
    lengths: Tensor
    """[B] The number of tokens in each sequence. Padding follows them."""
    places: Tensor
    """[B] Each sequence's position in the run's data stream, or its index in the validation set. -1 if it is empty."""
    documents: NotRequired[Tensor]
    """[B, L] With document masking or packed examples: the number of each token's document within its sequence."""
    max_documents: NotRequired[int]
    """With `documents`: the most documents in any sequence."""
    counts: dict[str, int]
    """Counts over this rank's batch.

    The collator gives `tokens`, and the training loader `tokens/<source>`. The objective adds `targets`, and for
    each further prediction head `targets/<head>`.
    """

    # From the loader.
    span: NotRequired[tuple[int, int]]
    """In training: the positions [start, end) of the data stream that the global batch covers."""
    sources: NotRequired[Tensor]
    """[B] In training on several sources: the index of each sequence's source, in the order of `data.sources`."""
    validation: NotRequired[bool]
    """Present only in a validation batch."""

    # From the objective's `prepare`, on the host.
    targets: NotRequired[Tensor]
    """[B, L] The token id to predict at each position, or -100. Every objective adds it."""
    ahead: NotRequired[Tensor]
    """[B, heads, L] In next-token and multi-token prediction: each prediction head's targets."""
    noised: NotRequired[Tensor]
    """[B, L] In flow matching: the model's input, with some tokens replaced by noise."""
    time: NotRequired[Tensor]
    """[B] In flow matching: each sequence's time, from 0 (all noise) to 1 (no noise)."""
    padded: NotRequired[bool]
    """In flow matching: whether any sequence has padding."""

    # From `add_empty_sequences`, only where the ranks do not divide the global batch.
    num_empty: NotRequired[int]
    """How many sequences at the end of this rank's batch only fill it up. They have no tokens and no targets."""
    padded_global_size: NotRequired[int]
    """The sequences of all data-parallel ranks, with the empty ones."""

    # From the trainer, at the start of the step.
    totals: NotRequired[dict[str, int]]
    """`counts` summed over the global batch. In validation, which needs only sums, the loader copies `counts`."""

    # From `split_batch`.
    last_part: NotRequired[bool]
    """Present only in a microbatch: whether it is the last one of its batch."""


def add_empty_sequences(batch: Batch, size: int, data_parallel_size: int) -> Batch:
    """Fill a prepared batch up to `size` sequences, with ones that count for nothing.

    They are otherwise copies of the last sequence, so that any tensor of a user's objective has valid values in them.
    """
    num_real = len(batch["input_ids"])
    indices = torch.arange(size).clamp(max=num_real - 1)
    filled: dict[str, Any] = {}
    for key, value in batch.items():
        filled[key] = value[indices] if isinstance(value, Tensor) else value
        if key in _EMPTY_VALUES:
            filled[key][num_real:] = _EMPTY_VALUES[key]
    if "padded" in batch and size > num_real:
        filled["padded"] = True
    filled["num_empty"] = size - num_real
    filled["padded_global_size"] = size * data_parallel_size
    return cast(Batch, filled)


def split_batch(batch: Batch, microbatch_size: int) -> list[Batch]:
    """Split a rank's batch into microbatches of this many sequences."""
    batch_size = len(batch["input_ids"])
    microbatches = []
    for start in range(0, batch_size, microbatch_size):
        end = start + microbatch_size
        microbatch: dict[str, Any] = {}
        for key, value in batch.items():
            microbatch[key] = value[start:end] if isinstance(value, Tensor) else value
        microbatch["last_part"] = end >= batch_size
        microbatches.append(cast(Batch, microbatch))
    return microbatches
