"""One pass over the encoded records: choose each document's split, pack it, count it, and note the progress."""

import io
import json
import logging
import zipfile
from typing import Any

import numpy as np
import xxhash

from llm.config.data import PrepareConfig
from llm.data.dataset import PROGRESS
from llm.data.encoding import Encoded
from llm.data.mds import PATIENCE, SplitWriter
from llm.data.records import Bad, Example
from llm.errors import UserError
from llm.stores import Store, retry

log = logging.getLogger("dalsegno")
_SHOWN_BAD = 10


class Packer:
    def __init__(
        self, store: Store, folders: dict[str, str], config: PrepareConfig, seq_len: int, dtype: np.dtype, key: str
    ) -> None:
        self.store, self.config, self.key = store, config, key
        self.writers = {name: SplitWriter(store, at, seq_len, dtype, config.shard_size) for name, at in folders.items()}
        self.progress_key = f"{folders['train']}/{PROGRESS}"
        self.threshold = 0.0  # a document whose hash, as a fraction, is below this goes to validation
        self.lowest, self.highest = 1.0, 0.0
        self.done = (0, 0)  # the next file, and the next record in it
        self.tokens_in = self.skipped = self.empty = 0
        self._noted_shards = 0

    def add(self, encoded: Encoded, place: str, validation: bool) -> None:
        if isinstance(encoded, Bad):
            self._skip(f"{place}: {encoded.reason}.")
            return
        labelled, ids = isinstance(encoded, Example), encoded.ids if isinstance(encoded, Example) else encoded
        if any(writer.documents and writer.labelled != labelled for writer in self.writers.values()):
            cure = "Prepare each kind by itself, and mix them as sources."
            raise UserError(f"{place}: examples with labels and plain documents cannot share a data set. {cure}")
        # By content, so that a repeated document never lands on both sides, whatever the format or the part.
        level = (xxhash.xxh3_64_intdigest(ids.data) >> 11) / 2**53
        self.lowest, self.highest = min(self.lowest, level), max(self.highest, level)
        writer = self.writers["val" if validation or level < self.threshold else "train"]
        self.tokens_in += len(ids)
        self.empty += len(ids) <= self.config.eos + self.config.bos
        writer.documents += 1
        if isinstance(encoded, Example):
            writer.add_example(*encoded)
        else:
            writer.add_tokens(ids)

    def _skip(self, problem: str) -> None:
        if not self.config.skip_bad_records:
            raise UserError(f"{problem} Mend it, or give --skip-bad-records.")
        self.skipped += 1
        if self.skipped <= _SHOWN_BAD:
            log.warning(
                f"Skipping {problem}" + (" Further ones are only counted." if self.skipped == _SHOWN_BAD else "")
            )

    def note_progress(self, done: tuple[int, int]) -> None:
        """Store where the work stands, if a shard has been written since the last time."""
        self.done, shards = done, sum(len(writer.shards) for writer in self.writers.values())
        if shards == self._noted_shards:
            return
        self._noted_shards = shards
        state: dict[str, Any] = {name: getattr(self, name) for name in _KEPT}
        arrays: dict[str, Any] = {}
        for name, writer in self.writers.items():
            state[name], body = writer.state()
            arrays[name] = np.frombuffer(body, np.uint8)
        buffer = io.BytesIO()
        np.savez(buffer, state=np.frombuffer(json.dumps(state).encode(), np.uint8), **arrays)
        retry(lambda: self.store.write(self.progress_key, buffer.getvalue()), PATIENCE)

    def resume(self) -> bool:
        """Take up an interrupted pass over the same input with the same settings, if there is one."""
        try:
            with np.load(io.BytesIO(self.store.read(self.progress_key))) as stored:
                arrays = {name: stored[name].tobytes() for name in stored}
        except (FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError):
            return False
        state = json.loads(arrays["state"])
        if state["key"] != self.key:
            return False
        for name in _KEPT:
            setattr(self, name, state[name])
        for name, writer in self.writers.items():
            writer.restore(state[name], arrays[name])
        self.done = (state["done"][0], state["done"][1])
        return True

    def close(self) -> None:
        for writer in self.writers.values():
            writer.close()


_KEPT = ("key", "threshold", "lowest", "highest", "done", "tokens_in", "skipped", "empty")
