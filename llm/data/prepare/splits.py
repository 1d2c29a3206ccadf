"""Tells from their paths which split a folder's files belong to, with the words that the Hugging Face hub uses."""

import re
from collections.abc import Mapping
from typing import Literal

from llm.config.data import InputFormat

SplitName = Literal["train", "validation", "test"]

_SPLIT_BY_WORD: dict[str, SplitName] = {
    "train": "train",
    "training": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "test": "test",
    "testing": "test",
    "eval": "test",
    "evaluation": "test",
    "holdout": "test",
    "heldout": "test",
}
_EVERYDAY_WORDS = ("dev", "testing", "eval", "evaluation")  # these name a split only beside a training split
_FILLER_WORDS = ("of", "part", "shard", "chunk", "split", "set", "data")


def split_of_name(name: str) -> SplitName | None:
    """Return the split that a name such as `train_sft` stands for. Of several words for one, the last counts."""
    word = _last_split_word(name)
    return None if word is None else _SPLIT_BY_WORD[word]


def find_splits(formats_by_path: Mapping[str, InputFormat]) -> dict[str, SplitName | None]:
    """Return the split of each path, which is relative to the folder, or None where the path names none."""
    words = {path: _split_word(path, whole_names_only=False) for path in formats_by_path}
    # Plain text files are often named by their titles. Among those, "the driving test.txt" is no split.
    text_paths = [path for path, file_format in formats_by_path.items() if file_format == "text"]
    if sum(words[path] is not None for path in text_paths) <= len(text_paths) / 2:
        for path in text_paths:
            words[path] = _split_word(path, whole_names_only=True)

    found_words = set(words.values())
    has_training_split = not found_words.isdisjoint(("train", "training"))
    splits: dict[str, SplitName | None] = {}
    for path, word in words.items():
        if word is None or (word in _EVERYDAY_WORDS and not has_training_split and None in found_words):
            splits[path] = None
        elif word == "dev" and "validation" in found_words:
            splits[path] = "test"  # as in MMLU, whose `dev` holds the examples for few-shot prompts
        elif _SPLIT_BY_WORD[word] == "test" and word.startswith("eval") and _has_no_validation(found_words):
            splits[path] = "validation"
        else:
            splits[path] = _SPLIT_BY_WORD[word]
    return splits


def subset_of(path: str) -> str:
    """Return the folders of a path that come before any that names a split. The hub keeps a config in each."""
    folders = []
    for folder in path.split("/")[:-1]:
        if _is_only_a_split_name(folder):
            break
        folders.append(folder)
    return "/".join(folders)


def _has_no_validation(words: set[str | None]) -> bool:
    return all(word is None or _SPLIT_BY_WORD[word] != "validation" for word in words)


def _split_word(path: str, whole_names_only: bool) -> str | None:
    """Find the word that decides a path's split. A name that says nothing else comes before one that does."""
    *folders, file_name = path.split("/")
    names = [re.sub(r"(\.[a-z]\w*)(\.(gz|gzip|zst|zstd))?$", "", file_name, flags=re.IGNORECASE), *reversed(folders)]
    if _last_split_word(file_name[len(names[0]) :]):  # as in corpus.train
        names[0] = file_name

    plain_words = [_last_split_word(name) for name in names if _is_only_a_split_name(name)]
    for word in plain_words:
        if word is not None and _SPLIT_BY_WORD[word] != "train":
            return word  # where they disagree, the file stays held out
    if plain_words:
        return plain_words[0]
    if whole_names_only:
        return None
    return next(filter(None, map(_last_split_word, names)), None)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def _last_split_word(name: str) -> str | None:
    return next((word for word in reversed(_words(name)) if word in _SPLIT_BY_WORD), None)


def _is_only_a_split_name(name: str) -> bool:
    words = [word for word in _words(name) if word not in _FILLER_WORDS]
    return len(words) == 1 and words[0] in _SPLIT_BY_WORD
