"""Cuts a split's stored rows into sequences of the model's length."""

import numpy as np

from llm.data.dataset import Split
from llm.data.stream.sample import Sample
from llm.data.stream.shards import ShardReader
from llm.errors import UserError


class SequenceDataset:
    """A split as a map-style data set of sequences of up to `seq_len` tokens.

    A stored row that is longer is cut into equal sequences, or with `random_window` gives one sequence from within it.
    """

    def __init__(self, split: Split, reader: ShardReader, seq_len: int, random_window: bool) -> None:
        self.split = split
        self.reader = reader
        self.seq_len = seq_len
        self.random_window = random_window

        description = split.description or {}
        self.row_length = description.get("seq_len") or len(reader.row(split, 0).token_ids)
        can_be_cut = self.row_length % seq_len == 0 and description.get("kind") != "examples"
        has_room_for_window = random_window and self.row_length > seq_len
        if not (self.row_length == seq_len or can_be_cut or has_room_for_window):
            raise UserError(
                f"{split.store.url} has rows of {self.row_length} tokens, and max_seq_len is {seq_len}. Prepare it "
                f"with --seq-len {seq_len}, or set max_seq_len={self.row_length}. Only packed rows can be cut up, "
                "and only into equal pieces."
            )

        self.sequences_per_row = 1 if random_window else self.row_length // seq_len
        self.num_sequences = split.rows * self.sequences_per_row
        num_stored_tokens = description.get("tokens", split.rows * self.row_length)
        self.num_tokens = min(num_stored_tokens, self.num_sequences * seq_len)  # in one pass, without padding

    @property
    def shard_sizes(self) -> np.ndarray:
        """The number of sequences in each shard."""
        return self.split.shard_rows * self.sequences_per_row

    def get(self, index: int, window_fraction: float = 0.0) -> Sample:
        """Return one sequence. `window_fraction`, in [0, 1), says how far into the row a random window starts."""
        row_index, index_in_row = divmod(index, self.sequences_per_row)
        row = self.reader.row(self.split, row_index)
        token_ids = row.token_ids
        if len(token_ids) > self.row_length:
            raise UserError(
                f"{self.split.store.url} has {len(token_ids)} tokens in row {row_index}, and {self.row_length} in its "
                "first. Rows of another tool must be of one length."
            )

        if self.random_window:
            num_possible_starts = max(len(token_ids) - self.seq_len, 0) + 1
            start = int(window_fraction * num_possible_starts)
        else:
            start = index_in_row * self.seq_len
        return row.cut(start, start + self.seq_len)
