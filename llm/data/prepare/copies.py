"""Finds documents that a folder holds twice: in two formats, in two configs, or as text beside its own tokens."""

import collections
import contextlib
import itertools
import posixpath
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
import xxhash

from llm.config.data import PrepareConfig
from llm.data.prepare.input_file import InputFile
from llm.data.prepare.inputs import without_compression_suffix
from llm.data.prepare.readers import read_records
from llm.data.prepare.records import BadRecord, Content, LabeledExample
from llm.data.prepare.splits import subset_of
from llm.data.prepare.token_files import TOKEN_FORMATS
from llm.errors import UserError

_FORMATS_BY_PREFERENCE = ("parquet", "arrow", "jsonl", "json", "csv", "text", "npy", "pt", "bin")
_NUM_COMPARED = 1000  # documents at the start of a file
_MAX_GROUPS = 64  # each costs one opened file, which may be remote
_MIN_DOCUMENT_SIZE = 8  # shorter ones, such as blank lines, are common to unrelated files


class _Digest(NamedTuple):
    """What is compared of a document."""

    hash: int
    size: int
    is_tokenized: bool


def refuse_text_beside_tokens(files: list[InputFile], location: str) -> None:
    """Token files are usually made from the text beside them, whose validation part would then be trained on."""
    token_file = next((file for file in files if file.format in TOKEN_FORMATS), None)
    text_file = next((file for file in files if file.format not in TOKEN_FORMATS), None)
    if token_file and text_file:
        raise UserError(
            f"{location} holds both text and token ids, which may be the same documents. Choose one kind: "
            f"--format {token_file.format} for {token_file.name}, or --format {text_file.format} for {text_file.name}. "
            "To read both, name each as an input."
        )


def find_copies(files: list[InputFile], config: PrepareConfig) -> dict[str, InputFile]:
    """Return the original of each file that has the same name but for its format, and the same first documents."""
    files_by_stem = collections.defaultdict(list)
    for file in files:
        stem, _ = posixpath.splitext(posixpath.basename(without_compression_suffix(file.name)))
        files_by_stem[stem].append(file)

    originals = {}
    for namesakes in files_by_stem.values():
        if len({posixpath.basename(file.name) for file in namesakes}) == 1:
            continue
        seen: dict[tuple[_Digest, ...], InputFile] = {}
        for file in sorted(namesakes, key=lambda file: _FORMATS_BY_PREFERENCE.index(file.format)):
            start = _first_documents(file, config)
            original = seen.setdefault(start, file)
            if start and posixpath.basename(original.name) != posixpath.basename(file.name):
                originals[file.name] = original
    return originals


def refuse_shared_documents(files_by_path: Mapping[str, InputFile], config: PrepareConfig, location: str) -> None:
    """Refuse files of two formats or two configs that start with the same documents, or with text and token ids."""
    first_files: dict[Hashable, InputFile] = {}
    for path, file in files_by_path.items():
        # Folders of plain text are sorted by topic or by author, and hold no configs.
        subset = "" if file.format == "text" else subset_of(path).partition("/")[0]
        first_files.setdefault((subset, file.format, "token" in path.lower()), file)
    if len(first_files) < 2:
        return

    starts = []
    for file in itertools.islice(first_files.values(), _MAX_GROUPS):
        digests = {digest for digest in _first_documents(file, config) if digest.size >= _MIN_DOCUMENT_SIZE}
        if digests:
            starts.append((file, digests))

    advice = "Choose with --subset FOLDER, or name the files to read, as by a quoted glob."
    for (file, digests), (other_file, other_digests) in itertools.combinations(starts, 2):
        names = f"{file.name} and {other_file.name}"
        if len({digest.is_tokenized for digest in digests | other_digests}) > 1:
            raise UserError(
                f"{location} holds both text and token ids, which may be the same documents: {names}. {advice}"
            )
        if len(digests & other_digests) > min(len(digests), len(other_digests)) / 2:
            raise UserError(f"{location} holds the same documents twice: {names} share their first ones. {advice}")


def _first_documents(file: InputFile, config: PrepareConfig) -> tuple[_Digest, ...]:
    """Digest a file's first documents; of plain text, its lines. Faults are left for the real reading to report."""
    config = config.model_copy(update={"text_unit": "line", "skip_bad_records": False})
    count = 1 if file.format in TOKEN_FORMATS and not file.companions else _NUM_COMPARED  # one is a whole block
    digests = []
    with contextlib.suppress(UserError):
        for record in itertools.islice(read_records(file, config, tokenizer=None), count):
            if isinstance(record.content, BadRecord):
                return ()
            digests.append(_digest(record.content))
        return tuple(digests)
    return ()


def _digest(content: Content) -> _Digest:
    if isinstance(content, LabeledExample):
        content = np.concatenate([content.token_ids, content.labels])
    data = content.tobytes() if isinstance(content, np.ndarray) else repr(content).encode()
    return _Digest(xxhash.xxh3_64_intdigest(data), len(data), is_tokenized=isinstance(content, np.ndarray))
