"""Downloads and reads a tokenizer's files, in Hugging Face's layout or a prepared data set's."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from llm.errors import UserError

_SETTINGS_FILES = ("config.json", "special_tokens_map.json", "tokenizer_config.json", "dataset.json")  # later ones win
_SLOW_TOKENIZER_FILES = ["*token*", "*vocab*", "merges.txt", "*.model", "config.json"]
_CODE_AND_PICKLES = ["*.py", "*.pkl", "*.pt", "*.bin"]


class LoadedBackend(NamedTuple):
    """A tokenizer, and what the files beside it say of its special tokens."""

    backend: tokenizers.Tokenizer
    settings: dict[str, Any]  # may have `eos_token`, `eos_token_id`, `bos_token` and `bos_token_id`


def download_tokenizer(repository: str) -> Path:
    """Download a tokenizer from the Hugging Face hub, and return its folder in the hub's cache."""
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    def download_if_present(file: str, revision: str | None = None) -> Path | None:
        try:
            return Path(hf_hub_download(repository, file, revision=revision))
        except LocalEntryNotFoundError:  # the hub did not answer, and the file is not in the cache
            if file == "tokenizer.json":
                raise
            return None
        except EntryNotFoundError:
            return None

    try:
        tokenizer_file = download_if_present("tokenizer.json")
        if tokenizer_file is None:
            return Path(
                snapshot_download(repository, allow_patterns=_SLOW_TOKENIZER_FILES, ignore_patterns=_CODE_AND_PICKLES)
            )
        # The folder is named for its commit. Asked for a commit, the cache can answer without the network.
        folder = tokenizer_file.parent
        for file in ("tokenizer_config.json", "config.json"):
            download_if_present(file, revision=folder.name)
        return folder
    except Exception as error:  # The hub's client raises unrelated types for names, permissions and networks.
        raise UserError(
            f"The tokenizer {repository!r} is not a local file, and Hugging Face did not give it "
            f"({type(error).__name__}). "
            "Give a Hugging Face or tiktoken name, a tokenizer.json or its folder, bytes, or train:N."
        ) from None


def read_tokenizer(path: Path) -> LoadedBackend:
    """Read a `tokenizer.json`, or a folder with one. A folder with a slow tokenizer is converted by transformers."""
    file = _find_tokenizer_json(path)
    try:
        if file is None:
            return _convert_slow_tokenizer(path)
        settings = _read_settings(file.parent)
        backend = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
        return LoadedBackend(backend, settings)
    except Exception as error:  # `tokenizers` raises plain Exception.
        if "trust_remote_code" in str(error):  # transformers has no error type for this
            raise UserError(
                f"The tokenizer {path} needs code of its own, which is never run. "
                "Load it yourself if you trust it, and save it as a tokenizer.json."
            ) from None
        reason = str(error).splitlines()[0]
        raise UserError(f"{file or path} is not a tokenizer that can be read: {reason}") from None


def _find_tokenizer_json(path: Path) -> Path | None:
    if not path.is_dir():
        return path
    for file in (path / "tokenizer.json", path / "train/tokenizer.json"):
        if file.exists():
            return file
    return None


def _convert_slow_tokenizer(folder: Path) -> LoadedBackend:
    from transformers import AutoTokenizer

    # Without the argument, transformers asks on the terminal whether to run the folder's own code.
    converted = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return LoadedBackend(converted.backend_tokenizer, converted.special_tokens_map)


def _read_settings(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name in _SETTINGS_FILES:
        path = folder / name
        if not path.exists():
            continue
        file_settings = json.loads(path.read_bytes())
        if name == "dataset.json":
            description = file_settings["tokenizer"]
            file_settings = {"eos_token_id": description["eos_id"], "bos_token_id": description["bos_id"]}
        settings.update({key: value for key, value in file_settings.items() if value is not None})
    return settings
