"""Finding checkpoints and reading them. No byte is used before its checksum has held."""

import contextlib
import functools
import json
import logging
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from llm.checkpoint.manifest import CheckpointId, Manifest, by_checkpoint
from llm.checkpoint.records import Rollback, read_rollbacks
from llm.data.tokenizer import Tokenizer
from llm.errors import Corrupt, UserError
from llm.stores import Store, cache_root, open_store, retry
from llm.stores.base import checksum, file_checksum

T = TypeVar("T")
log = logging.getLogger("dalsegno")


class Checkpoint:
    def __init__(self, store: Store, id: CheckpointId, patience: float = 0.0, folder: str | None = None) -> None:
        self.store, self.id, self.patience = store, id, patience
        self.scratch = cache_root()  # where remote files lie while they are read
        self.folder = id.folder + "/" if folder is None else folder

    @functools.cached_property
    def manifest(self) -> Manifest:
        name = self.id.file("manifest.json")
        return Manifest.from_bytes(self._ask(name, self.store.read), name)

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        return json.loads(self.read("state.json"))

    @functools.cached_property
    def index(self) -> dict[str, Any]:
        return json.loads(self.read("tensors.json"))

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.restore(self.read("tokenizer.json"), self.state["tokenizer"])

    def read(self, name: str) -> bytes:
        data = self._ask(self.id.file(name), self.store.read)
        self._check(self.id.file(name), len(data), lambda: checksum(data))
        return data

    def verify(self) -> None:
        for file in self.manifest.files:
            with self.fetch(file):
                pass

    @contextlib.contextmanager
    def fetch(self, file: str) -> Iterator[Path]:
        """A checked file on this machine, for as long as the context lasts."""
        with contextlib.ExitStack() as stack:
            path = self._ask(file, lambda key: stack.enter_context(local_copy(self.store, key, self.scratch)))
            self._check(file, self._ask(file, lambda _: path.stat().st_size), lambda: file_checksum(path))
            yield path

    def _ask(self, file: str, request: Callable[[str], T]) -> T:
        try:
            return retry(lambda: request(self.folder + file), self.patience)
        except FileNotFoundError:
            raise Corrupt(f"{file} is missing") from None

    def _check(self, file: str, size: int, digest: Callable[[], str]) -> None:
        record = self.manifest.files.get(file)
        check_file(file, None if record is None else (record.bytes, record.xxh3_128), size, digest)


def check_file(file: str, expected: tuple[int, str] | None, size: int, digest: Callable[[], str]) -> None:
    if expected is None:
        raise Corrupt(f"{file} is not in the manifest")
    if size != expected[0]:
        raise Corrupt(f"{file} has {size:,} bytes in place of {expected[0]:,}")
    if digest() != expected[1]:
        raise Corrupt(f"{file} does not match its checksum")


@contextlib.contextmanager
def local_copy(store: Store, key: str, scratch: Path | None = None) -> Iterator[Path]:
    """The file itself, or a download that lasts as long as the context."""
    if (path := store.local_path(key)) is not None:
        path.stat()  # so that a missing file raises as a remote one does
        yield path
        return
    scratch = scratch or cache_root()
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        store.download(key, path := Path(folder, key.rpartition("/")[2]))
        yield path


class NoCheckpoint(UserError):
    """The place named holds none."""


class Listing(NamedTuple):
    """What a run folder holds, newest first."""

    usable: list[CheckpointId]
    rolled_back: list[CheckpointId]
    unfinished: list[CheckpointId]


def list_checkpoints(keys: Iterable[str], rollbacks: list[Rollback]) -> Listing:
    listing = Listing([], [], [])
    for id, files in sorted(by_checkpoint(keys).items(), reverse=True):
        if not any(file.endswith(id.file("manifest.json")) for file in files):
            listing.unfinished.append(id)
        else:
            (listing.rolled_back if any(r.undoes(id) for r in rollbacks) else listing.usable).append(id)
    return listing


def find_checkpoints(location: str, patience: float = 0.0) -> list[Checkpoint]:
    """The checkpoints of a run folder, of its `checkpoints` folder, or of one step's folder, newest first."""
    location = location.rstrip("/") if "://" in location else str(Path(location).expanduser().resolve())
    if re.search(r"/step-\d+$", location):
        store, step = open_store(location), location.rpartition("/")[2]
        ids = list_checkpoints([f"{step}/{key}" for key in retry(store.list, patience)], []).usable
        found = [Checkpoint(store, id, patience, folder="") for id in ids]
    else:
        store = open_store(location)
        keys = retry(lambda: store.list("checkpoints"), patience)
        if not keys and location.endswith("/checkpoints"):
            return find_checkpoints(location.removesuffix("/checkpoints"), patience)
        ids = list_checkpoints(keys, retry(lambda: read_rollbacks(store), patience)).usable
        found = [Checkpoint(store, id, patience) for id in ids]
    if not found:
        cure = "Give a run folder, or one of its checkpoints/step-N."
        raise NoCheckpoint(f"There is no checkpoint at {location}. {cure}")
    return found


def load_newest_intact(checkpoints: list[Checkpoint], load: Callable[[Checkpoint], T]) -> tuple[Checkpoint, T]:
    """Load the first that holds, and say why the ones before it did not."""
    faults = []
    for checkpoint in checkpoints:
        try:
            return checkpoint, load(checkpoint)
        except Corrupt as error:
            faults.append(f"{checkpoint.id}: {error}")
            log.warning(f"Passing over the checkpoint of {faults[-1]}.")
    raise Corrupt(
        f"No checkpoint in {checkpoints[0].store.url} is intact ({'; '.join(faults)}). "
        "Restore one from a copy, or choose another save_folder to start over."
    )
