"""A prepared data set as it is stored: `train/` and `val/`, each with shards, an index and a description."""

import dataclasses
import hashlib
import json
import re
from typing import Any

import xxhash

from llm.data.tokenizer import Tokenizer
from llm.errors import Corrupt, UserError, check_version
from llm.stores import Store, open_store
from llm.stores.base import checksum

FORMAT_VERSION = 1
INDEX, DESCRIPTION, TOKENIZER, PROGRESS = "index.json", "dataset.json", "tokenizer.json", "unfinished.npz"
CURE = "Restore it from a copy, or prepare the data again with --overwrite."
# The MDS encodings that decode to plain data. Others, such as `pkl`, can run code.
_SAFE_ENCODING = re.compile(r"ndarray(:\w+(:[\d,]+)?)?|bytes|str(_int|_float|_decimal)?|int|(u?int|float)\d+")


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
        hasher = getattr(xxhash if algorithm.startswith("xxh") else hashlib, algorithm)
        if hasher(data).hexdigest() != expected:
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


def _check_columns(url: str, shard: dict[str, Any]) -> None:
    """Refuse a shard unless every column that Streaming would decode is plain data."""
    if shard.get("format") != "mds":
        raise UserError(f"{url}/{INDEX} lists a shard in the format {shard.get('format')!r}. Only MDS is read.")
    names = shard.get("column_names", [])
    encodings = shard.get("column_encodings", [])
    if len(names) != len(encodings):
        raise UserError(f"{url}/{INDEX} lists {len(names)} columns and {len(encodings)} encodings for one shard.")
    for name, encoding in zip(names, encodings, strict=True):
        if not _SAFE_ENCODING.fullmatch(str(encoding)):
            found = f"the column {name!r} is stored as {encoding}"
            raise UserError(f"{url}: {found}. Only arrays, numbers and text are read; a pickle can run code.")
        if names.count(name) > 1:
            raise UserError(f"{url}/{INDEX} has two columns named {name!r}, so it is not clear which to read.")
    if "tokens" not in names or not encodings[names.index("tokens")].startswith(("ndarray", "bytes")):
        raise UserError(f"{url} has no `tokens` column, only {', '.join(names)}. Tokenize it first.")


def open_split(location: str) -> Split | None:
    store = open_store(location)
    index = store.read_json(INDEX)
    if index is None:
        return None
    if not isinstance(index, dict) or index.get("version") != 2 or not index.get("shards"):
        raise UserError(f"{store.url}/{INDEX} is not an MDS index of version 2 with at least one shard.")
    for shard in index["shards"]:
        _check_columns(store.url, shard)
        names = [shard[part]["basename"] for part in ("raw_data", "zip_data") if shard[part]]
        if any(name.startswith("/") or ".." in name.split("/") for name in names):
            raise UserError(f"{store.url}/{INDEX} names a shard outside its folder: {names[0]}.")
    description = store.read_json(DESCRIPTION)
    if description is not None:
        check_version(f"The data set {store.url}", description.get("version"), FORMAT_VERSION)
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
