"""A prepared data set as it is stored: `train/` and `val/`, each with shards, an index and a description."""

import dataclasses
import json
import struct
from typing import Any

import numpy as np

from llm.data.index import HASH_FUNCTIONS, INDEX, check_index
from llm.data.mds import decode_tokens, row_bytes
from llm.data.tokenizer import Tokenizer
from llm.errors import Corrupt, UserError, check_version
from llm.stores import Store, open_store
from llm.stores.base import checksum

FORMAT_VERSION = 1
DESCRIPTION = "dataset.json"
TOKENIZER = "tokenizer.json"
PROGRESS = "unfinished.npz"
CURE = "Restore it from a copy, or prepare the data again with --overwrite."
# What decoding raises where a shard's bytes are not the rows that its index describes.
DECODING_ERRORS = (ValueError, LookupError, ArithmeticError, TypeError, struct.error)


@dataclasses.dataclass(frozen=True)
class Split:
    store: Store
    index: dict[str, Any]
    description: dict[str, Any] | None  # None for shards that another tool wrote

    @property
    def shards(self) -> list[dict[str, Any]]:
        return self.index["shards"]

    @property
    def rows(self) -> int:
        return sum(shard["samples"] for shard in self.shards)

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.shards)

    def tokenizer(self) -> Tokenizer | None:
        if self.description is None:
            return None
        try:
            data = self.store.read(TOKENIZER)
        except FileNotFoundError:
            data = b""
        if checksum(data) != self.description["tokenizer_checksum"]:
            raise Corrupt(f"{self.store.url}/{TOKENIZER} is missing or damaged. Copy or prepare the data again.")
        return Tokenizer.restore(data, self.description["tokenizer"])


def fingerprint(shards: list[dict[str, Any]]) -> str:
    identity = [(shard["samples"], shard["raw_data"]["bytes"], shard["raw_data"]["hashes"]) for shard in shards]
    return checksum(json.dumps(identity, sort_keys=True).encode())


def shard_fault(data: bytes, info: dict[str, Any]) -> str | None:
    """What is wrong with a shard file, by its entry in the index."""
    if len(data) != info["bytes"]:
        return f"has {len(data):,} bytes in place of {info['bytes']:,}"
    for algorithm, expected in sorted(info["hashes"].items(), reverse=True)[:1]:
        if HASH_FUNCTIONS[algorithm](data).hexdigest() != expected:
            return "does not match its checksum"
    return None


def read_shard(store: Store, entry: dict[str, Any]) -> bytes:
    """One shard, checked and unpacked."""
    stored = entry["zip_data"] or entry["raw_data"]
    try:
        with store.open(stored["basename"]) as file:
            data = file.read()
        fault = shard_fault(data, stored)
    except FileNotFoundError:
        fault = "is missing"
    if fault is None and entry["zip_data"]:
        from streaming.base.compression import decompress

        try:
            data = decompress(entry["compression"], data)
            fault = shard_fault(data, entry["raw_data"])
        except Exception:  # Each codec has an error type of its own.
            fault = "cannot be unpacked"
    if fault is not None:
        raise Corrupt(f"The shard {store.url}/{stored['basename']} {fault}. {CURE}")
    return data


def read_tokens(split: Split, entry: dict[str, Any], shard: bytes, row: int) -> np.ndarray:
    """The token ids of one row of a shard that `read_shard` gave."""
    try:
        data = row_bytes(shard, row)
        if split.description is not None:
            return decode_tokens(data, entry)  # without Streaming, which takes seconds to import
        from streaming.base.format import reader_from_json

        ids = reader_from_json("", None, entry).decode_sample(data)["tokens"]
        return np.frombuffer(ids, np.int64) if isinstance(ids, bytes) else ids.ravel()
    except DECODING_ERRORS:
        name = f"{split.store.url}/{entry['raw_data']['basename']}"
        raise Corrupt(f"Row {row} of the shard {name} cannot be decoded. {CURE}") from None


def open_split(location: str) -> Split | None:
    store = open_store(location)
    index = store.read_json(INDEX)
    if index is None:
        return None
    check_index(store.url, index)
    description = store.read_json(DESCRIPTION)
    if description is not None:
        damaged = Corrupt(f"{store.url}/{DESCRIPTION} is damaged. {CURE}")
        if not isinstance(description, dict):
            raise damaged
        check_version(f"The data set {store.url}", description.get("version"), FORMAT_VERSION)
        if not description.keys() >= {"fingerprint", "tokenizer", "tokenizer_checksum"}:
            raise damaged
        if description["fingerprint"] != fingerprint(index["shards"]):
            raise Corrupt(f"{store.url}: {INDEX} and {DESCRIPTION} are of different data. Prepare it again.")
    return Split(store, index, description)


def open_dataset(location: str) -> tuple[Split, Split | None] | None:
    """The training and validation splits at a location, which may also be a single split. None if it holds neither."""
    location = location.rstrip("/")
    if split := open_split(location):
        return split, None
    if train := open_split(f"{location}/train"):
        return train, open_split(f"{location}/val") or open_split(f"{location}/validation")
    if any(key.endswith((".mds", PROGRESS)) for key in open_store(location).list("train")):
        cure = "Run its `dalsegno prepare` command again; if it was made in parts, then `dalsegno merge`."
        raise UserError(f"The data set {location} is unfinished. {cure}")
    return None


def publish(
    store: Store, folder: str, shards: list[dict[str, Any]], about: dict[str, Any], tokenizer: Tokenizer
) -> None:
    """Complete a split. The index comes last, since it is what makes the folder a data set."""
    identity = {"format": "dalsegno-data", "version": FORMAT_VERSION, "fingerprint": fingerprint(shards)}
    coding = {"tokenizer": tokenizer.describe(), "tokenizer_checksum": checksum(tokenizer.serialized)}
    store.write(f"{folder}/{TOKENIZER}", tokenizer.serialized)
    store.write_json(f"{folder}/{DESCRIPTION}", about | identity | coding | {"rows": sum(s["samples"] for s in shards)})
    store.write(f"{folder}/{INDEX}", json.dumps({"shards": shards, "version": 2}, sort_keys=True).encode())
