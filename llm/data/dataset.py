"""The stored format of a prepared data set: `train/` and `val/`, each with MDS shards, an index and a description."""

import contextlib
import dataclasses
import functools
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from llm.data.index import INDEX_FILE, IndexChecksum, ShardIndex, read_index
from llm.data.mds import MDS_VERSION
from llm.data.shard_files import REPAIR_ADVICE, read_content_sample
from llm.data.tokenizer import Tokenizer
from llm.errors import AccessDenied, Corrupt, UserError, check_version
from llm.stores import Store, open_store
from llm.stores.base import checksum

FORMAT_VERSION = 2  # which adds the column `example_starts`. A split without it is written as version 1
DESCRIPTION_FILE = "dataset.json"
TOKENIZER_FILE = "tokenizer.json"
PROGRESS_FILE = "unfinished.npz"
NEXT_FOLDER = "next"  # within a split that is being replaced: the new index, description and tokenizer

_NUM_SAMPLED_SHARDS = 16  # for the fingerprint of shards without checksums. Checkpoints depend on this number.

log = logging.getLogger("dalsegno")


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """One folder of MDS shards, such as a data set's `train/`, with its parsed `index.json` and `dataset.json`."""

    store: Store
    shards: ShardIndex
    description: dict[str, Any] | None  # None for shards that another tool wrote
    is_being_replaced: bool = False  # its index is in place, and its description is still under `next/`
    _fingerprints: dict[int, str] = dataclasses.field(default_factory=dict, init=False)  # by number of shards

    @property
    def rows(self) -> int:
        """The number of rows in all shards."""
        return self.shards.rows

    @property
    def num_shards(self) -> int:
        return len(self.shards)

    @property
    def shard_rows(self) -> np.ndarray:
        """The number of rows in each shard."""
        return self.shards.shard_rows

    @property
    def fingerprint(self) -> str:
        """A hash of the shards' sizes and checksums, which stays the same when the split is copied elsewhere.

        Shards that have no checksums, as is Streaming's default, are told apart by a sample of their content.
        """
        return self.fingerprint_of_first(self.num_shards)

    def fingerprint_of_first(self, num_shards: int) -> str:
        """Return the fingerprint that the split had when it held only its first `num_shards` shards."""
        if not 0 <= num_shards <= self.num_shards:
            raise ValueError(f"{self.store.url} has {self.num_shards:,} shards, not {num_shards:,}.")
        if num_shards not in self._fingerprints:
            self._fingerprints[num_shards] = self._compute_fingerprint(num_shards)
        return self._fingerprints[num_shards]

    def has_fingerprint(self, fingerprint: str, num_shards: int | None = None) -> bool:
        """Whether the first `num_shards` shards, by default all, have a fingerprint that a checkpoint stored.

        Release 1 sampled no content, so its checkpoints hold the index's checksum alone.
        """
        if num_shards is None:
            num_shards = self.num_shards
        if num_shards > self.num_shards:
            return False
        return fingerprint == self.shards.checksum(num_shards) or fingerprint == self.fingerprint_of_first(num_shards)

    def _compute_fingerprint(self, num_shards: int) -> str:
        index_checksum = self.shards.checksum(num_shards)
        candidates = np.flatnonzero(~self.shards.has_checksum[:num_shards])
        if len(candidates) == 0:
            return index_checksum
        # Evenly spread, with the first and the last.
        places = np.arange(_NUM_SAMPLED_SHARDS) * (len(candidates) - 1) // (_NUM_SAMPLED_SHARDS - 1)
        files = [self.shards[number].stored for number in np.unique(candidates[places]).tolist()]
        with ThreadPoolExecutor(len(files)) as pool:
            samples = pool.map(functools.partial(read_content_sample, self.store), files)
            return checksum(index_checksum.encode() + b"".join(samples))

    def tokenizer(self) -> Tokenizer | None:
        """Load the tokenizer that is stored with the shards. Another tool's shards have none."""
        if self.description is None:
            return None
        # During a replacement it moves out of `next/`, perhaps between the first two looks.
        for key in (TOKENIZER_FILE, f"{NEXT_FOLDER}/{TOKENIZER_FILE}", TOKENIZER_FILE):
            with contextlib.suppress(FileNotFoundError):
                serialized = self.store.read(key)
                if checksum(serialized) == self.description["tokenizer_checksum"]:
                    return Tokenizer.restore(serialized, self.description["tokenizer"])
        raise Corrupt(f"{self.store.url}/{TOKENIZER_FILE} is missing or damaged. Copy or prepare the data again.")


class PreparedDataset(NamedTuple):
    """A data set's training split, and its validation split if it has one."""

    train: Split
    val: Split | None


def open_dataset(location: str) -> PreparedDataset | None:
    """Open a data set, or a single split as one without validation. Returns None if `location` holds neither."""
    location = location.rstrip("/")
    try:
        single_split = open_split(location)
    except AccessDenied:
        return _open_without_listing(location)
    if single_split is not None:
        return PreparedDataset(single_split, val=None)

    train = open_split(f"{location}/train")
    if train is not None:
        return PreparedDataset(train, _open_validation_split(location, train))

    if any(key.endswith((".mds", PROGRESS_FILE)) for key in open_store(location).list("train")):
        raise UserError(
            f"The data set {location} is unfinished. "
            "Run its `dalsegno prepare` command again; if it was made in parts, then `dalsegno merge`."
        )
    return None


def _open_without_listing(location: str) -> PreparedDataset:
    """Open `train/` after the top-level index was denied, as a missing key is without the right to list."""
    try:
        train = open_split(f"{location}/train")
    except AccessDenied:
        train = None
    if train is None:
        raise AccessDenied(
            f"{location} refused the requests for {INDEX_FILE} and train/{INDEX_FILE}. Check the path, and that the "
            "credentials may read it (s3:GetObject). A store also refuses a key that does not exist, unless the "
            "credentials may list the bucket (s3:ListBucket). Raw files need both rights."
        )
    return PreparedDataset(train, _open_validation_split(location, train))


def _open_validation_split(location: str, train: Split) -> Split | None:
    known_splits = (train.description or {}).get("splits")
    if train.is_being_replaced:
        if "val" not in (known_splits or ()):
            return None
        next_split = open_split(f"{location}/val/{NEXT_FOLDER}")
        if next_split is not None:
            return dataclasses.replace(next_split, store=open_store(f"{location}/val"))
    was_denied = False
    for name in ("val", "validation"):
        try:
            split = open_split(f"{location}/{name}")
        except AccessDenied:
            if known_splits is not None and name in known_splits:
                raise
            was_denied = True
            continue
        if split is not None:
            return split
    if was_denied and known_splits is None:
        _warn_of_denied_file(f"{location}/val/{INDEX_FILE}", "The data is taken to have no validation split")
    return None


def _warn_of_denied_file(url: str, consequence: str) -> None:
    log.warning(f"{url} is missing or may not be read; only the right s3:ListBucket tells which. {consequence}.")


def open_split(location: str) -> Split | None:
    """Read and check a split's index and description. Returns None if there is no index."""
    store = open_store(location)
    try:
        return _read_split(store)
    except _MismatchedDescription:
        return _read_split(store)  # the split may have been replaced between the reads of its two files


class _MismatchedDescription(Corrupt):
    """A split's index and description are of different data."""


def _read_split(store: Store) -> Split | None:
    shards = read_index(store)
    if shards is None:
        return None
    try:
        description = store.read_json(DESCRIPTION_FILE)
    except AccessDenied:
        _warn_of_denied_file(f"{store.url}/{DESCRIPTION_FILE}", "The shards are taken to be another tool's")
        description = None
    if description is None:
        return Split(store, shards, None)
    if _describes(store.url, description, shards):
        return Split(store, shards, description)
    with contextlib.suppress(AccessDenied):
        description = store.read_json(f"{NEXT_FOLDER}/{DESCRIPTION_FILE}")
        if description is not None and _describes(store.url, description, shards):
            return Split(store, shards, description, is_being_replaced=True)
    raise _MismatchedDescription(
        f"{store.url}: {INDEX_FILE} and {DESCRIPTION_FILE} are of different data. Prepare it again."
    )


def _describes(url: str, description: Any, shards: ShardIndex) -> bool:
    """Whether a description belongs to these shards. One that is damaged or too new is refused."""
    damaged = Corrupt(f"{url}/{DESCRIPTION_FILE} is damaged. {REPAIR_ADVICE}")
    if not isinstance(description, dict):
        raise damaged
    check_version(f"The data set {url}", description.get("version"), FORMAT_VERSION)
    if not all(key in description for key in ("fingerprint", "tokenizer", "tokenizer_checksum")):
        raise damaged
    return description["fingerprint"] == shards.checksum(len(shards))


def commit_split(
    store: Store, folder: str, shards: list[dict[str, Any]], description: dict[str, Any], tokenizer: Tokenizer
) -> None:
    """Complete a split whose shards are stored. The index is written last, since it makes the folder a split."""
    full_description = {
        **description,
        "format": "dalsegno-data",
        "version": 2 if "example_starts" in shards[0]["column_names"] else 1,
        "fingerprint": _fingerprint(shards),
        "tokenizer": tokenizer.describe(),
        "tokenizer_checksum": checksum(tokenizer.serialized),
        "rows": sum(shard["samples"] for shard in shards),
    }
    index = {"shards": shards, "version": MDS_VERSION}
    store.write(f"{folder}/{TOKENIZER_FILE}", tokenizer.serialized)
    store.write_json(f"{folder}/{DESCRIPTION_FILE}", full_description)
    store.write(f"{folder}/{INDEX_FILE}", json.dumps(index, sort_keys=True).encode())


def _fingerprint(shards: list[dict[str, Any]]) -> str:
    index_checksum = IndexChecksum()
    index_checksum.update([(each["samples"], each["raw_data"]["bytes"], each["raw_data"]["hashes"]) for each in shards])
    return index_checksum.hexdigest()
