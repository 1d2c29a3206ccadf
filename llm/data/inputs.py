"""From the paths, globs and URLs that a user names to a list of files that can be opened."""

import contextlib
import dataclasses
import fnmatch
import functools
import glob
import gzip
import io
import re
import shutil
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from llm.config.data import InputFormat
from llm.errors import UserError
from llm.stores import is_url, open_store
from llm.stores.base import file_checksum

DEMO_CORPUS = "python-stdlib"
_FORMATS: dict[str, InputFormat] = {
    ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet",
    ".arrow": "arrow", ".feather": "arrow", ".txt": "text", ".text": "text", ".md": "text",
    ".bin": "bin", ".npy": "npy", ".pt": "pt",
}  # fmt: skip
_ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json|_success")


@dataclasses.dataclass(frozen=True)
class InputFile:
    name: str
    size: int
    open_raw: Callable[[], BinaryIO]
    identity: Callable[[], str]  # changes whenever the content does
    format: InputFormat = "text"

    @contextlib.contextmanager
    def open(self, on_read: Callable[[int], None] = lambda position: None) -> Iterator[io.BufferedReader]:
        """The content, unpacked if its first bytes say it is compressed. `on_read` hears how far the file is read."""
        with self.open_raw() as raw:
            stream: Any = io.BufferedReader(_Watched(raw, on_read), 2**16)
            magic = stream.peek(4)[:4]
            # Bare token files have no header, so their first id can look like any magic number.
            if self.format != "bin" or not self.name.lower().endswith(".bin"):
                if magic[:2] == b"\x1f\x8b":
                    stream = io.BufferedReader(gzip.GzipFile(fileobj=stream), 2**16)  # type: ignore[arg-type]
                elif magic == b"\x28\xb5\x2f\xfd" or magic[1:] == b"\x2a\x4d\x18":
                    import pyarrow

                    stream = io.BufferedReader(pyarrow.CompressedInputStream(stream, "zstd"), 2**16)
            yield stream


class _Watched(io.RawIOBase):
    def __init__(self, file: BinaryIO, on_read: Callable[[int], None]) -> None:
        self._file, self._on_read = file, on_read

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        memoryview(buffer).cast("B")[: len(data)] = data
        self._on_read(self._file.tell())
        return len(data)


@contextlib.contextmanager
def on_disk(stream: BinaryIO) -> Iterator[str]:
    """A temporary copy, for readers that need a real file."""
    with tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.flush()
        yield copy.name


class NoInput(UserError):
    """Nothing lies at the place named."""


def find_inputs(
    locations: Sequence[str], format: InputFormat | None, outside: str | None = None
) -> tuple[list[InputFile], list[str]]:
    """The files in a fixed order, and the names of those in folders that are passed over as not being data."""
    files: dict[str, InputFile] = {}
    passed_over: list[str] = []
    for location in locations:
        found, in_folder = _expand(location)
        if outside and in_folder:
            found = [file for file in found if not _absolute(file.name).startswith(_absolute(outside) + "/")]
        if not found:
            raise NoInput(f"There is no file at {location}.")
        count = len(files)
        for file in sorted(found, key=lambda file: (file.name.lower(), file.name)):
            parts = file.name.removeprefix(location.rstrip("/")).lower().split("/")
            kind = "text" if location == DEMO_CORPUS else format or format_of(file.name)
            aside = any(re.match(r"\.[^.]", part) for part in parts) or _ABOUT_THE_DATA.fullmatch(parts[-1])
            if in_folder and (aside or kind is None):
                passed_over.append(file.name)
            elif kind is None:
                raise UserError(f"The name {file.name} does not tell its format. Give --format, such as jsonl or text.")
            elif files.setdefault(_absolute(file.name), named := dataclasses.replace(file, format=kind)) is not named:
                raise UserError(f"{file.name} is among the inputs twice. Name it once.")
        if len(files) == count:
            raise UserError(f"No file in {location} ends in {', '.join(_FORMATS)}. Give --format to read them anyway.")
    return list(files.values()), passed_over


def _absolute(name: str) -> str:
    return name.rstrip("/") if is_url(name) else str(Path(name).absolute())


def format_of(name: str) -> InputFormat | None:
    return _FORMATS.get(PurePosixPath(re.sub(r"\.(gz|gzip|zst|zstd)$", "", name.lower())).suffix)


def _expand(location: str) -> tuple[list[InputFile], bool]:
    """The files at a location, and whether it is a folder."""
    if location == DEMO_CORPUS:
        return _standard_library(), False
    if location.startswith("hf://"):
        return _on_hub(location)
    if is_url(location):
        return _in_store(location)
    path = Path(location.removeprefix("file://")).expanduser()
    matches = [path] if path.exists() else [Path(match) for match in glob.glob(str(path), recursive=True)]
    files = {
        file
        for match in matches
        for file in ([match / key for key in open_store(match).list()] if match.is_dir() else [match])
    }
    return [_local(file) for file in files], any(match.is_dir() for match in matches)


def _local(path: Path) -> InputFile:
    if not path.is_file():
        raise UserError(f"{path} is not a regular file. Inputs are read more than once, so a pipe will not do.")
    return InputFile(str(path), path.stat().st_size, lambda: path.open("rb"), lambda: file_checksum(path))


def _standard_library() -> list[InputFile]:
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__"}
    tops = [path for path in root.iterdir() if path.name not in left_out and not path.name.startswith("_sysconfig")]
    files = [file for top in tops for file in (top.rglob("*.py") if top.is_dir() else [top]) if file.suffix == ".py"]
    return [_local(file) for file in files if left_out.isdisjoint(file.relative_to(root).parts)]


def _in_store(url: str) -> tuple[list[InputFile], bool]:
    scheme, _, rest = url.partition("://")
    bucket, _, pattern = rest.rstrip("/").partition("/")
    store, is_glob = open_store(f"{scheme}://{bucket}"), glob.has_magic(pattern)
    entries = {} if is_glob else store.list(pattern)
    if not (in_folder := any(key != pattern for key in entries)):
        fixed = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
        entries = {
            key: entry for key, entry in store.list(fixed).items() if _matches(key.split("/"), pattern.split("/"))
        }
    return [
        InputFile(f"{store.url}/{key}", entry.size, functools.partial(store.open, key), entry.__repr__)
        for key, entry in entries.items()
    ], in_folder


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """As a shell would: `*` stays within a folder and `**` crosses any number."""
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        return any(_matches(parts[skip:], pattern[1:]) for skip in range(len(parts) + 1))
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _on_hub(url: str) -> tuple[list[InputFile], bool]:
    from huggingface_hub import HfFileSystem

    hub, path = HfFileSystem(), url.removeprefix("hf://").rstrip("/")
    try:
        found: Any = hub.glob(path, detail=True) if glob.has_magic(path) else {path: hub.info(path)}
        if in_folder := found.get(path, {}).get("type") == "directory":
            found = hub.find(path, detail=True)
    except Exception as error:  # The hub's client raises unrelated types for names, rights and networks.
        raise UserError(f"{url} cannot be listed ({type(error).__name__}). Check the name, and HF_TOKEN.") from None
    files = [
        InputFile(f"hf://{name}", info["size"], functools.partial(hub.open, name, "rb"), info["blob_id"].__str__)
        for name, info in found.items()
        if info["type"] == "file"
    ]
    return files, in_folder
