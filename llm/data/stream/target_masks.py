"""open_lm's `target_mask_*` options, which leave tokens out of the loss and may remove some from a sequence."""

import logging

import numpy as np

from llm.config.data import DataConfig
from llm.data.mds import IGNORE_INDEX
from llm.data.stream.sample import Sample, join_samples

log = logging.getLogger("dalsegno")


class TargetMasks:
    """Applies the options to sequences. It is apart from the collator so that `dalsegno batch` needs no torch."""

    def __init__(self, config: DataConfig) -> None:
        self.config = config
        self._warned_of_repeated_separator = False

    def apply(self, sample: Sample) -> Sample:
        """Apply the target masks between each two boundaries, so that an example is scored as it would be alone."""
        if self.config.target_mask_left is None and self.config.target_mask_individual is None:
            return sample
        return join_samples([self._apply_to_example(piece) for piece in sample.split_at_boundaries()])

    def _apply_to_example(self, sample: Sample) -> Sample:
        """Return a sample's token ids and labels with open_lm's `target_mask_*` options applied.

        `squash_mask_left` removes the separator here, before the objective shifts the labels.
        """
        token_ids = sample.token_ids.astype(np.int64)
        labels = token_ids.copy() if sample.labels is None else sample.labels.astype(np.int64)

        separator_id = self.config.target_mask_left
        if separator_id is not None and separator_id in token_ids:
            separator_positions = np.flatnonzero(token_ids == separator_id)
            if len(separator_positions) > 1 and not self._warned_of_repeated_separator:
                self._warned_of_repeated_separator = True
                log.warning(
                    f"A sequence has the separator {separator_id} {len(separator_positions)} times; "
                    "all up to the last is masked."
                )
            labels[: separator_positions[-1] + 1] = IGNORE_INDEX
            if self.config.squash_mask_left:
                token_ids = np.delete(token_ids, separator_positions)
                labels = np.delete(labels, separator_positions)

        masked_id = self.config.target_mask_individual
        if masked_id is not None:
            labels[labels == masked_id] = IGNORE_INDEX
            # Repeats of it at the end of the sequence are padding.
            length = np.flatnonzero(token_ids != masked_id).max(initial=-1) + 1
            token_ids = token_ids[:length]
            labels = labels[:length]
        return Sample(token_ids, labels)
