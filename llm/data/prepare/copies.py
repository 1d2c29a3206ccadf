"""Finds documents that a folder holds twice: in two formats, in two configs, or as text beside its own tokens."""

import collections
import contextlib
import itertools
import posixpath
from collections.abc import Hashable, Mapping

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
        seen: dict[tuple[int, ...], InputFile] = {}
        for file in sorted(namesakes, key=lambda file: _FORMATS_BY_PREFERENCE.index(file.format)):
            start = _first_documents(file, config)
            original = seen.setdefault(start, file)
            if start and posixpath.basename(original.name) != posixpath.basename(file.name):
                originals[file.name] = original
    return originals


def refuse_shared_documents(files_by_path: Mapping[str, InputFile], config: PrepareConfig, location: str) -> None:
    """Refuse files of two formats or two configs that start with the same documents, though they are no copies."""
    first_files: dict[Hashable, InputFile] = {}
    for path, file in files_by_path.items():
        # Folders of plain text are sorted by topic or by author, and hold no configs.
        subset = "" if file.format == "text" else subset_of(path).partition("/")[0]
        first_files.setdefault((subset, file.format), file)
    if len(first_files) < 2:
        return

    files = itertools.islice(first_files.values(), _MAX_GROUPS)
    starts = [(file, set(_first_documents(file, config)) - {0}) for file in files]
    for (file, documents), (other_file, other_documents) in itertools.combinations(starts, 2):
        if len(documents & other_documents) > min(len(documents), len(other_documents)) / 2:
            raise UserError(
                f"{location} holds the same documents twice: {file.name} and {other_file.name} share their first ones. "
                "Choose with --subset FOLDER, or name the files to read, as by a quoted glob."
            )


def _first_documents(file: InputFile, config: PrepareConfig) -> tuple[int, ...]:
    """Hash each of a file's first documents; of plain text, its lines. Faults are left for the real reading."""
    config = config.model_copy(update={"text_unit": "line", "skip_bad_records": False})
    count = 1 if file.format in TOKEN_FORMATS else _NUM_COMPARED  # without a tokenizer, one record is a whole block
    hashes = []
    with contextlib.suppress(UserError):
        for record in itertools.islice(read_records(file, config, tokenizer=None), count):
            if isinstance(record.content, BadRecord):
                return ()
            hashes.append(_hash(record.content))
        return tuple(hashes)
    return ()


def _hash(content: Content) -> int:
    """Return 0 for a document that is too short to tell anything."""
    if isinstance(content, LabeledExample):
        content = content.token_ids
    data = content.tobytes() if isinstance(content, np.ndarray) else repr(content).encode()
    return xxhash.xxh3_64_intdigest(data) if len(data) >= _MIN_DOCUMENT_SIZE else 0
