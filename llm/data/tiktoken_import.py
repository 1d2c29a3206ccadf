"""Converts a tiktoken encoding to a `tokenizers` tokenizer with the same token ids, to be stored like any other."""

from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from llm.compat.tiktoken import mergeable_ranks, special_tokens, split_pattern
from llm.data.byte_level import BYTE_CHARACTERS
from llm.errors import Unavailable, UserError

_TEST_TEXT = "It's 1234567 o'CLOCK,\r\n\n  naïve 東京 🙂\t\tdef f(x):  \n    return x/2  \n "


def from_tiktoken(name: str) -> tokenizers.Tokenizer:
    """Convert an encoding such as `o200k_base`, and check on a test text that both give the same token ids."""
    encoding = _load_encoding(name)
    bpe = models.BPE(_vocabulary(encoding), _merges(mergeable_ranks(encoding)), ignore_merges=True)
    backend = tokenizers.Tokenizer(bpe)
    # In the regex dialect of `tokenizers`, {1,3}+ repeats and is not possessive, and $ ends any line.
    pattern = split_pattern(encoding).replace("{1,3}+", "{1,3}").replace("$", r"\z")
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special_tokens(encoding)))
    if backend.encode(_TEST_TEXT).ids != encoding.encode_ordinary(_TEST_TEXT):
        raise UserError(f"{name} does not give tiktoken's token ids once converted. Use a Hugging Face copy of it.")
    return backend


def _load_encoding(name: str) -> Any:
    try:
        import tiktoken
    except ImportError:
        raise UserError(f"{name} is a tiktoken encoding. Install it: pip install tiktoken") from None
    if name not in tiktoken.list_encoding_names():
        raise UserError(f"tiktoken has no encoding {name}; it has {', '.join(tiktoken.list_encoding_names())}.")
    try:
        return tiktoken.get_encoding(name)
    except OSError as error:
        raise Unavailable(
            f"tiktoken could not download {name} ({type(error).__name__}). "
            "Without a network, point TIKTOKEN_CACHE_DIR at a copy."
        ) from None


def _to_byte_characters(token: bytes) -> str:
    return "".join(BYTE_CHARACTERS[byte] for byte in token)


def _vocabulary(encoding: Any) -> dict[str, int]:
    """Map tokens to ids. Unused ids get placeholders, because `tokenizers` complains of gaps on stdout."""
    vocabulary = {_to_byte_characters(token): rank for token, rank in mergeable_ranks(encoding).items()}
    vocabulary.update(special_tokens(encoding))
    unused_ids = set(range(encoding.n_vocab)) - set(vocabulary.values())
    for token_id in unused_ids:
        vocabulary[f"<|unused {token_id}|>"] = token_id
    return vocabulary


def _merges(ranks: dict[bytes, int]) -> list[tuple[str, str]]:
    """Derive the list of BPE merges, which tiktoken does not store.

    It joins whichever neighbors make the token of lowest rank, so every way to cut a token into two tokens is a merge.
    """
    merges = []
    for token in sorted(ranks, key=lambda token: ranks[token]):
        for cut in range(1, len(token)):
            left = token[:cut]
            right = token[cut:]
            if left in ranks and right in ranks:
                merges.append((_to_byte_characters(left), _to_byte_characters(right)))
    return merges
