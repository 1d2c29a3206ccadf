"""Sorts the files of a folder or a glob: what is data, which split each belongs to, and what is left out."""

import contextlib
import dataclasses
import json
import logging
import posixpath
import re
from collections.abc import Iterable
from typing import NamedTuple

from llm.config.data import InputFormat, PrepareConfig
from llm.data.prepare import copies
from llm.data.prepare.companions import check_all_chunks_are_present, described_file, with_companions
from llm.data.prepare.dataset_card import CARD_FILE, choose_subset
from llm.data.prepare.input_file import InputFile
from llm.data.prepare.inputs import Listing, format_of, no_data_file_error
from llm.data.prepare.limits import MAX_DESCRIPTION_SIZE
from llm.data.prepare.splits import SplitName, find_splits, split_of_name
from llm.errors import UserError

log = logging.getLogger("dalsegno")

_BINARY_FORMATS = ("parquet", "arrow", "bin", "npy", "pt")
_HIDDEN_PATH = re.compile(r"(^|/)(\.[^.]|__MACOSX/|__pycache__/)")
_METADATA_NAME = re.compile(
    r"""
    (readme|licen[sc]e)(\.\w+)? | _success
    | (changelog|citation|notice|copying|datasheet|requirements|(md5|sha\d+|check)sums?|urls|manifest)(\.md|\.txt)?
    | (dataset_infos?|dataset_dict|state|config|(\d+\.)?index|meta|stats|manifest|croissant|schema)\.json
    | (dataset[-_])?metadata\.(json|jsonl|csv)
    # A tokenizer's files.
    | (tokenizer|tokenizer_config|special_tokens_map|added_tokens|generation_config|encoder)\.json
    | (.*[-_])?(vocab\.json|vocab\.txt|merges\.txt) | tokenizer\.bin
    # What `datasets` caches of a `map` or a `shuffle`.
    | cache-\w+\.arrow
    # The order of samples that Megatron caches, and other arrays of offsets.
    | (.*[-_.])?(idx|index|indices|offsets|lengths)\.npy | .*dataset-.*description\.txt
    """,
    re.VERBOSE,
)
_TOKEN_MASK_NAME = re.compile(r"(^|[-_])(labels?|loss|attention)[-_]mask[^/]*\.(npy|bin|pt)$")
_MAX_NAMES_SHOWN = 5


class FolderContent(NamedTuple):
    """The data files of a folder or a glob, in the order of their names."""

    files: list[InputFile]
    splits: dict[str, SplitName | None]  # by file name; None where nothing names one
    originals: dict[str, InputFile]  # by the name of each copy that is left out

    def of_split(self, split: SplitName | None) -> list[InputFile]:
        return [file for file in self.files if self.splits[file.name] == split]


def read_folder(listing: Listing, location: str, config: PrepareConfig) -> FolderContent:
    """Find the data among a listing's files, and say what is left out."""
    files = _data_files(listing, location, config.format)
    card_splits: dict[str, str | None] = {}
    if listing.kind == "folder":
        files, card_splits = _choose_subset(files, listing, location, config.subset)
        check_all_chunks_are_present(list(files.values()))
    copies.refuse_text_beside_tokens(list(files.values()), location)

    splits = find_splits({path: file.format for path, file in files.items()})
    for path, split_name in card_splits.items():
        if split_name is not None:
            splits[path] = split_of_name(split_name)

    originals: dict[str, InputFile] = {}
    for split in dict.fromkeys(splits.values()):
        split_files = {path: file for path, file in files.items() if splits[path] == split}
        originals |= copies.find_copies(list(split_files.values()), config)
        distinct_files = {path: file for path, file in split_files.items() if file.name not in originals}
        if split != "test":
            copies.refuse_shared_documents(distinct_files, config, location)
    log_files("The same documents in another format, so skipped", originals)

    files = {path: file for path, file in files.items() if file.name not in originals}
    return FolderContent(list(files.values()), {file.name: splits[path] for path, file in files.items()}, originals)


def log_files(description: str, names: Iterable[str], level: int = logging.INFO) -> None:
    """Log how many files a description applies to, and the first few."""
    names = list(names)
    if names:
        more = ", ..." if len(names) > _MAX_NAMES_SHOWN else ""
        log.log(level, f"{description} ({len(names):,}): {', '.join(names[:_MAX_NAMES_SHOWN])}{more}")


def _data_files(listing: Listing, location: str, requested_format: InputFormat | None) -> dict[str, InputFile]:
    """Return the files that hold data, with their formats and companions, by their paths within the folder."""
    named_files = listing.files
    if listing.kind == "glob" and all(file.name.endswith(".idx") for file in named_files):
        named_files = [described_file(file.name, listing.find_file) or file for file in named_files]
    files = {file.name.removeprefix(listing.root): file for file in named_files}
    files = {path: file for path, file in files.items() if not _HIDDEN_PATH.search(path)}
    not_metadata = {path: file for path, file in files.items() if not _is_metadata(path)}
    if not_metadata or listing.kind == "folder":  # a glob that matches nothing else asks for these very files
        files = not_metadata

    suffix_formats = {format_of(path) for path in files}
    if requested_format in suffix_formats - {None} and not suffix_formats.isdisjoint(_BINARY_FORMATS):
        # Binary files cannot be read as another format, so here the option chooses among them.
        files = {path: file for path, file in files.items() if format_of(path) == requested_format}

    data_files = {}
    for path, file in files.items():
        file_format = requested_format or format_of(path)
        if file_format is not None:
            data_files[path] = with_companions(dataclasses.replace(file, format=file_format), listing.find_file)
    companion_names = {companion.name for file in data_files.values() for companion in file.companions}
    unused_names = companion_names | _stale_names(listing, data_files.values())
    data_files = {path: file for path, file in data_files.items() if file.name not in unused_names}
    if not data_files:
        raise no_data_file_error(location)

    for path, file in data_files.items():
        if _TOKEN_MASK_NAME.search(posixpath.basename(path).lower()):
            raise UserError(
                f"{file.name} seems to be a mask for the token ids beside it, which is not supported for token files. "
                "To train on all the ids, name their files alone, as by a quoted glob."
            )
    used_names = companion_names | {file.name for file in data_files.values()}
    log_files("Not data, so skipped", (file.name for file in listing.files if file.name not in used_names))
    return data_files


def _is_metadata(path: str) -> bool:
    return _METADATA_NAME.fullmatch(posixpath.basename(path).lower()) is not None


def _stale_names(listing: Listing, files: Iterable[InputFile]) -> set[str]:
    """Find what writers leave behind: Arrow files of an earlier `save_to_disk`, and datatrove's unshuffled files."""
    stale_names = set()
    saved_by_folder: dict[str, set[str] | None] = {}
    for file in files:
        file_name = posixpath.basename(file.name)
        folder = file.name.removesuffix(file_name)
        if file.name.endswith("_unshuffled.ds") and listing.find_file(file.name.replace("_unshuffled.", "_shuffled.")):
            stale_names.add(file.name)
        if file.format == "arrow":
            if folder not in saved_by_folder:
                saved_by_folder[folder] = _saved_arrow_files(listing, folder)
            saved = saved_by_folder[folder]
            if saved is not None and file_name not in saved:
                stale_names.add(file.name)
    return stale_names


def _saved_arrow_files(listing: Listing, folder: str) -> set[str] | None:
    """Return the names in the `state.json` that `save_to_disk` writes, or None if the folder has none."""
    state_file = listing.find_file(f"{folder}state.json")
    names = None
    if state_file is not None:
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            state = json.loads(state_file.read_whole(MAX_DESCRIPTION_SIZE))
            names = {str(entry["filename"]) for entry in state["_data_files"]}
    for name in sorted(names or ()):
        if listing.kind == "folder" and listing.find_file(folder + posixpath.basename(name)) is None:
            raise UserError(f"{folder}state.json lists {name}, which is missing. Copy the data set again.")
    return names


def _choose_subset(
    files: dict[str, InputFile], listing: Listing, location: str, requested: str | None
) -> tuple[dict[str, InputFile], dict[str, str | None]]:
    """Return the files of one config, and the splits that the card gives them. With no card, a config is a folder."""
    card = next((file for file in listing.files if file.name.removeprefix(listing.root) == CARD_FILE), None)
    subset = None if card is None else choose_subset(card, files, requested)
    if subset is not None:
        chosen = {path: file for path, file in files.items() if path in subset.splits}
        name = subset.name
    elif requested is not None:
        chosen = {path: file for path, file in files.items() if requested.strip("/") in path.split("/")[:-1]}
        name = requested
        if not chosen:
            raise UserError(f"{location} has no config or folder {requested!r}. Correct --subset, or leave it out.")
    else:
        return files, {}
    other_names = (file.name for path, file in files.items() if path not in chosen)
    log_files(f"Not in the config {name!r} (--subset chooses another), so skipped", other_names, logging.WARNING)
    return chosen, {} if subset is None else subset.splits
