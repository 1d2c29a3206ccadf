"""`Batch`, the dict that passes from the collator, through the objective, to the callbacks."""

from typing import Any, NotRequired, TypedDict, cast

from torch import Tensor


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
    """[B] Each sequence's position in the run's data stream, or its index in the validation set."""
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

    # From the trainer, at the start of the step.
    totals: NotRequired[dict[str, int]]
    """`counts` summed over the global batch. In validation, which needs only sums, the loader copies `counts`."""

    # From `split_batch`.
    last_part: NotRequired[bool]
    """Present only in a microbatch: whether it is the last one of its batch."""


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
