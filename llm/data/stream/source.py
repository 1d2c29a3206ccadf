"""`Source`: a split whose stored rows are cut or joined into sequences of any length."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple, Protocol

from llm.config.data import DataConfig
from llm.data.dataset import Split
from llm.data.stream.ranges import Span
from llm.data.stream.sample import Sample, join_samples
from llm.errors import UserError
from llm.schedule import Stage, StepSize


class RowReader(Protocol):
    """What a `Source` needs of `ShardReader`."""

    def row(self, split: Split, index: int) -> Sample: ...


class RowPiece(NamedTuple):
    """The tokens [start, end) of a stored row. A short row may end before `end`."""

    row: int
    start: int
    end: int


class Source:
    """One data set of the mixture, or a validation set.

    Text is cut and joined anywhere. Examples, such as conversations, are joined only as whole rows, and padded.
    With `random_window`, a row that is longer than a sequence gives one sequence from within it.
    """

    def __init__(self, split: Split, reader: RowReader, config: DataConfig) -> None:
        self.split = split
        self.reader = reader
        self.config = config

        self.num_shards = split.num_shards
        self.num_rows = split.rows
        description = split.description or {}
        self.row_length: int = description.get("seq_len") or len(reader.row(split, 0).token_ids)
        self.num_tokens: int = description.get("tokens", split.rows * self.row_length)  # without padding
        self.holds_examples = description.get("kind") == "examples"
        # The separator of `target_mask_left` divides a row into a prompt and a response, as in an example.
        self._rows_stand_alone = self.holds_examples or config.target_mask_left is not None

    @property
    def fingerprint(self) -> str:
        return self.split.fingerprint_of_first(self.num_shards)

    def as_it_was(self, fingerprint: str) -> "Source | None":
        """Return the source at the size that it had under this fingerprint, or None if it never had that."""
        if self.split.has_fingerprint(fingerprint):
            return self
        for num_shards, num_tokens in (self.split.description or {}).get("earlier_sizes", []):
            if self.split.has_fingerprint(fingerprint, num_shards):
                earlier = copy.copy(self)
                earlier.num_shards = num_shards
                earlier.num_rows = int(self.split.shard_rows[:num_shards].sum())
                earlier.num_tokens = num_tokens
                return earlier
        return None

    def addresses_per_sequence(self, seq_len: int) -> int:
        """How much of the stored rows one sequence uses up."""
        if self.config.random_window and seq_len < self.row_length:
            return self.row_length
        if self._rows_stand_alone and seq_len > self.row_length:
            return seq_len - seq_len % self.row_length
        return seq_len

    def num_sequences(self, seq_len: int) -> int:
        """In one pass."""
        return -(-self.num_rows * self.row_length // self.addresses_per_sequence(seq_len))

    def tokens_per_pass(self, seq_len: int) -> int:
        """It is `num_tokens`, less what `random_window` leaves out."""
        return min(self.num_tokens, self.num_sequences(seq_len) * seq_len)

    def joins_examples(self, seq_len: int) -> bool:
        """Whether a sequence may hold several rows, or pieces of them, that must not see one another."""
        length = self.addresses_per_sequence(seq_len)
        return self._rows_stand_alone and self.row_length % length != 0

    def cuts_examples(self, seq_len: int) -> bool:
        return self.holds_examples and seq_len < self.row_length

    def check_length(self, seq_len: int, stage_name: str | None = None) -> None:
        """Refuse a length that would cut examples. Text serves any length."""
        is_version_1 = (self.split.description or {}).get("version", 1) == 1
        if not self.cuts_examples(seq_len) or (self.config.random_window and is_version_1):
            return
        where = "" if stage_name is None else f" in the stage {stage_name}"
        raise UserError(
            f"{self.split.store.url} has rows of {self.row_length} tokens, and max_seq_len is {seq_len}{where}. "
            "They hold examples, which are never cut. "
            f"Prepare it with --seq-len {seq_len}, or set max_seq_len={self.row_length}."
        )

    def pieces(self, spans: Sequence[Span]) -> Iterator[RowPiece]:
        """Divide a sequence's addresses by the rows that they lie in."""
        for start, end in spans:
            for row in range(start // self.row_length, (end - 1) // self.row_length + 1):
                row_start = row * self.row_length
                yield RowPiece(row, max(start - row_start, 0), min(end - row_start, self.row_length))

    def read(self, spans: Sequence[Span], seq_len: int, window_fraction: float = 0.0) -> Sample:
        """Return the sequence at these addresses. `window_fraction`, in [0, 1), says where a random window starts."""
        passages: list[list[Sample]] = []  # within each, the text runs on from one piece to the next
        next_address = None
        for piece in self.pieces(spans):
            address = piece.row * self.row_length + piece.start
            if address != next_address or self._rows_stand_alone:
                passages.append([])
            sample = self._read_row(piece.row).cut(piece.start, piece.end)
            passages[-1].append(sample)
            next_address = address + len(sample.token_ids)

        # Without document masking, attention crosses from one text to the next here as it does within a stored row.
        mark_boundaries = self._rows_stand_alone or self.config.document_masking
        sequence = _join([_join(passage, mark_boundaries=False) for passage in passages], mark_boundaries)
        num_extra_tokens = len(sequence.token_ids) - seq_len
        if num_extra_tokens <= 0:
            return sequence
        start = int(window_fraction * (num_extra_tokens + 1))
        return sequence.cut(start, start + seq_len)

    def _read_row(self, index: int) -> Sample:
        row = self.reader.row(self.split, index)
        if len(row.token_ids) > self.row_length:
            raise UserError(
                f"{self.split.store.url} has {len(row.token_ids)} tokens in row {index}, and {self.row_length} in its "
                "first. Rows of another tool must be of one length."
            )
        return row


def _join(samples: Sequence[Sample], mark_boundaries: bool) -> Sample:
    return samples[0] if len(samples) == 1 else join_samples(samples, mark_boundaries)


def first_seq_lens(stages: Sequence[Stage]) -> dict[str, int]:
    """The sequence length of the first stage that reads each source. Raw files are prepared in rows of that length."""
    return {name: stage.seq_len for stage in reversed(stages) for name in stage.mixture}


def sequence_shares(sources: Mapping[str, Source], stage: Stage) -> dict[str, Fraction]:
    """Return the exact share of the sequences for each source that the stage reads, sorted by name.

    Weights are shares of the tokens without padding, so a source with short sequences is drawn from more often.
    """
    sequence_weights = {}
    for name, token_share in sorted(stage.mixture.items()):
        num_tokens = sources[name].tokens_per_pass(stage.seq_len)
        token_weight = Fraction(num_tokens) if token_share is None else token_share
        sequence_weights[name] = token_weight * sources[name].num_sequences(stage.seq_len) / num_tokens
    total_weight = sum(sequence_weights.values())
    return {name: weight / total_weight for name, weight in sequence_weights.items()}


def sequences_per_epoch(sources: Mapping[str, Source], stage: Stage) -> int:
    """An epoch is as many sequences as the sources that the stage reads hold together."""
    return sum(sources[name].num_sequences(stage.seq_len) for name in stage.mixture)


def measure_steps(sources: Mapping[str, Source], stage: Stage) -> StepSize:
    """The size of a stage's steps on this data. Data that does not fill one batch is refused."""
    batch_size = stage.global_batch_size
    num_sequences = sequences_per_epoch(sources, stage)
    if num_sequences < batch_size:
        data = "The training data" if stage.name == "main" else f"The data of the stage {stage.name}"
        raise UserError(
            f"{data} has {num_sequences:,} sequences, too few for one batch of "
            f"{batch_size:,}. Add data, or lower global_train_batch_size or max_seq_len."
        )
    mean_length = sum(
        share * sources[name].tokens_per_pass(stage.seq_len) / sources[name].num_sequences(stage.seq_len)
        for name, share in sequence_shares(sources, stage).items()
    )
    return StepSize(tokens_per_step=float(batch_size * mean_length), steps_per_epoch=num_sequences / batch_size)
