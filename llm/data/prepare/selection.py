"""Decides which of the files that a user names are read for training, and which for validation."""

import dataclasses
import logging
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from llm.config.data import PrepareConfig
from llm.data.prepare.companions import described_file, with_companions
from llm.data.prepare.folders import FolderContent, log_files, read_folder
from llm.data.prepare.input_file import InputFile
from llm.data.prepare.inputs import (
    DEMO_INPUTS,
    InputNotFound,
    find_inputs,
    format_of,
    list_location,
    unknown_format_error,
)
from llm.data.prepare.splits import split_of_name
from llm.data.prepare.token_files import TOKEN_FORMATS
from llm.errors import UserError
from llm.stores import is_url

_VAL_IN_FILE_NAME = re.compile(r"(?<![a-z])val(?![a-z])[^/]*$")


class JobFile(NamedTuple):
    """An input file, and whether all of it goes to the validation split."""

    file: InputFile
    is_validation: bool


def select_files(
    inputs: Sequence[str], val_inputs: Sequence[str], config: PrepareConfig, out: str | None = None
) -> list[JobFile]:
    """List the files to read, in order, and log what was taken for what. The folder `out` is never read."""
    if config.input_rules == 1:
        return _select_as_release_1(inputs, val_inputs, config, out)

    val_files = [file for location in val_inputs for file in select_held_out(location, config, out)]
    val_paths = {_identity(file.name) for file in val_files}
    selected: list[JobFile] = []
    named_files: list[InputFile] = []
    for location in inputs:
        content = _read_location(location, config, out)
        if isinstance(content, list):
            named_files += content
            selected += [JobFile(file, is_validation=False) for file in content]
            continue
        # If --val names a copy, its original is held out too.
        val_paths |= {_identity(file.name) for name, file in content.originals.items() if _identity(name) in val_paths}
        selected += _select_from_folder(content, location, config, val_paths)

    companion_names = {companion.name for file, _ in selected for companion in file.companions}
    selected = [entry for entry in selected if entry.file.name not in companion_names]  # a shell's `*` names them too
    selected = [entry for entry in selected if _identity(entry.file.name) not in val_paths]
    if config.splits and not val_inputs:
        selected = _hold_out_named_files(selected, named_files)
    selected += [JobFile(file, is_validation=True) for file in val_files]
    selected = _each_once(selected)
    if all(is_validation for _, is_validation in selected):
        raise UserError("Every input file is named by --val too, so nothing is left to train on.")
    _log_selection(selected)
    return selected


def select_held_out(location: str, config: PrepareConfig, out: str | None = None) -> list[InputFile]:
    """List the files to evaluate on. Of a folder with splits, that is its validation split, or else its test split."""
    content = _read_location(location, config, out)
    if isinstance(content, list):
        return content
    has_several_splits = len(set(content.splits.values()) - {None}) > 1
    if not config.splits or not has_several_splits:
        return content.files
    files = content.of_split("validation") or content.of_split("test")
    log_files(f"Of the splits in {location}, evaluating on", (file.name for file in files))
    return files


def _read_location(location: str, config: PrepareConfig, out: str | None) -> FolderContent | list[InputFile]:
    """Return the content of a folder or a glob, or the files that are named outright."""
    if location in DEMO_INPUTS:
        return find_inputs([location], config.format).files
    listing = list_location(location, exclude_folder=out)
    if listing.kind != "file" and listing.files:
        return read_folder(listing, location, config)

    file = described_file(listing.root, listing.find_file) if listing.kind == "file" else None
    if file is None and not listing.files:
        raise InputNotFound(f"There is no file at {location}.")
    file = file or listing.files[0]
    file_format = config.format or format_of(file.name)
    if file_format is None:
        raise unknown_format_error(file.name)
    return [with_companions(dataclasses.replace(file, format=file_format), listing.find_file)]


def _select_from_folder(
    content: FolderContent, location: str, config: PrepareConfig, val_paths: set[str]
) -> list[JobFile]:
    """Apply a folder's splits. `val_paths` are the files that --val names, which replace its validation split."""
    train = content.of_split("train")
    validation = content.of_split("validation")
    test = content.of_split("test")
    unnamed = content.of_split(None)
    is_one_split = len(set(content.splits.values())) == 1
    if not config.splits or is_one_split or not (validation or test):
        return [JobFile(file, is_validation=False) for file in content.files]

    advice = "Name the files or folders to train on, or give --no-splits to train on all."
    if not train and not unnamed:
        raise UserError(f"{location} has validation and test files, and none for training. {advice}")
    if train and len(unnamed) > len(content.files) / 2:
        raise UserError(
            f"Some files in {location} are named as splits, such as {(validation or test)[0].name}, and most are not, "
            f"such as {unnamed[0].name}. {advice}"
        )

    def names_besides_val(files: list[InputFile]) -> list[str]:
        return [file.name for file in files if _identity(file.name) not in val_paths]

    if train:
        # Such a file may hold all the splits together.
        log_files("In no split, so skipped (to train on it, name it)", names_besides_val(unnamed), logging.WARNING)
    if val_paths:
        test = validation + test
        validation = []
    level = logging.INFO if train else logging.WARNING
    log_files("Held out by name, and not read (--no-splits trains on all)", names_besides_val(test), level)

    val_names = {file.name for file in validation}
    used_names = val_names | {file.name for file in train or unnamed}
    return [JobFile(file, file.name in val_names) for file in content.files if file.name in used_names]


def _hold_out_named_files(selected: list[JobFile], named_files: list[InputFile]) -> list[JobFile]:
    """Files that are named one by one are trained on, but for token files such as `val.bin`."""
    val_names = _token_files_named_val(named_files, num_files=len({file.name for file, _ in selected}))
    splits = {file.name: split_of_name(file.name.rpartition("/")[2]) for file in named_files}
    if "train" in splits.values():
        names = [name for name, split in splits.items() if split in ("validation", "test") and name not in val_names]
        log_files("Named as inputs, so trained on (to hold them out, name their folder)", names, logging.WARNING)
    return [JobFile(file, is_validation or file.name in val_names) for file, is_validation in selected]


def _each_once(selected: list[JobFile]) -> list[JobFile]:
    """Refuse a file that is named twice. A token file and its index, though, may both be named."""
    by_path: dict[str, JobFile] = {}
    for entry in selected:
        path = _identity(entry.file.name)
        if path in by_path and not entry.file.companions:
            raise UserError(f"{entry.file.name} is among the inputs twice. Name it once.")
        by_path.setdefault(path, entry)
    return list(by_path.values())


def _log_selection(selected: list[JobFile]) -> None:
    indexed_files = [file for file, _ in selected if file.companions]
    descriptions = (f"{file.name} by {file.companions[0].name.rpartition('/')[2]}" for file in indexed_files)
    log_files("Token files that are read by the index beside them", descriptions)
    if len(selected) > 1:
        log_files("For training", (file.name for file, is_validation in selected if not is_validation))
        log_files("For validation", (file.name for file, is_validation in selected if is_validation))


def _identity(name: str) -> str:
    """Spell a file's name in one way. The file itself may be a link, as in the hub's cache, and is not followed."""
    if is_url(name):
        return name
    folder, file_name = os.path.split(name)
    return os.path.join(os.path.realpath(folder), file_name)


def _token_files_named_val(files: list[InputFile], num_files: int) -> set[str]:
    """Find files such as `val.bin`, in which nanoGPT and llm.c keep their validation tokens."""
    names = {
        file.name for file in files if file.format in TOKEN_FORMATS and _VAL_IN_FILE_NAME.search(file.name.lower())
    }
    return names if len(names) < num_files else set()  # or nothing would be left to train on


def _select_as_release_1(
    inputs: Sequence[str], val_inputs: Sequence[str], config: PrepareConfig, out: str | None
) -> list[JobFile]:
    """Every file with a known suffix is data, and no index is used. Runs depend on this, so it must not change."""
    files, skipped_names = find_inputs([*inputs, *val_inputs], config.format, out)
    log_files("Not data, so skipped", skipped_names)
    val_names = {file.name for file in find_inputs(val_inputs, config.format, out).files}
    if not val_names:
        val_names = _token_files_named_val(files, len(files))
    return [JobFile(file, is_validation=file.name in val_names) for file in files]
