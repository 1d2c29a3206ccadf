"""Finding checkpoints and reading their files. No file is used before its checksum has been verified."""

import contextlib
import functools
import json
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from llm.checkpoint.local_copy import LocalCopy
from llm.checkpoint.manifest import CheckpointId, Manifest, group_by_checkpoint
from llm.checkpoint.records import Rollback, read_rollbacks
from llm.data.tokenizer import Tokenizer
from llm.errors import Corrupt, UserError
from llm.stores import Store, cache_root, open_store, retry
from llm.stores.base import FileDigest, checksum, file_checksum

T = TypeVar("T")
log = logging.getLogger("dalsegno")


@dataclass
class FileOrigins:
    """Where one rank got a checkpoint's files from."""

    disk: dict[str, int] = field(default_factory=dict)  # the sizes of those from the node's local copy, by name
    store: dict[str, int] = field(default_factory=dict)
    damaged_on_disk: set[str] = field(default_factory=set)


class Checkpoint:
    """One stored checkpoint, read lazily. A missing or damaged file raises `Corrupt`.

    `prefix` is the path of its files within the store, by default `checkpoints/step-N/`. An unavailable store is
    retried for `store_timeout` seconds.
    """

    def __init__(
        self, store: Store, id: CheckpointId, store_timeout: float | None = None, prefix: str | None = None
    ) -> None:
        self.store = store
        self.id = id
        self.store_timeout = store_timeout
        self.prefix = f"{id.folder}/" if prefix is None else prefix
        self.download_folder = cache_root()  # where remote files are kept while they are read
        self.local_copy: LocalCopy | None = None  # is tried before the store
        self.origins = FileOrigins()

    @functools.cached_property
    def manifest(self) -> Manifest:
        return self.read_manifest()

    def read_manifest(self) -> Manifest:
        """Like `manifest`, but the result is not kept."""
        file = self.id.file("manifest.json")
        return Manifest.from_bytes(self._request(file, self.store.read), file)

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        """The step, the position in the data, the callbacks' state and the config."""
        return json.loads(self.read("state.json"))

    @functools.cached_property
    def index(self) -> dict[str, Any]:
        """Each tensor's dtype, shape and shards, by its name."""
        return json.loads(self.read("tensors.json"))

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.restore(self.read("tokenizer.json"), self.state["tokenizer"])

    def has(self, name: str) -> bool:
        return self.id.file(name) in self.manifest.files

    def read(self, name: str) -> bytes:
        """The verified content of a small file, such as `state.json`."""
        file = self.id.file(name)
        with self._from_local_copy(file) as path:
            if path is not None:
                return path.read_bytes()
        data = self._request(file, self.store.read)
        check_file(file, self._expected_digest(file), len(data), lambda: checksum(data))
        self.origins.store[file] = len(data)
        return data

    def verify(self) -> None:
        """Check every file against the manifest."""
        for file in self.manifest.files:
            with self.fetch(file):
                pass

    @contextlib.contextmanager
    def fetch(self, file: str) -> Iterator[Path]:
        """A verified local path to a file, valid until the context ends. `file` is its name as stored."""
        with self._from_local_copy(file) as kept_path:
            if kept_path is not None:
                yield kept_path
                return
        with contextlib.ExitStack() as stack:
            path = self._request(
                file, lambda key: stack.enter_context(local_copy(self.store, key, self.download_folder))
            )
            size = self._request(file, lambda _: path.stat().st_size)  # a running job may have deleted it by now
            check_file(file, self._expected_digest(file), size, lambda: file_checksum(path))
            self.origins.store[file] = size
            yield path

    @contextlib.contextmanager
    def _from_local_copy(self, file: str) -> Iterator[Path | None]:
        """A verified path to the file on this node's disk, or None if it is not there intact."""
        if self.local_copy is None:
            yield None
            return
        expected = self._expected_digest(file)
        with contextlib.ExitStack() as stack:
            intact_path = None
            try:
                # Read through a link of our own, since a job that still runs on this node may delete the file.
                self.download_folder.mkdir(parents=True, exist_ok=True)
                link = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=self.download_folder)), file)
                os.link(self.local_copy.path(self.id, file), link)
                size = link.stat().st_size
                check_file(file, expected, size, lambda: file_checksum(link))
                self.origins.disk[file] = size
                intact_path = link
            except FileNotFoundError:
                pass  # another node wrote it, or this disk is new
            except (OSError, Corrupt):
                self.origins.damaged_on_disk.add(file)
            yield intact_path

    def _request(self, file: str, request: Callable[[str], T]) -> T:
        """Call `request` with the file's key, retrying through an outage."""
        try:
            return retry(lambda: request(self.prefix + file), self.store_timeout)
        except FileNotFoundError:
            raise Corrupt(f"{file} is missing") from None

    def _expected_digest(self, file: str) -> FileDigest | None:
        record = self.manifest.files.get(file)
        return None if record is None else FileDigest(record.bytes, record.xxh3_128)


def check_file(file: str, expected: FileDigest | None, size: int, compute_checksum: Callable[[], str]) -> None:
    """Raise `Corrupt` unless a file has the expected size and checksum."""
    if expected is None:
        raise Corrupt(f"{file} is not in the manifest")
    if size != expected.bytes:
        raise Corrupt(f"{file} has {size:,} bytes instead of {expected.bytes:,}")
    if compute_checksum() != expected.xxh3_128:
        raise Corrupt(f"{file} does not match its checksum")


@contextlib.contextmanager
def local_copy(store: Store, key: str, download_folder: Path | None = None) -> Iterator[Path]:
    """A local path to a stored file: the file itself, or a download that is deleted when the context ends."""
    path = store.local_path(key)
    if path is not None:
        path.stat()  # so that a missing file raises, as a remote one does
        yield path
        return
    download_folder = download_folder or cache_root()
    download_folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=download_folder) as folder:
        path = Path(folder, key.rpartition("/")[2])
        store.download(key, path)
        yield path


class NoCheckpoint(UserError):
    """The location that the user gave has no checkpoint."""


class CheckpointListing(NamedTuple):
    """The checkpoints in a run folder. Each list has the newest first."""

    usable: list[CheckpointId]  # complete, and not undone by a rollback
    rolled_back: list[CheckpointId]
    unfinished: list[CheckpointId]  # without a manifest


def list_checkpoints(keys: Iterable[str], rollbacks: list[Rollback]) -> CheckpointListing:
    """Classify checkpoints by their files' names. No file is read, so a usable one may yet prove damaged."""
    listing = CheckpointListing(usable=[], rolled_back=[], unfinished=[])
    for checkpoint_id, files in sorted(group_by_checkpoint(keys).items(), reverse=True):
        manifest_file = checkpoint_id.file("manifest.json")
        if not any(file.endswith(manifest_file) for file in files):
            listing.unfinished.append(checkpoint_id)
        elif any(rollback.undoes(checkpoint_id) for rollback in rollbacks):
            listing.rolled_back.append(checkpoint_id)
        else:
            listing.usable.append(checkpoint_id)
    return listing


def find_checkpoints(location: str, store_timeout: float | None = None) -> list[Checkpoint]:
    """The usable checkpoints of a run folder, of its `checkpoints` folder, or of one step's folder, newest first."""
    location = location.rstrip("/") if "://" in location else str(Path(location).expanduser().resolve())
    store = open_store(location)
    if re.search(r"/step-\d+$", location):
        step_folder = location.rpartition("/")[2]
        step_keys = [f"{step_folder}/{key}" for key in retry(store.list, store_timeout)]
        listing = list_checkpoints(step_keys, rollbacks=[])
        prefix = ""
    else:
        keys = retry(lambda: store.list("checkpoints"), store_timeout)
        if not keys and location.endswith("/checkpoints"):
            return find_checkpoints(location.removesuffix("/checkpoints"), store_timeout)
        listing = list_checkpoints(keys, retry(lambda: read_rollbacks(store), store_timeout))
        prefix = None
    if not listing.usable:
        raise NoCheckpoint(
            f"There is no checkpoint at {location}. Give a run folder, or one of its checkpoints/step-N."
        )
    return [Checkpoint(store, checkpoint_id, store_timeout, prefix) for checkpoint_id in listing.usable]


def load_newest_intact(checkpoints: list[Checkpoint], load: Callable[[Checkpoint], T]) -> tuple[Checkpoint, T]:
    """Call `load` on each checkpoint in turn, and return the first that is not damaged, with the result."""
    faults = []
    for checkpoint in checkpoints:
        try:
            return checkpoint, load(checkpoint)
        except Corrupt as error:
            faults.append(f"{checkpoint.id}: {error}")
            log.warning(f"Skipping the checkpoint of {checkpoint.id}: {error}.")
    raise Corrupt(
        f"No checkpoint in {checkpoints[0].store.url} is intact ({'; '.join(faults)}). "
        "Restore one from a copy, or choose another save_folder to start over."
    )
