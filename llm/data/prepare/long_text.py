"""Tokenizes a long text in chunks, which bounds the tokenizer's memory, and cuts it only where no token changes."""

import array
import itertools
import re
from collections.abc import Callable, Iterator

import numpy as np

# The longest stretch of characters that is tokenized in one piece for want of a safe cut, such as a run of digits.
# Within a longer one, the tokens after a cut may differ from the tokenizer's. They still spell the same text.
MAX_UNCUT_CHARACTERS = 2**22

_OVERLAP = 128  # characters before a chunk that are tokenized with it
# Within a word, windows of all these widths must agree on a cut. In a run of digits or dashes they do not: there the
# tokens are counted off from one end of the run, so they move with the window.
_WINDOW_WIDTHS = (_OVERLAP, 127, 126, 125, 121, 113)
_WORD_END = re.compile(r"\S(?=\s)")
_STAND_IN_OVERLAPS = "a0.-\u4e00\n"

Tokenize = Callable[[str], list[int]]


def tokenize_in_chunks(text: str, tokenize: Tokenize, chunk_size: int) -> Iterator[np.ndarray]:
    """Yield the text's token ids, for about `chunk_size` characters at a time."""
    start = 0
    while start < len(text):
        end = _find_cut(text, tokenize, start, chunk_size)
        token_ids = _tokenize_chunk(text, tokenize, start, end)
        yield np.asarray(array.array("I", token_ids))  # four times as fast as numpy on a list
        start = end


def tokenize_in_chunks_as_release_1(text: str, tokenize: Tokenize, chunk_size: int) -> Iterator[np.ndarray]:
    """Cut as release 1 did, within a run of digits too. A run that it began needs the same shards to resume."""
    start = 0
    overlap = ""
    while start < len(text):
        earliest = start + chunk_size
        cut = None
        if earliest + chunk_size // 2 >= len(text):
            cut = len(text)
        else:
            word_ends = (match.end() for match in _WORD_END.finditer(text, earliest, earliest + chunk_size // 4))
            for offset in itertools.chain(itertools.islice(word_ends, 32), range(earliest, earliest + 64)):
                tokens_before = tokenize(text[offset - _OVERLAP : offset])
                if tokenize(text[offset - _OVERLAP : offset + _OVERLAP])[: len(tokens_before)] == tokens_before:
                    cut = offset
                    break
        end = earliest if cut is None else cut
        num_overlap_tokens = len(tokenize(overlap)) if overlap else 0
        yield np.asarray(array.array("I", tokenize(overlap + text[start:end])))[num_overlap_tokens:]
        overlap = "" if cut is None else text[end - _OVERLAP : end]
        start = end


def _tokenize_chunk(text: str, tokenize: Tokenize, start: int, end: int) -> list[int]:
    """Tokenize `text[start:end]` as the continuation of a text.

    Many tokenizers add a space to the start of their input. So the chunk is tokenized after some other text, whose
    tokens are then dropped: the text before it or, if a token would span the two, any character that stays apart.
    """
    chunk = text[start:end]
    if start > 0:
        for overlap in (text[max(start - _OVERLAP, 0) : start], *_STAND_IN_OVERLAPS):
            overlap_ids = tokenize(overlap)
            token_ids = tokenize(overlap + chunk)
            if token_ids[: len(overlap_ids)] == overlap_ids:
                return token_ids[len(overlap_ids) :]
    return tokenize(chunk)


def _find_cut(text: str, tokenize: Tokenize, start: int, chunk_size: int) -> int:
    """Find an offset at least `chunk_size` after `start` that no token spans. Ends of words are tried first."""
    step = chunk_size // 2
    last_resort = start + chunk_size + step + MAX_UNCUT_CHARACTERS
    for earliest in range(start + chunk_size, last_resort, step):
        if earliest + step >= len(text):
            return len(text)
        for word_end in itertools.islice(_WORD_END.finditer(text, earliest, earliest + step), 32):
            if _tokens_after(text, tokenize, word_end.end(), _OVERLAP):
                return word_end.end()
        for offset in range(earliest, earliest + 64):
            if _is_safe_within_word(text, tokenize, offset):
                return offset
    return min(last_resort, len(text))


def _is_safe_within_word(text: str, tokenize: Tokenize, offset: int) -> bool:
    """Whether a token starts at `offset` in every window around it, and the same tokens follow in each."""
    expected: list[int] = []
    for width in _WINDOW_WIDTHS:
        token_ids = _tokens_after(text, tokenize, offset, width)
        if not token_ids or token_ids[: len(expected)] != expected:
            return False
        if not expected:
            expected = token_ids[: len(token_ids) // 2 + 1]  # the later ones depend on where the window ends
    return True


def _tokens_after(text: str, tokenize: Tokenize, offset: int, width: int) -> list[int]:
    """Tokenize `width` characters on each side of `offset`, and return the tokens after it, or none if one spans it."""
    start = max(offset - width, 0)
    tokens_before = tokenize(text[start:offset])
    tokens_across = tokenize(text[start : offset + width])
    if tokens_across[: len(tokens_before)] != tokens_before:
        return []
    return tokens_across[len(tokens_before) :]
