"""A made-up data set of any size, and a read-only S3 server on loopback that holds it without the disk space.

The index is real and names every shard. All shards have the same content, so one file serves for them all.
"""

import contextlib
import http.server
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from llm.data.dataset import commit_split
from llm.data.mds import SplitWriter
from llm.data.tokenizer import load_tokenizer
from llm.stores import open_store

ROW_LENGTH = 4096
_ONE_SHARD = "shard.00000.mds"


def write_dataset(folder: Path, num_tokens: float, shard_size: int) -> int:
    """Write the training split of a data set with at least `num_tokens` tokens. Returns the number of its shards."""
    store = open_store(folder)
    tokenizer = load_tokenizer("bytes")
    token_ids = np.random.default_rng(0).integers(tokenizer.vocab_size, size=shard_size // 2, dtype=np.uint16)
    with contextlib.closing(SplitWriter(store, "train", ROW_LENGTH, np.dtype(np.uint16), shard_size)) as writer:
        writer.add_tokens(token_ids)
        writer.finish()
    entry = writer.shards[0]

    tokens_per_shard = entry["samples"] * ROW_LENGTH
    num_shards = -(-int(num_tokens) // tokens_per_shard)
    entries = []
    for number in range(num_shards):
        entries.append(entry | {"raw_data": entry["raw_data"] | {"basename": f"shard.{number:05}.mds"}})
    description = {
        "kind": "packed",
        "seq_len": ROW_LENGTH,
        "tokens": num_shards * tokens_per_shard,
        "eos": True,
        "splits": ["train"],
    }
    commit_split(store, "train", entries, description, tokenizer)
    return num_shards


@contextlib.contextmanager
def serve(root: Path, latency: float) -> Iterator[str]:
    """Serve the folders in `root` as buckets, with `latency` seconds added to every request. Yields the endpoint."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            time.sleep(latency)
            path = root / re.sub(r"shard\.\d+\.mds$", _ONE_SHARD, self.path.lstrip("/"))
            if ".." in path.parts or not path.is_file():
                self._send_head(404, 0)
                return
            size = path.stat().st_size
            start = 0
            end = size
            if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                start = int(asked[1])
                end = min(int(asked[2]) + 1, size)
                self._send_head(206, end - start, content_range=f"bytes {start}-{end - 1}/{size}")
            else:
                self._send_head(200, size)
            if self.command == "GET":
                with path.open("rb") as file:
                    self.connection.sendfile(file, start, end - start)

        do_HEAD = do_GET

        def handle(self) -> None:
            with contextlib.suppress(ConnectionError):  # a rank ends with downloads under way
                super().handle()

        def log_message(self, *_: object) -> None:
            pass

        def _send_head(self, status: int, length: int, content_range: str | None = None) -> None:
            self.send_response(status)
            self.send_header("Content-Length", str(length))
            self.send_header("ETag", '"made-up"')
            self.send_header("Last-Modified", self.date_time_string(0))
            if content_range is not None:
                self.send_header("Content-Range", content_range)
            self.end_headers()

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
