"""Recognises and removes the padding of token id sequences that come with no attention mask."""

import collections
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from llm.config.data import PrepareConfig
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError

log = logging.getLogger("dalsegno")

NO_PADDING = -1  # as the value of `pad_id`
_USUAL_PAD_TOKENS = ("<pad>", "[PAD]", "<|pad|>", "<|padding|>", "<|finetune_right_pad_id|>")
_SUSPICIOUS_RUN = 4  # equal ids at one end of a sequence


class Padding(NamedTuple):
    """The token id that pads a file's sequences."""

    pad_id: int
    is_eos: bool

    def real_span(self, token_ids: np.ndarray) -> slice:
        """Return where the real tokens lie. If the padding is the EOS token, the first one after them is real."""
        real_positions = np.flatnonzero(token_ids != self.pad_id)
        if len(real_positions) == 0:
            return slice(0, 0)
        end = real_positions[-1] + 1
        if self.is_eos:
            end += 1
        return slice(real_positions[0], end)


def find_padding(
    first_sequences: Sequence[np.ndarray], config: PrepareConfig, tokenizer: Tokenizer | None, file_name: str
) -> Padding | None:
    """Decide from a file's first sequences which id pads them, if any. Refuses if an ordinary token seems to."""
    if tokenizer is None or config.pad_id == NO_PADDING:
        return None
    if config.pad_id is not None:
        return Padding(config.pad_id, is_eos=config.pad_id == tokenizer.eos_id)

    pad_only_ids = [tokenizer.backend.token_to_id(token) for token in _USUAL_PAD_TOKENS]
    repeated_id = _id_repeated_at_ends(first_sequences)
    if repeated_id is not None and repeated_id in (tokenizer.eos_id, tokenizer.pad_id, *pad_only_ids):
        log.info(f"{file_name}: the token id {repeated_id} at either end of a sequence is taken for padding.")
        return Padding(repeated_id, is_eos=repeated_id == tokenizer.eos_id)
    if repeated_id is not None and len({len(sequence) for sequence in first_sequences}) == 1:
        raise UserError(
            f"The sequences of {file_name} have one length, and many start or end with a run of the token id "
            f"{repeated_id}. If that is padding, give --pad-id {repeated_id}; if it is text, give --pad-id -1."
        )
    # The first sequences may all be full. A token that serves only as padding is safe to remove from the rest.
    for token_id in pad_only_ids:
        if token_id is not None and token_id not in (tokenizer.eos_id, tokenizer.bos_id):
            return Padding(token_id, is_eos=False)
    return None


def _id_repeated_at_ends(sequences: Sequence[np.ndarray]) -> int | None:
    """Return the id of which a quarter of the sequences or more have a run at one end, if there is one."""
    counts: collections.Counter[int] = collections.Counter()
    for sequence in sequences:
        if len(sequence) <= _SUSPICIOUS_RUN or (sequence == sequence[0]).all():
            continue
        ends = (sequence[:_SUSPICIOUS_RUN], sequence[-_SUSPICIOUS_RUN:])
        counts.update({int(end[0]) for end in ends if (end == end[0]).all()})
    for token_id, count in counts.most_common(1):
        if count >= max(2, len(sequences) / 4):
            return token_id
    return None
