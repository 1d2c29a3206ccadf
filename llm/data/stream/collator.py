"""Pads and masks sequences, and stacks them into a batch."""

from collections.abc import Sequence

import numpy as np
import torch

from llm.batch import Batch
from llm.config.data import DataConfig
from llm.data.mds import IGNORE_INDEX
from llm.data.stream.sample import Sample
from llm.data.stream.target_masks import TargetMasks
from llm.errors import UserError


class Collator:
    """Makes a batch of sequences. Labels stay aligned with the token ids; the objective shifts them.

    For document masking, a document ends with `eos_id`, or if that is None starts with `bos_id`. A sample's own
    boundaries always start a new document, and the token after one is no target.
    """

    def __init__(
        self, config: DataConfig, seq_len: int, vocab_size: int, eos_id: int | None, bos_id: int | None
    ) -> None:
        if config.document_masking and eos_id is None and bos_id is None:
            raise UserError("data.document_masking needs a token between documents, and the data was made without one.")
        for key in ("target_mask_left", "target_mask_individual"):
            token_id = getattr(config, key) or 0
            if token_id >= vocab_size:
                raise UserError(f"data.{key} is {token_id}, and the model has {vocab_size:,} token ids.")
        self.config = config
        self.seq_len = seq_len
        self.vocab_size = vocab_size
        self.eos_id = eos_id
        self.bos_id = bos_id
        self.target_masks = TargetMasks(config)

    def __call__(self, samples: Sequence[Sample], positions: Sequence[int], urls: Sequence[str]) -> Batch:
        """Collate `samples`, given each one's position in the stream and, for messages, the URL of its split."""
        shape = (len(samples), self.seq_len)
        pad_id = self.config.target_mask_individual or 0
        input_ids = np.full(shape, pad_id, np.int64)
        labels = np.full(shape, IGNORE_INDEX, np.int64)
        lengths = np.zeros(len(samples), np.int64)
        is_boundary = np.zeros(shape, bool)
        for index, sample in enumerate(samples):
            sample = self.target_masks.apply(sample)
            length = len(sample.token_ids)
            input_ids[index, :length] = sample.token_ids
            labels[index, :length] = sample.token_ids if sample.labels is None else sample.labels
            lengths[index] = length
            if sample.boundaries is not None:
                is_boundary[index, sample.boundaries] = True
        labels[is_boundary] = IGNORE_INDEX

        self._check_vocabulary(input_ids, urls)
        self._check_vocabulary(np.where(labels == IGNORE_INDEX, 0, labels), urls)

        batch: Batch = {
            "input_ids": torch.from_numpy(input_ids),
            "labels": torch.from_numpy(labels),
            "lengths": torch.from_numpy(lengths),
            "places": torch.from_numpy(np.array(positions, np.int64)),
            "counts": {"tokens": int(lengths.sum())},
        }
        # A batch without boundaries is computed as if no source had any, so a later stage never changes an earlier one.
        if self.config.document_masking or is_boundary.any():
            starts_document = is_boundary
            if self.config.document_masking:
                has_delimiters = np.array([sample.has_delimiters for sample in samples])
                starts_document = is_boundary | (self._delimited_starts(input_ids) & has_delimiters[:, None])
            document_ids = np.cumsum(starts_document, axis=1)
            documents_per_sequence = document_ids[:, -1] - document_ids[:, 0] + 1
            batch["documents"] = torch.from_numpy(document_ids)
            batch["max_documents"] = int(documents_per_sequence.max())
        return batch

    def _check_vocabulary(self, token_ids: np.ndarray, urls: Sequence[str]) -> None:
        if token_ids.min() >= 0 and token_ids.max() < self.vocab_size:
            return
        sample_index, position = np.argwhere((token_ids < 0) | (token_ids >= self.vocab_size))[0]
        raise UserError(
            f"{urls[sample_index]} holds the token id {token_ids[sample_index, position]}, and the model has "
            f"{self.vocab_size:,} token ids. Check data.tokenizer and model.vocab_size."
        )

    def _delimited_starts(self, input_ids: np.ndarray) -> np.ndarray:
        """Return whether each token starts a document, going by the EOS or BOS token."""
        if self.eos_id is None:
            return input_ids == self.bos_id
        # An EOS token belongs to the document that it ends, so the next one starts one position later.
        starts_document = np.zeros(input_ids.shape, bool)
        starts_document[:, 1:] = input_ids[:, :-1] == self.eos_id
        return starts_document
