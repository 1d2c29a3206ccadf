"""Pairs each token file with the files beside it that describe it, such as its index."""

import dataclasses
import re

from llm.data.prepare.input_file import InputFile
from llm.data.prepare.inputs import FindFile, format_of, without_compression_suffix
from llm.data.prepare.lightning_chunks import LITDATA_INDEX, read_litdata_index
from llm.data.prepare.offset_indexes import is_olmo_index
from llm.errors import UserError

_DATATROVE_SUFFIXES = (".index", ".metadata", ".loss")
_LITDATA_CHUNK = re.compile(r"chunk-[^/]*\.bin$")


def with_companions(file: InputFile, find_file: FindFile) -> InputFile:
    """Return the file with the companions that lie beside it."""
    if file.format not in ("bin", "npy"):
        return file
    name = without_compression_suffix(file.name)
    stem, _, suffix = name.rpartition(".")
    candidates: list[InputFile | None] = []
    if suffix == "ds":
        candidates = [find_file(name + companion_suffix) for companion_suffix in _DATATROVE_SUFFIXES]
    elif suffix == "npy":
        table = find_file(f"{stem}.csv.gz")
        if table is not None and is_olmo_index(table):
            candidates = [table]
    else:
        candidates = [find_file(f"{stem}.idx") or _litdata_index_of(file, find_file)]
    return dataclasses.replace(file, companions=tuple(candidate for candidate in candidates if candidate))


def _litdata_index_of(chunk: InputFile, find_file: FindFile) -> InputFile | None:
    if not _LITDATA_CHUNK.search(chunk.name):
        return None
    chunk_name = chunk.name.rpartition("/")[2]
    index_file = find_file(chunk.name.removesuffix(chunk_name) + LITDATA_INDEX)
    index = None if index_file is None else read_litdata_index(index_file)
    return index_file if index is not None and chunk_name in index.chunks else None


def described_file(name: str, find_file: FindFile) -> InputFile | None:
    """If `name` is an index, or the prefix by which Megatron names a data set, return the token file."""
    if name.endswith(".idx"):
        data_file = find_file(name.removesuffix(".idx") + ".bin")
        if data_file is None:
            raise UserError(f"{name} is an index of token ids, and their .bin file is not beside it.")
        return data_file
    if name.endswith(tuple(f".ds{suffix}" for suffix in _DATATROVE_SUFFIXES)):
        return find_file(name.rpartition(".")[0])
    if format_of(name) is None and find_file(name) is None and find_file(f"{name}.idx"):
        return described_file(f"{name}.idx", find_file)
    return None


def check_all_chunks_are_present(files: list[InputFile]) -> None:
    """Refuse a folder that lacks a chunk which its litdata index lists, as an interrupted copy does."""
    names = {file.name for file in files}
    for index_file in dict.fromkeys(file.companion(LITDATA_INDEX) for file in files):
        index = None if index_file is None else read_litdata_index(index_file)
        if index_file is None or index is None:
            continue
        for chunk_name in index.chunks:
            if index_file.name.removesuffix(LITDATA_INDEX) + str(chunk_name) not in names:
                raise UserError(
                    f"{index_file.name} lists the chunk {chunk_name}, which is missing. "
                    "To read only those that are there, name them with a quoted glob."
                )
