"""From stored rows to the rows that the model sees, and from those to a batch."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from llm.config.data import DataConfig
from llm.data.dataset import Split
from llm.data.encoding import IGNORE
from llm.data.shards import Row, ShardReader
from llm.errors import UserError

log = logging.getLogger("dalsegno")
EMPTY: Row = np.empty(0, np.int64), None


class Rows:
    """A split's rows at the model's length: each stored row whole, cut into equal pieces, or through a window."""

    def __init__(self, split: Split, reader: ShardReader, length: int, window: bool) -> None:
        self.split, self.reader, self.length, self.window = split, reader, length, window
        about = split.description or {}
        self.stored_length = about.get("seq_len") or len(reader.row(split, 0)[0])
        self.pieces = 1 if window else self.stored_length // length
        splits_evenly = self.stored_length % length == 0 and about.get("kind") != "examples"
        if self.stored_length != length and not (splits_evenly or (window and self.stored_length > length)):
            raise UserError(
                f"{split.store.url} has rows of {self.stored_length} tokens, and max_seq_len is {length}. Prepare it "
                f"with --seq-len {length}, or set max_seq_len={self.stored_length}. Only packed rows can be cut up, "
                "and only into equal pieces."
            )
        self.count = split.rows * self.pieces
        self.tokens = min(about.get("tokens", split.rows * self.stored_length), self.count * length)

    @property
    def shard_sizes(self) -> np.ndarray:
        return np.array([shard["samples"] * self.pieces for shard in self.split.shards], np.int64)

    def get(self, number: int, shift: float = 0.0) -> Row:
        """`shift`, from 0 up to 1, places the window."""
        ids, labels = self.reader.row(self.split, number // self.pieces)
        if len(ids) > self.stored_length:
            found = f"{len(ids)} tokens in row {number // self.pieces}, and {self.stored_length} in its first"
            raise UserError(f"{self.split.store.url} has {found}. Rows of another tool must be of one length.")
        start = int(shift * (max(len(ids) - self.length, 0) + 1)) if self.window else number % self.pieces * self.length
        part = slice(start, start + self.length)
        return ids[part], None if labels is None else labels[part]


class Collator:
    def __init__(
        self, config: DataConfig, length: int, vocab_size: int, eos_id: int | None, bos_id: int | None
    ) -> None:
        """Documents end with `eos_id`, or failing that start with `bos_id`."""
        self.config, self.length, self.vocab_size, self.eos_id, self.bos_id = config, length, vocab_size, eos_id, bos_id
        self._warned = False
        if config.document_masking and eos_id is None and bos_id is None:
            raise UserError("data.document_masking needs a token between documents, and the data was made without one.")
        for key in ("target_mask_left", "target_mask_individual"):
            if (getattr(config, key) or 0) >= vocab_size:
                raise UserError(f"data.{key} is {getattr(config, key)}, and the model has {vocab_size:,} ids.")

    def __call__(self, rows: Sequence[Row], places: Sequence[int], origins: Sequence[str]) -> dict[str, Any]:
        inputs = np.full((len(rows), self.length), self.config.target_mask_individual or 0, np.int64)
        targets, lengths = np.full_like(inputs, IGNORE), np.zeros(len(rows), np.int64)
        for index, row in enumerate(rows):
            ids, labels = self._masked(row[0].astype(np.int64), (row[0] if row[1] is None else row[1]).astype(np.int64))
            inputs[index, : len(ids)], targets[index, : len(ids)], lengths[index] = ids, labels, len(ids)
        for values in (inputs, np.where(targets == IGNORE, 0, targets)):
            if values.min() < 0 or values.max() >= self.vocab_size:
                at = tuple(np.argwhere((values < 0) | (values >= self.vocab_size))[0])
                found = f"{origins[at[0]]} holds the id {values[at]}, and the model has {self.vocab_size:,} ids"
                raise UserError(f"{found}. Check data.tokenizer and model.vocab_size.")
        arrays = {"input_ids": inputs, "labels": targets, "lengths": lengths, "places": np.array(places, np.int64)}
        if self.config.document_masking:
            marks = inputs == (self.bos_id if self.eos_id is None else self.eos_id)
            arrays["documents"] = marks.cumsum(axis=1) - (0 if self.eos_id is None else marks)
        batch: dict[str, Any] = {key: torch.from_numpy(value) for key, value in arrays.items()}
        if self.config.document_masking:
            batch["max_documents"] = int((arrays["documents"][:, -1] - arrays["documents"][:, 0]).max()) + 1
        return {**batch, "counts": {"tokens": int(lengths.sum())}}

    def _masked(self, ids: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """open_lm's target masks. The separator leaves the row before it is split into inputs and targets."""
        separator, single = self.config.target_mask_left, self.config.target_mask_individual
        if separator is not None and len(found := np.flatnonzero(ids == separator)):
            if len(found) > 1 and not self._warned:
                self._warned = True
                log.warning(f"A row has the separator {separator} {len(found)} times; all up to the last is masked.")
            labels[: found[-1] + 1] = IGNORE
            if self.config.squash_mask_left:
                ids, labels = np.delete(ids, found), np.delete(labels, found)
        if single is not None:
            labels[labels == single] = IGNORE
            end = np.flatnonzero(ids != single).max(initial=-1) + 1  # a run of it at the end is padding
            ids, labels = ids[:end], labels[:end]
        return ids, labels
