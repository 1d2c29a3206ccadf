"""Expands the paths, globs and URLs that a user names into a list of input files."""

import dataclasses
import fnmatch
import functools
import glob
import re
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple

from llm.config.data import InputFormat
from llm.data.hub import hub_request, open_hub_file
from llm.data.prepare.input_file import InputFile
from llm.errors import Unavailable, UserError
from llm.stores import is_url, open_store
from llm.stores.base import Entry, file_checksum

DEMO_CORPUS = "python-stdlib"
DEMO_INPUTS = (DEMO_CORPUS, f"{DEMO_CORPUS}/modules", f"{DEMO_CORPUS}/packages")  # the whole, and its two parts
_FORMAT_BY_SUFFIX: dict[str, InputFormat] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".bin": "bin",
    ".ds": "bin",
    ".npy": "npy",
    ".pt": "pt",
}
_COMPRESSION_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd)$")
_HIDDEN_NAME = re.compile(r"\.[^.]")
_METADATA_NAME = re.compile(r"(readme|licen[sc]e)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json|_success")

FindFile = Callable[[str], InputFile | None]  # by its name, a file that is in or beside a listing


class InputNotFound(UserError):
    """There is no file at a path, glob or URL that the user named."""


class Inputs(NamedTuple):
    """The result of `find_inputs`."""

    files: list[InputFile]
    skipped_names: list[str]  # files in folders that are not data


class Listing(NamedTuple):
    """The files at one path, glob or URL."""

    files: list[InputFile]
    kind: Literal["file", "folder", "glob"]
    root: str  # how the names of its files start, up to the last slash before any wildcard; for a file, its name
    find_file: FindFile


class _Found(NamedTuple):
    """What a file system or a store has at one location."""

    files: list[InputFile]
    is_folder: bool
    name: str  # the location, spelled as the names of its files are
    find_file: FindFile


def find_inputs(locations: Sequence[str], format: InputFormat | None, exclude_folder: str | None = None) -> Inputs:
    """List the files at each location, with no regard to a folder's structure, as release 1 did.

    Without a `format`, each file's suffix decides. Within a folder, hidden files, READMEs and unknown suffixes are
    skipped, and so is `exclude_folder`.
    """
    files_by_path: dict[str, InputFile] = {}
    skipped_names: list[str] = []
    for location in locations:
        files, is_folder, _, _ = _find(location, exclude_folder)
        if not files:
            raise InputNotFound(f"There is no file at {location}.")

        num_earlier_files = len(files_by_path)
        for file in files:
            is_datatrove = without_compression_suffix(file.name.lower()).endswith(".ds")  # unknown to release 1
            file_format = format or (None if is_datatrove else format_of(file.name))
            if location in DEMO_INPUTS:
                file_format = "text"
            if is_folder and (file_format is None or _is_hidden_or_metadata(file.name, location)):
                skipped_names.append(file.name)
                continue
            if file_format is None:
                raise unknown_format_error(file.name)
            path = _absolute(file.name)
            if path in files_by_path:
                raise UserError(f"{file.name} is among the inputs twice. Name it once.")
            files_by_path[path] = dataclasses.replace(file, format=file_format)

        if len(files_by_path) == num_earlier_files:
            raise no_data_file_error(location)
    return Inputs(list(files_by_path.values()), skipped_names)


def format_of(name: str) -> InputFormat | None:
    """Return the format that a file's suffix implies: `jsonl` for both `a.jsonl` and `a.jsonl.gz`."""
    return _FORMAT_BY_SUFFIX.get(PurePosixPath(without_compression_suffix(name.lower())).suffix)


def without_compression_suffix(name: str) -> str:
    return _COMPRESSION_SUFFIX.sub("", name)


def unknown_format_error(name: str) -> UserError:
    return UserError(f"The name {name} does not tell its format. Give --format, such as jsonl or text.")


def no_data_file_error(location: str) -> UserError:
    suffixes = ", ".join(_FORMAT_BY_SUFFIX)
    return UserError(
        f"No file in {location} ends in {suffixes}, apart from metadata. "
        "Give --format to read other files, or name the file itself."
    )


def _absolute(name: str) -> str:
    return name.rstrip("/") if is_url(name) else str(Path(name).absolute())


def _is_hidden_or_metadata(name: str, folder: str) -> bool:
    parts = name.removeprefix(folder.rstrip("/")).lower().split("/")
    is_hidden = any(_HIDDEN_NAME.match(part) for part in parts)
    return is_hidden or _METADATA_NAME.fullmatch(parts[-1]) is not None


def list_location(location: str, exclude_folder: str | None = None) -> Listing:
    """List all the files at a path, glob or URL, sorted by name, but for those in `exclude_folder`."""
    files, is_folder, name, find_file = _find(location, exclude_folder)
    if [file.name for file in files] == [name]:
        return Listing(files, "file", name, find_file)
    # A path with brackets in it is no glob if it exists.
    is_literal = not glob.has_magic(name) or any(file.name.startswith(f"{name}/") for file in files)
    if is_literal and is_folder:
        return Listing(files, "folder", "" if name == "." else name.rstrip("/") + "/", find_file)
    if is_literal:
        return Listing(files, "file", name, find_file)
    literal_start = re.split(r"[*?\[]", name)[0]
    return Listing(files, "glob", literal_start[: literal_start.rfind("/") + 1], find_file)


def _find(location: str, exclude_folder: str | None) -> _Found:
    if location in DEMO_INPUTS:
        found = _Found(_list_standard_library(location), False, location, _find_local_file)
    elif location.startswith("hf://"):
        found = _list_hub(location)
    elif is_url(location):
        found = _list_object_store(location)
    else:
        found = _list_local(location)

    files = sorted(found.files, key=lambda file: (file.name.lower(), file.name))
    if exclude_folder and found.is_folder:
        excluded_prefix = _absolute(exclude_folder) + "/"
        files = [file for file in files if not _absolute(file.name).startswith(excluded_prefix)]
    return found._replace(files=files)


def _list_local(location: str) -> _Found:
    path = Path(location.removeprefix("file://")).expanduser()
    matches = [path] if path.exists() else [Path(match) for match in glob.glob(str(path), recursive=True)]
    paths: set[Path] = set()
    is_folder = False
    for match in matches:
        if match.is_dir():
            is_folder = True
            paths.update(match / key for key in open_store(match).list())
        else:
            paths.add(match)
    return _Found([_local_file(path) for path in paths], is_folder, str(path), functools.cache(_find_local_file))


def _find_local_file(name: str) -> InputFile | None:
    return _local_file(Path(name)) if Path(name).is_file() else None


def _local_file(path: Path) -> InputFile:
    if not path.is_file():
        raise UserError(f"{path} is not a regular file. Inputs are read more than once, so a pipe will not do.")
    return InputFile(
        name=str(path),
        size=path.stat().st_size,
        open_raw=lambda: path.open("rb"),
        content_id=functools.cache(lambda: file_checksum(path)),
    )


def _list_standard_library(location: str) -> list[InputFile]:
    """List the demo corpus: the source files of Python's standard library, without its tests."""
    root = Path(sysconfig.get_path("stdlib"))
    excluded_folders = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"}
    files = []
    for top_level in root.iterdir():
        if top_level.name in excluded_folders or top_level.name.startswith("_sysconfig"):
            continue
        part = "packages" if top_level.is_dir() else "modules"
        if location not in (DEMO_CORPUS, f"{DEMO_CORPUS}/{part}"):
            continue
        paths = list(top_level.rglob("*.py")) if top_level.is_dir() else [top_level]
        for path in paths:
            if path.suffix == ".py" and excluded_folders.isdisjoint(path.relative_to(root).parts):
                files.append(_local_file(path))
    return files


def _list_object_store(url: str) -> _Found:
    scheme, _, bucket_and_pattern = url.partition("://")
    bucket, _, pattern = bucket_and_pattern.rstrip("/").partition("/")
    store = open_store(f"{scheme}://{bucket}")

    entries = {} if glob.has_magic(pattern) else store.list(pattern)
    is_folder = any(key != pattern for key in entries)
    keys = list(entries)
    if not is_folder:
        # A glob or one file: list the deepest folder that has no wildcard, and match its keys.
        literal_prefix = re.split(r"[*?\[]", pattern)[0]
        entries = store.list(literal_prefix.rpartition("/")[0])
        keys = [key for key in entries if matches_glob(key.split("/"), pattern.split("/"))]

    @functools.cache
    def find_file(name: str) -> InputFile | None:
        key = name.removeprefix(f"{store.url}/")
        if key not in entries:
            return None
        return InputFile(
            name=name,
            size=entries[key].size,
            open_raw=functools.partial(store.open, key),
            content_id=functools.partial(_object_content_id, entries[key]),
        )

    files = [file for key in keys if (file := find_file(f"{store.url}/{key}"))]
    return _Found(files, is_folder, f"{store.url}/{pattern}", find_file)


def _object_content_id(entry: Entry) -> str:
    # This text is hashed into the key that a prepared data set stores, so its spelling must not change.
    return f"Entry(size={entry.size!r}, tag={entry.tag!r})"


def matches_glob(path_parts: list[str], pattern_parts: list[str]) -> bool:
    """Match as a shell would: `*` stays within a folder, and `**` crosses any number of folders."""
    if not path_parts or not pattern_parts:
        return not path_parts and not pattern_parts
    if pattern_parts[0] == "**":
        return any(matches_glob(path_parts[depth:], pattern_parts[1:]) for depth in range(len(path_parts) + 1))
    return fnmatch.fnmatchcase(path_parts[0], pattern_parts[0]) and matches_glob(path_parts[1:], pattern_parts[1:])


def _list_hub(url: str) -> _Found:
    from huggingface_hub import HfFileSystem

    hub = HfFileSystem()
    path = url.removeprefix("hf://").rstrip("/")
    try:
        entries: Any = hub_request(
            lambda: hub.glob(path, detail=True) if glob.has_magic(path) else {path: hub.info(path)}
        )
        is_folder = path in entries and entries[path].get("type") == "directory"
        if is_folder:
            entries = hub_request(lambda: hub.find(path, detail=True))
    except Unavailable:
        raise
    except Exception as error:  # The hub's client raises unrelated types for names, permissions and networks.
        raise UserError(f"{url} cannot be listed ({type(error).__name__}). Check the name, and HF_TOKEN.") from None

    def as_file(name: str, entry: dict[str, Any]) -> InputFile:
        return InputFile(
            name=f"hf://{name}",
            size=entry["size"],
            open_raw=functools.partial(open_hub_file, name, entry["size"]),
            content_id=functools.partial(str, entry["blob_id"]),
        )

    @functools.cache
    def list_folder(folder: str) -> dict[str, InputFile]:
        folder_entries: Any = hub_request(lambda: hub.ls(folder, detail=True))
        found = [as_file(entry["name"], entry) for entry in folder_entries if entry["type"] == "file"]
        return {file.name: file for file in found}

    def find_file(name: str) -> InputFile | None:
        return list_folder(name.removeprefix("hf://").rpartition("/")[0]).get(name)

    files = [as_file(name, entry) for name, entry in entries.items() if entry["type"] == "file"]
    return _Found(files, is_folder, f"hf://{path}", find_file)
