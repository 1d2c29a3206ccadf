"""Tokenizers of every kind, held and stored as one `tokenizers` model."""

import functools
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from llm.errors import Corrupt, UserError
from llm.stores.base import checksum

END_OF_TEXT = "<|endoftext|>"
_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_CODE_AND_PICKLES = ["*.py", "*.pkl", "*.pt", "*.bin"]


def _byte_characters() -> list[str]:
    """The printable stand-in that byte-level BPE uses for each byte."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return [chr(byte if byte in printable else 256 + others.index(byte)) for byte in range(256)]


BYTE_CHARACTERS = _byte_characters()


class Tokenizer:
    def __init__(self, model: tokenizers.Tokenizer, name: str, eos_id: int | None, bos_id: int | None = None) -> None:
        model.no_truncation()
        model.no_padding()
        # A document that quotes a special token gets the spelling, not the token.
        model.encode_special_tokens = True
        self.model, self.name, self.eos_id, self.bos_id = model, name, eos_id, bos_id
        self.leads_with_bos = False  # whether the model was trained on documents that start with that token

    @functools.cached_property
    def _vocabulary(self) -> list[tuple[int, str]]:
        return sorted((index, token) for token, index in self.model.get_vocab().items())

    @property
    def vocab_size(self) -> int:
        return self._vocabulary[-1][0] + 1

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal exactly where every id means the same."""
        return checksum(json.dumps(self._vocabulary).encode())

    def describe(self) -> dict[str, Any]:
        ids = {"vocab_size": self.vocab_size, "eos_id": self.eos_id, "bos_id": self.bos_id}
        lead = {"leads_with_bos": True} if self.leads_with_bos else {}
        return {"name": self.name, "fingerprint": self.fingerprint, **ids, **lead}

    def __str__(self) -> str:
        return f"{self.name} ({self.vocab_size:,} ids, fingerprint {self.fingerprint[:8]})"

    @functools.cached_property
    def serialized(self) -> bytes:
        return self.model.to_str().encode()

    @classmethod
    def restore(cls, serialized: bytes, description: dict[str, Any]) -> "Tokenizer":
        try:
            model = tokenizers.Tokenizer.from_buffer(serialized)
            tokenizer = cls(model, description["name"], description["eos_id"], description["bos_id"])
        except (ValueError, KeyError, TypeError) as error:
            raise Corrupt(f"The stored tokenizer cannot be read ({error}). Restore it from a copy.") from None
        tokenizer.leads_with_bos = description.get("leads_with_bos", False)
        return tokenizer

    def copy(self) -> "Tokenizer":
        return Tokenizer.restore(self.serialized, self.describe())

    @property
    def lead(self) -> list[int]:
        """What the model expects before a document."""
        return [self.bos_id] if self.leads_with_bos and self.bos_id is not None else []

    def as_context(self, ids: list[int]) -> list[int]:
        """The start of a document, for a model to continue. It is never empty."""
        ids = self.lead + ids or [index for index in (self.eos_id, self.bos_id) if index is not None][:1]
        if not ids:
            raise UserError("This tokenizer has no token to start a document with, so give a prompt.")
        return ids

    def encode(self, text: str) -> list[int]:
        """No special token is added."""
        return self.model.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.model.decode(list(ids), skip_special_tokens=False)

    def byte_lengths(self) -> np.ndarray:
        """The UTF-8 bytes that each id stands for; 0 for a special token."""
        byte_level = '"ByteLevel"' in json.dumps(json.loads(self.serialized)["decoder"])
        lengths = np.zeros(self.vocab_size, np.int64)
        for index, token in self._vocabulary:
            if byte_level:
                lengths[index] = len(token)
            elif re.fullmatch(r"<0x[0-9A-F]{2}>", token):
                lengths[index] = 1
            elif isinstance(self.model.model, models.WordPiece):
                lengths[index] = len((token[2:] if token.startswith("##") else f" {token}").encode())
            else:
                lengths[index] = len(token.replace("\u2581", " ").encode())
        for index, added in self.model.get_added_tokens_decoder().items():
            lengths[index] = 0 if added.special else len(added.content.encode())
        return lengths


def load_tokenizer(name: str, eos_token: str | None = None) -> Tokenizer:
    """`bytes`, a local file or folder, a tiktoken encoding, or a Hugging Face name."""
    path = Path(name).expanduser()
    if name == "bytes":
        vocabulary = {character: byte for byte, character in enumerate(BYTE_CHARACTERS)}
        model, settings = _byte_level(models.BPE(vocabulary, [])), dict[str, Any]()
        model.add_special_tokens([END_OF_TEXT])
    elif name.startswith("train:"):
        raise UserError(f"{name} is learned from raw text. Name a finished tokenizer here, such as a tokenizer.json.")
    elif path.exists():
        model, settings = _from_folder(path if path.is_dir() else path.parent, None if path.is_dir() else path)
    elif re.fullmatch(r"[a-z]+\d+k_[a-z]+", name):
        from llm.data.tiktoken_import import from_tiktoken

        model, settings = from_tiktoken(name), {}
    else:
        model, settings = _from_folder(_from_hub(name), None)
    if eos_token and model.token_to_id(eos_token) is None:
        raise UserError(f"{name} has no token {eos_token!r} to end documents with.")
    eos = _special(model, {"eos_token": eos_token} if eos_token else settings, "eos")
    if eos is None:
        eos = next((index for token in _USUAL_ENDS if (index := model.token_to_id(token)) is not None), None)
    return Tokenizer(model, name, eos, _special(model, settings, "bos"))


def learn_tokenizer(name: str, texts: Iterable[str]) -> Tokenizer:
    """A byte-level BPE for `train:N`. It has fewer than N ids only if the text runs out of pairs."""
    size = name.removeprefix("train:")
    if not size.isdecimal() or int(size) < 257:
        raise UserError(f"{name}: give the number of tokens, 257 or more, as in train:4096.")
    model = _byte_level(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=int(size), special_tokens=[END_OF_TEXT], initial_alphabet=BYTE_CHARACTERS, show_progress=False
    )
    model.train_from_iterator(texts, trainer)
    return Tokenizer(model, name, model.token_to_id(END_OF_TEXT))


def _byte_level(bpe: models.BPE) -> tokenizers.Tokenizer:
    model = tokenizers.Tokenizer(bpe)
    model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = decoders.ByteLevel()
    return model


def _from_hub(name: str) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    def fetch(file: str, revision: str | None = None) -> Path | None:
        try:
            return Path(hf_hub_download(name, file, revision=revision)).parent
        except EntryNotFoundError as error:
            if isinstance(error, LocalEntryNotFoundError) and file == "tokenizer.json":
                raise
            return None

    try:
        folder = fetch("tokenizer.json")
        if folder is None:
            wanted = ["*token*", "*vocab*", "merges.txt", "*.model", "config.json"]
            return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=_CODE_AND_PICKLES))
        for file in ("tokenizer_config.json", "config.json"):
            fetch(file, revision=folder.name)  # of the same commit, which the cache can answer for by itself
        return folder
    except Exception as error:  # The hub's client raises unrelated types for names, rights and networks.
        raise UserError(
            f"The tokenizer {name!r} is not a local file, and Hugging Face did not give it ({type(error).__name__}). "
            "Give a Hugging Face or tiktoken name, a tokenizer.json or its folder, bytes, or train:N."
        ) from None


def _from_folder(folder: Path, file: Path | None) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """The model, and whatever the files beside it say of special tokens."""
    file = file or next((f for f in (folder / "tokenizer.json", folder / "train/tokenizer.json") if f.exists()), None)
    try:
        if file is None:
            from transformers import AutoTokenizer

            # Left unsaid, transformers asks on the terminal whether to run the folder's own code.
            converted = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            return converted.backend_tokenizer, converted.special_tokens_map
        settings: dict[str, Any] = {}
        for name in ("config.json", "special_tokens_map.json", "tokenizer_config.json", "dataset.json"):
            if (path := file.with_name(name)).exists():
                found = json.loads(path.read_bytes())
                if name == "dataset.json":
                    found = {f"{kind}_token_id": found["tokenizer"][f"{kind}_id"] for kind in ("eos", "bos")}
                settings |= {key: value for key, value in found.items() if value is not None}
        return tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig")), settings
    except Exception as error:  # `tokenizers` raises plain Exception.
        if "trust_remote_code" in str(error):
            cure = "Load it yourself if you trust it, and save it as a tokenizer.json."
            raise UserError(f"The tokenizer {folder} needs code of its own, which is never run. {cure}") from None
        raise UserError(f"{file or folder} is not a tokenizer that can be read: {str(error).splitlines()[0]}") from None


def _special(model: tokenizers.Tokenizer, settings: dict[str, Any], kind: str) -> int | None:
    if token := settings.get(f"{kind}_token"):
        return model.token_to_id(token["content"] if isinstance(token, dict) else token)
    index = settings.get(f"{kind}_token_id")
    return index[0] if isinstance(index, list) else index
