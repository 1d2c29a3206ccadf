"""The stored format of a prepared data set: `train/` and `val/`, each with MDS shards, an index and a description."""

import dataclasses
import json
import struct
from typing import Any, NamedTuple

import numpy as np

from llm.data.index import HASH_FUNCTIONS, INDEX_FILE, check_index
from llm.data.mds import MDS_VERSION, decode_tokens, row_bytes
from llm.data.tokenizer import Tokenizer
from llm.errors import Corrupt, UserError, check_version
from llm.stores import Store, open_store
from llm.stores.base import checksum

FORMAT_VERSION = 1
DESCRIPTION_FILE = "dataset.json"
TOKENIZER_FILE = "tokenizer.json"
PROGRESS_FILE = "unfinished.npz"
REPAIR_ADVICE = "Restore it from a copy, or prepare the data again with --overwrite."
# What decoding raises where a shard's bytes are not the rows that its index describes.
DECODING_ERRORS = (ValueError, LookupError, ArithmeticError, TypeError, struct.error)


@dataclasses.dataclass(frozen=True)
class Split:
    """One folder of MDS shards, such as a data set's `train/`, with its parsed `index.json` and `dataset.json`."""

    store: Store
    index: dict[str, Any]
    description: dict[str, Any] | None  # None for shards that another tool wrote

    @property
    def shards(self) -> list[dict[str, Any]]:
        """Each shard's entry in the index."""
        return self.index["shards"]

    @property
    def rows(self) -> int:
        """The number of rows in all shards."""
        return sum(shard["samples"] for shard in self.shards)

    @property
    def fingerprint(self) -> str:
        """A hash of the shards' sizes and checksums, which stays the same when the split is copied elsewhere."""
        return _fingerprint(self.shards)

    def tokenizer(self) -> Tokenizer | None:
        """Load the tokenizer that is stored with the shards. Another tool's shards have none."""
        if self.description is None:
            return None
        try:
            serialized = self.store.read(TOKENIZER_FILE)
        except FileNotFoundError:
            serialized = b""
        if checksum(serialized) != self.description["tokenizer_checksum"]:
            raise Corrupt(f"{self.store.url}/{TOKENIZER_FILE} is missing or damaged. Copy or prepare the data again.")
        return Tokenizer.restore(serialized, self.description["tokenizer"])


class PreparedDataset(NamedTuple):
    """A data set's training split, and its validation split if it has one."""

    train: Split
    val: Split | None


def open_dataset(location: str) -> PreparedDataset | None:
    """Open a data set, or a single split as one without validation. Returns None if `location` holds neither."""
    location = location.rstrip("/")
    single_split = open_split(location)
    if single_split is not None:
        return PreparedDataset(single_split, val=None)

    train = open_split(f"{location}/train")
    if train is not None:
        val = open_split(f"{location}/val") or open_split(f"{location}/validation")
        return PreparedDataset(train, val)

    if any(key.endswith((".mds", PROGRESS_FILE)) for key in open_store(location).list("train")):
        raise UserError(
            f"The data set {location} is unfinished. "
            "Run its `dalsegno prepare` command again; if it was made in parts, then `dalsegno merge`."
        )
    return None


def open_split(location: str) -> Split | None:
    """Read and check a split's index and description. Returns None if there is no index."""
    store = open_store(location)
    index = store.read_json(INDEX_FILE)
    if index is None:
        return None
    check_index(store.url, index)
    description = store.read_json(DESCRIPTION_FILE)
    if description is not None:
        _check_description(store.url, description, index["shards"])
    return Split(store, index, description)


def _check_description(url: str, description: Any, shards: list[dict[str, Any]]) -> None:
    damaged = Corrupt(f"{url}/{DESCRIPTION_FILE} is damaged. {REPAIR_ADVICE}")
    if not isinstance(description, dict):
        raise damaged
    check_version(f"The data set {url}", description.get("version"), FORMAT_VERSION)
    if not all(key in description for key in ("fingerprint", "tokenizer", "tokenizer_checksum")):
        raise damaged
    if description["fingerprint"] != _fingerprint(shards):
        raise Corrupt(f"{url}: {INDEX_FILE} and {DESCRIPTION_FILE} are of different data. Prepare it again.")


def commit_split(
    store: Store, folder: str, shards: list[dict[str, Any]], description: dict[str, Any], tokenizer: Tokenizer
) -> None:
    """Complete a split whose shards are stored. The index is written last, since it makes the folder a split."""
    full_description = {
        **description,
        "format": "dalsegno-data",
        "version": FORMAT_VERSION,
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
    contents = [(shard["samples"], shard["raw_data"]["bytes"], shard["raw_data"]["hashes"]) for shard in shards]
    return checksum(json.dumps(contents, sort_keys=True).encode())


def find_shard_problem(data: bytes, file_entry: dict[str, Any]) -> str | None:
    """Compare a shard file with its `raw_data` or `zip_data` in the index, and say what is wrong, if anything."""
    if len(data) != file_entry["bytes"]:
        return f"has {len(data):,} bytes in place of {file_entry['bytes']:,}"
    if file_entry["hashes"]:
        algorithm = max(file_entry["hashes"])  # one is enough, and the fast xxhash family sorts last
        if HASH_FUNCTIONS[algorithm](data).hexdigest() != file_entry["hashes"][algorithm]:
            return "does not match its checksum"
    return None


def read_shard(store: Store, entry: dict[str, Any]) -> bytes:
    """Read the shard that has this entry in the index, check it, and decompress it if need be."""
    file_entry = entry["zip_data"] or entry["raw_data"]
    try:
        with store.open(file_entry["basename"]) as file:
            data = file.read()
        problem = find_shard_problem(data, file_entry)
    except FileNotFoundError:
        problem = "is missing"

    if problem is None and entry["zip_data"]:
        from streaming.base.compression import decompress

        try:
            data = decompress(entry["compression"], data)
            problem = find_shard_problem(data, entry["raw_data"])
        except Exception:  # Each codec has an error type of its own.
            problem = "cannot be decompressed"

    if problem is not None:
        raise Corrupt(f"The shard {store.url}/{file_entry['basename']} {problem}. {REPAIR_ADVICE}")
    return data


def read_tokens(split: Split, entry: dict[str, Any], shard: bytes, row: int) -> np.ndarray:
    """Decode the token ids of one row of a shard that `read_shard` returned."""
    try:
        data = row_bytes(shard, row)
        if split.description is not None:
            return decode_tokens(data, entry)  # without Streaming, which takes seconds to import
        from streaming.base.format import reader_from_json

        sample = reader_from_json("", None, entry).decode_sample(data)
        return as_token_ids(sample["tokens"]).ravel()
    except DECODING_ERRORS:
        shard_url = f"{split.store.url}/{entry['raw_data']['basename']}"
        raise Corrupt(f"Row {row} of the shard {shard_url} cannot be decoded. {REPAIR_ADVICE}") from None


def as_token_ids(tokens: np.ndarray | bytes) -> np.ndarray:
    """Return a decoded `tokens` column as an array. Older llm-foundry shards hold the raw bytes of int64s."""
    if isinstance(tokens, bytes):
        return np.frombuffer(tokens, np.int64)
    return tokens
