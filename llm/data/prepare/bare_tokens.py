"""Finds the type of the ids in a token file that has no header, such as nanoGPT's `.bin` or OLMo's `.npy`."""

import logging
import re
import struct

import numpy as np

from llm.config.data import PrepareConfig
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError

log = logging.getLogger("dalsegno")

SAMPLE_SIZE = 2**16  # bytes at the start of the file
_LARGEST_VOCABULARY = 2**19
_MIN_WIDE_IDS = 4  # fewer small ids with zeros between them could be chance
_OPTION = "--token-dtype (uint8, uint16, uint32 or int64)"
# How files start that are no token ids, although their names may end in .bin or .npy.
_OTHER_CONTENT = {
    "a Megatron index": re.compile(rb"MMIDIDX\0|TNTIDX\0"),
    "a zip archive, such as a model's weights or an .npz file": re.compile(rb"PK\x03\x04"),
    "a pickle": re.compile(rb"\x80\x02(\x8a\x0al|[\]}(c]q?\0)|\x80[\x04\x05]\x95.{4}\0{4}", re.DOTALL),
    "a safetensors file": re.compile(rb'.{4}\0{4}\{"', re.DOTALL),
    "a GGUF model": re.compile(rb"GGUF.\0\0\0", re.DOTALL),
    "an HDF5, Parquet or Arrow file": re.compile(rb"\x89HDF\r\n|PAR1\x15|ARROW1\0\0"),
    "a pointer of Git LFS, in place of the file": re.compile(rb"version https://git-lfs"),
    "a file of llm.c's that holds no training tokens": re.compile(rb".[\xd7-\xdb]\x34\x01.{60}\0{512}", re.DOTALL),
}
_CONTROL_CHARACTER = re.compile(r"[\0-\x08\x0e-\x1f]")


def choose_dtype(sample: bytes, name: str, config: PrepareConfig, tokenizer: Tokenizer | None) -> np.dtype:
    """Return the type of a headerless file's ids: the user's word, or else the one that its first bytes make plausible.

    Wide ids read as narrow ones give a zero at every other place, and narrow ids read as wide ones give numbers far
    beyond any vocabulary. So the widest type that fits is the right one.
    """
    _refuse_other_content(sample, name)
    if config.token_dtype:
        return np.dtype(config.token_dtype).newbyteorder("<")
    if _is_text(sample):
        raise UserError(f"{name} seems to hold text. Give --format text, or if it does hold token ids, {_OPTION}.")

    dtype = wide_dtype(sample, tokenizer)
    if dtype is not None:
        log.info(f"{name} has no header, and its content shows {8 * dtype.itemsize}-bit token ids.")
        return dtype
    if tokenizer is None or not sample:
        return np.dtype("<u2")

    vocab_size = tokenizer.vocab_size
    if vocab_size > 2**16:
        raise UserError(
            f"{name} has no header, and seems to hold 16-bit token ids, too few bits for {tokenizer}. "
            f"Check --tokenizer, or give {_OPTION}."
        )
    highest_id = _highest_id(sample, np.dtype("<u2"))
    if highest_id >= vocab_size:
        raise UserError(
            f"{name} has no header. Read as uint16, the token id {highest_id} is not among the {vocab_size:,} of "
            f"{tokenizer.name}. Check --tokenizer, or give {_OPTION}."
        )
    _refuse_cut_wide_ids(sample, name)
    return np.dtype("<u2")


def wide_dtype(sample: bytes, tokenizer: Tokenizer | None) -> np.dtype | None:
    """Return the type of 64 or 32 bits as which the sample reads as plausible ids, if there is one."""
    vocab_size = _LARGEST_VOCABULARY if tokenizer is None else tokenizer.vocab_size
    # The ids of a larger vocabulary than the tokenizer's are still wide ids, which the encoder then refuses by name.
    # With a tiny vocabulary, though, two narrow ids look like one of those.
    bound = max(vocab_size, _LARGEST_VOCABULARY) if vocab_size > 2**8 else vocab_size
    for dtype in (np.dtype("<u8"), np.dtype("<u4")):
        if len(sample) % dtype.itemsize or not 0 < _highest_id(sample, dtype) < bound:
            continue
        needs_this_width = vocab_size > 2**16 and dtype.itemsize == 4
        if needs_this_width or len(sample) >= _MIN_WIDE_IDS * dtype.itemsize:
            return dtype
    return None


def _highest_id(sample: bytes, dtype: np.dtype) -> int:
    return int(np.frombuffer(sample, dtype, len(sample) // dtype.itemsize).max(initial=0))


def _refuse_other_content(sample: bytes, name: str) -> None:
    for description, start in _OTHER_CONTENT.items():
        if start.match(sample):
            raise UserError(f"{name} is {description}, so it is not read as token ids. Leave it out of the inputs.")
    if len(sample) >= 12:
        # A chunk starts with the number of its items, and then their offsets, of which the first follows the last.
        num_items, first_offset, second_offset = struct.unpack_from("<3I", sample)
        if num_items and first_offset == 4 * (num_items + 2) and _offsets_ascend(sample, num_items, second_offset):
            raise UserError(f"{name} is a chunk of litdata's. Put the index.json that lists it beside it.")


def _offsets_ascend(sample: bytes, num_items: int, second_offset: int) -> bool:
    offsets = np.frombuffer(sample, "<u4", min(num_items + 1, len(sample) // 4 - 1), offset=4).astype(np.int64)
    if num_items == 1:  # two offsets prove little, but the second is then the file's size
        return second_offset == len(sample) or second_offset >= len(sample) == SAMPLE_SIZE
    return bool((np.diff(offsets) >= 0).all())


def _refuse_cut_wide_ids(sample: bytes, name: str) -> None:
    """Refuse 16-bit ids of which every other one is 0: they are wide ids, cut short or in big-endian order."""
    token_ids = np.frombuffer(sample, "<u2", len(sample) // 2)
    if len(token_ids) >= 4 * _MIN_WIDE_IDS and token_ids[::2].any() != token_ids[1::2].any():
        raise UserError(
            f"{name} has no header. Read as uint16, every other token id is 0, so it seems to hold wider ids and to "
            f"be cut short or big-endian. If not, give {_OPTION}."
        )


def _is_text(sample: bytes) -> bool:
    text = sample.decode(errors="replace")[:-1]  # the sample may end within a character
    return len(text) >= 64 and " " in text and "\ufffd" not in text and not _CONTROL_CHARACTER.search(text)
