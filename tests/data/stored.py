"""Reads shards with Streaming's own reader."""

import json
from pathlib import Path

from streaming.base.format import reader_from_json


def stored_rows(split, column="tokens"):
    shards = json.loads((Path(split) / "index.json").read_text())["shards"]
    readers = [reader_from_json(str(split), None, shard) for shard in shards]
    return [reader[row][column].tolist() for reader in readers for row in range(len(reader))]


def stored_ids(split):
    return [token for row in stored_rows(split) for token in row]


def stored_documents(split):
    """For the `bytes` tokenizer."""
    *documents, rest = "".join(map(chr, stored_ids(split))).split(chr(256))
    assert not rest
    return [document.encode("latin-1").decode() for document in documents]


def shard_bytes(folder):
    files = {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*.mds")}
    assert files
    return files
