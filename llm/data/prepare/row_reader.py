"""Turns a JSON object or a table row into a record, and applies the masks that come with its token ids."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from llm.config.data import PrepareConfig
from llm.data.mds import IGNORE_INDEX
from llm.data.prepare.padding import Padding, find_padding
from llm.data.prepare.records import PADDING_REMOVED, BadRecord, ContentFields, LabeledExample, Record, choose_fields
from llm.data.tokenizer import Tokenizer

# Fields that are 0 at each token that is padding, and at each token that is left out of the loss.
_ATTENTION_MASK_FIELDS = ("attention_mask", "attention_masks", "attn_mask", "input_mask")
_LOSS_MASK_FIELDS = ("loss_mask", "label_mask", "labels_mask", "completion_mask", "assistant_masks", "assistant_mask")


class RowReader(NamedTuple):
    """How the rows of one file become records."""

    fields: ContentFields
    attention_mask: str | None = None  # the names of these fields, where the file has them
    loss_masks: tuple[str, ...] = ()
    padding: Padding | None = None

    @property
    def columns(self) -> list[str]:
        """The names of all the fields that are read."""
        attention_masks = [self.attention_mask] if self.attention_mask else []
        return [*self.fields.names, *attention_masks, *self.loss_masks]

    def record(self, location: str, row: Any, from_table: bool = False) -> Record:
        content = self.fields.extract(row, from_table)
        if isinstance(content, np.ndarray):
            token_ids = content
            labels = None
        elif isinstance(content, LabeledExample):
            token_ids = content.token_ids
            labels = content.labels
        else:
            return Record(location, content)

        try:
            for name in self.loss_masks:
                is_scored = _read_mask(row, name, len(token_ids))
                labels = np.where(is_scored, token_ids if labels is None else labels, IGNORE_INDEX)
            real: Any = slice(None)
            if self.attention_mask:
                real = _read_mask(row, self.attention_mask, len(token_ids))
            elif self.padding:
                real = self.padding.real_span(token_ids)
        except ValueError as error:
            return Record(location, BadRecord(str(error)))

        real_ids = token_ids[real]
        content = real_ids if labels is None else LabeledExample(real_ids, labels[real])
        return Record(location, content, {PADDING_REMOVED: len(token_ids) - len(real_ids)})


def choose_row_reader(
    first_rows: Sequence[Any], config: PrepareConfig, tokenizer: Tokenizer | None, file_name: str, is_csv: bool = False
) -> RowReader:
    """Decide from a file's first rows which fields hold the content, and which hold its masks."""
    fields = choose_fields(first_rows, config, file_name, is_csv)
    rows = [row for row in first_rows if isinstance(row, dict)]
    list_fields = {name.strip().lower(): name for row in rows for name in row if isinstance(row[name], list)}
    holds_token_ids = fields.kind in ("text", "token_ids") and any(_is_id_list(r.get(fields.names[0])) for r in rows)
    if config.input_rules == 1 or not holds_token_ids:
        return RowReader(fields)

    # `--text-field` may name token ids. `labels` that are no list are the classes of a classification task.
    names = [fields.names[0]]
    if "labels" in list_fields and list_fields["labels"] not in names:
        names.append(list_fields["labels"])
    fields = ContentFields("token_ids", tuple(names))

    loss_masks = tuple(list_fields[name] for name in _LOSS_MASK_FIELDS if name in list_fields)
    for name in _ATTENTION_MASK_FIELDS:
        if name in list_fields:
            return RowReader(fields, list_fields[name], loss_masks)

    contents = [fields.extract(row) for row in rows]
    sequences = [content for content in contents if isinstance(content, np.ndarray)]
    # The encoder drops whatever follows the last scored label, so only padding on the left needs to be found.
    for content in contents:
        if isinstance(content, LabeledExample) and _is_padded_on_left(content):
            sequences.append(content.token_ids)
    if loss_masks:
        sequences = [sequence for sequence in sequences if _starts_with_run(sequence)]
    return RowReader(fields, None, loss_masks, find_padding(sequences, config, tokenizer, file_name))


def _is_id_list(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and type(value[0]) is int


def _is_padded_on_left(example: LabeledExample) -> bool:
    return _starts_with_run(example.token_ids) and example.labels[1] == IGNORE_INDEX


def _starts_with_run(token_ids: np.ndarray) -> bool:
    return len(token_ids) > 1 and token_ids[0] == token_ids[1]


def _read_mask(row: dict[str, Any], name: str, length: int) -> np.ndarray:
    """Return where a mask is not 0. Raises ValueError, with the reason, if it does not fit the token ids."""
    mask = row.get(name)
    if not isinstance(mask, list) or len(mask) != length:
        raise ValueError(f"the field {name!r} must be a list with one entry for each of the {length} token ids")
    if not set(map(type, mask)) <= {int, bool, float} or min(mask, default=0) < 0:
        raise ValueError(f"the field {name!r} must hold 0s and 1s")
    return np.array(mask, bool)
