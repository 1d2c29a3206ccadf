"""The `Tokenizer` class, and the loading and training of tokenizers.

Every kind of tokenizer is converted to a `tokenizers.Tokenizer`, and is stored as its `tokenizer.json`.
"""

import functools
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from llm.data.byte_level import BYTE_CHARACTERS
from llm.data.tiktoken_import import from_tiktoken
from llm.data.tokenizer_extras import DEFAULT_TEMPLATE, TokenizerExtras, token_text
from llm.data.tokenizer_files import LoadedBackend, download_tokenizer, read_tokenizer
from llm.errors import Corrupt, UserError
from llm.stores.base import checksum

END_OF_TEXT = "<|endoftext|>"
_USUAL_EOS_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_TIKTOKEN_NAME = re.compile(r"[a-z]+\d+k_[a-z]+")  # such as o200k_base
_BYTE_FALLBACK_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_SENTENCEPIECE_SPACE = "\u2581"


class Tokenizer:
    """A `tokenizers.Tokenizer`, the `backend`, with its name and its EOS and BOS token ids.

    It never truncates, pads or adds special tokens, whatever its files say.
    """

    def __init__(self, backend: tokenizers.Tokenizer, name: str, eos_id: int | None, bos_id: int | None = None) -> None:
        backend.no_truncation()
        backend.no_padding()
        # A special token that a document quotes is tokenized as ordinary text.
        backend.encode_special_tokens = True
        self.backend = backend
        self.name = name
        self.eos_id = eos_id
        self.bos_id = bos_id
        self.leads_with_bos = False  # whether the model was trained on documents that start with the BOS token
        self.extras = TokenizerExtras()

    def __str__(self) -> str:
        return f"{self.name} ({self.vocab_size:,} ids, fingerprint {self.fingerprint[:8]})"

    @functools.cached_property
    def _vocabulary(self) -> list[tuple[int, str]]:
        """The pairs of token id and token, sorted."""
        return sorted((token_id, token) for token, token_id in self.backend.get_vocab().items())

    @property
    def vocab_size(self) -> int:
        """The highest token id plus one. Unused ids below it count too."""
        highest_id, _ = self._vocabulary[-1]
        return highest_id + 1

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary. Two tokenizers share it exactly if every id stands for the same token."""
        return checksum(json.dumps(self._vocabulary).encode())

    @functools.cached_property
    def serialized(self) -> bytes:
        """The content of its `tokenizer.json`."""
        return self.backend.to_str().encode()

    @property
    def chat_template(self) -> str | None:
        """The Jinja source of the default chat template. `extras.chat_templates` has all of them by name."""
        return self.extras.chat_templates.get(DEFAULT_TEMPLATE)

    @property
    def special_tokens(self) -> dict[str, str]:
        """The text of each named special token, such as `eos_token` and `pad_token`. A chat template may use them."""
        tokens = dict(self.extras.special_tokens)
        for key, token_id in (("bos_token", self.bos_id), ("eos_token", self.eos_id)):
            text = None if token_id is None else self.backend.id_to_token(token_id)
            if text is not None:
                tokens[key] = text
        return tokens

    @property
    def pad_id(self) -> int | None:
        pad_token = self.extras.special_tokens.get("pad_token")
        return None if pad_token is None else self.backend.token_to_id(pad_token)

    @property
    def stop_ids(self) -> list[int]:
        """The token ids that end generation: the EOS token, then any others, such as a chat model's end of turn."""
        token_ids = dict.fromkeys([self.eos_id, *self.extras.stop_ids])
        return [token_id for token_id in token_ids if token_id is not None]

    def fill_in_from(self, other: "Tokenizer") -> None:
        """Take the chat templates, special tokens and stop ids that it lacks from a tokenizer of equal vocabulary."""
        self.extras = self.extras.filled_in_from(other.extras)
        if other.chat_template is not None and other.eos_id not in (None, *self.stop_ids):  # it may end a turn
            self.extras = self.extras.filled_in_from(TokenizerExtras(stop_ids=other.stop_ids))

    def describe(self) -> dict[str, Any]:
        """Return what data sets, checkpoints and exports record beside `serialized`."""
        description = {
            "name": self.name,
            "fingerprint": self.fingerprint,
            "vocab_size": self.vocab_size,
            "eos_id": self.eos_id,
            "bos_id": self.bos_id,
        }
        if self.leads_with_bos:
            description["leads_with_bos"] = True
        return description | self.extras.describe()

    @classmethod
    def restore(cls, serialized: bytes, description: dict[str, Any]) -> "Tokenizer":
        """Rebuild a tokenizer from its `serialized` and `describe()`."""
        try:
            backend = tokenizers.Tokenizer.from_buffer(serialized)
            tokenizer = cls(backend, description["name"], description["eos_id"], description["bos_id"])
            tokenizer.extras = TokenizerExtras.restore(description)
        except (ValueError, KeyError, TypeError) as error:
            raise Corrupt(f"The stored tokenizer cannot be read ({error}). Restore it from a copy.") from None
        tokenizer.leads_with_bos = description.get("leads_with_bos", False)
        return tokenizer

    def copy(self) -> "Tokenizer":
        return Tokenizer.restore(self.serialized, self.describe())

    def encode(self, text: str) -> list[int]:
        """Return the text's token ids, without special tokens."""
        return self.backend.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of token ids, with special tokens spelled out."""
        return self.backend.decode(list(ids), skip_special_tokens=False)

    @property
    def prefix_ids(self) -> list[int]:
        """The token ids that the model expects before a document: the BOS token, or none."""
        if self.leads_with_bos and self.bos_id is not None:
            return [self.bos_id]
        return []

    def as_prompt(self, token_ids: list[int]) -> list[int]:
        """Return the start of a document for the model to continue. An empty one becomes the EOS or BOS token."""
        prompt = self.prefix_ids + token_ids
        if prompt:
            return prompt
        if self.eos_id is not None:
            return [self.eos_id]
        if self.bos_id is not None:
            return [self.bos_id]
        raise UserError("This tokenizer has no token to start a document with, so give a prompt.")

    def byte_lengths(self) -> np.ndarray:
        """Return how many bytes of UTF-8 each token id stands for, for bits per byte. A special token has 0."""
        decoder_config = json.loads(self.serialized)["decoder"]
        is_byte_level = '"ByteLevel"' in json.dumps(decoder_config)  # it may be nested in a sequence of decoders
        is_word_piece = isinstance(self.backend.model, models.WordPiece)

        lengths = np.zeros(self.vocab_size, np.int64)
        for token_id, token in self._vocabulary:
            if is_byte_level:
                lengths[token_id] = len(token)
            elif _BYTE_FALLBACK_TOKEN.fullmatch(token):
                lengths[token_id] = 1
            elif is_word_piece:
                text = token.removeprefix("##") if token.startswith("##") else f" {token}"
                lengths[token_id] = len(text.encode())
            else:
                lengths[token_id] = len(token.replace(_SENTENCEPIECE_SPACE, " ").encode())
        for token_id, added_token in self.backend.get_added_tokens_decoder().items():
            lengths[token_id] = 0 if added_token.special else len(added_token.content.encode())
        return lengths


def load_tokenizer(name: str, eos_token: str | None = None) -> Tokenizer:
    """Load `bytes`, a local file or folder, a tiktoken encoding, or a tokenizer on the Hugging Face hub.

    The EOS token is `eos_token`, or else the one that the tokenizer's files name, or else one of the usual ones.
    """
    backend, settings = _load_backend(name)
    if eos_token:
        eos_id = backend.token_to_id(eos_token)
        if eos_id is None:
            raise UserError(f"{name} has no token {eos_token!r} to end documents with.")
    else:
        eos_id = _configured_token_id(backend, settings, "eos_token")
    if eos_id is None:
        eos_id = _usual_eos_id(backend)
    bos_id = _configured_token_id(backend, settings, "bos_token")
    tokenizer = Tokenizer(backend, name, eos_id, bos_id)
    try:
        tokenizer.extras = TokenizerExtras.from_settings(settings, backend, eos_id)
    except (KeyError, TypeError) as error:
        raise UserError(f"The special tokens or the chat template of {name} cannot be read: {error!r}.") from None
    return tokenizer


def train_tokenizer(name: str, texts: Iterable[str]) -> Tokenizer:
    """Train the byte-level BPE that the name `train:N` asks for. It has fewer than N tokens if the pairs run out."""
    vocab_size = name.removeprefix("train:")
    if not vocab_size.isdecimal() or int(vocab_size) < 257:
        raise UserError(f"{name}: give the number of tokens, 257 or more, as in train:4096.")
    trainer = trainers.BpeTrainer(
        vocab_size=int(vocab_size), special_tokens=[END_OF_TEXT], initial_alphabet=BYTE_CHARACTERS, show_progress=False
    )
    backend = _byte_level_backend(models.BPE())
    backend.train_from_iterator(texts, trainer)
    return Tokenizer(backend, name, eos_id=backend.token_to_id(END_OF_TEXT))


def _load_backend(name: str) -> LoadedBackend:
    if name == "bytes":
        vocabulary = {character: byte for byte, character in enumerate(BYTE_CHARACTERS)}
        backend = _byte_level_backend(models.BPE(vocabulary, merges=[]))
        backend.add_special_tokens([END_OF_TEXT])
        return LoadedBackend(backend, settings={})
    if name.startswith("train:"):
        raise UserError(f"{name} is trained on raw text. Name a finished tokenizer here, such as a tokenizer.json.")
    path = Path(name).expanduser()
    if path.exists():
        return read_tokenizer(path)
    if _TIKTOKEN_NAME.fullmatch(name):
        return LoadedBackend(from_tiktoken(name), settings={})
    return read_tokenizer(download_tokenizer(name))


def _byte_level_backend(bpe: models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(bpe)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _configured_token_id(backend: tokenizers.Tokenizer, settings: dict[str, Any], key: str) -> int | None:
    """Look up `eos_token` or `bos_token`. Hugging Face's files give a string, an object, an id or a list of ids."""
    token = settings.get(key)
    if token:
        return backend.token_to_id(token_text(token))
    token_id = settings.get(f"{key}_id")
    return token_id[0] if isinstance(token_id, list) else token_id


def _usual_eos_id(backend: tokenizers.Tokenizer) -> int | None:
    for token in _USUAL_EOS_TOKENS:
        token_id = backend.token_to_id(token)
        if token_id is not None:
            return token_id
    return None
