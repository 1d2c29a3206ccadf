"""Sends each tokenized document to the training or validation split, and saves the progress for a resume."""

import collections
import io
import json
import logging
import zipfile
from typing import Any

import numpy as np
import xxhash

from llm.data import mds
from llm.data.dataset import PROGRESS_FILE
from llm.data.prepare.encoder import Encoded
from llm.data.prepare.job import InputCursor, PrepareJob, RecordOrigin
from llm.data.prepare.records import BadRecord, LabeledExample
from llm.errors import UserError
from llm.stores import Store, retry

log = logging.getLogger("dalsegno")

_MAX_LOGGED_BAD_RECORDS = 10


class Packer:
    """One pass over a job's records, with a shard writer for each split.

    A document goes to validation if its hash, a number in [0, 1), is below `val_threshold`. The hash is of its
    token ids, so copies of a document never land in both splits, whatever their file format or part.
    """

    def __init__(self, store: Store, job: PrepareJob, dtype: np.dtype, val_threshold: float) -> None:
        self.store = store
        self.config = job.config
        self.job_key = job.key
        self.val_threshold = val_threshold
        folders = job.split_folders()
        self.writers = {
            split_name: mds.SplitWriter(store, folder, job.seq_len, dtype, job.config.shard_size)
            for split_name, folder in folders.items()
        }
        self.progress_file = f"{folders['train']}/{PROGRESS_FILE}"

        self.cursor = InputCursor(0, 0)
        self.lowest_hash = 1.0
        self.highest_hash = 0.0
        self.num_tokens_read = 0
        self.num_skipped_records = 0
        self.num_empty_documents = 0
        self.changes: collections.Counter[str] = collections.Counter()  # what the readers changed in the input
        self._num_special_tokens = [job.config.bos, job.config.eos].count(True)  # in each document
        self._num_shards_at_last_save = 0

    def add(self, encoded: Encoded, origin: RecordOrigin) -> None:
        """Write one document or example to its split."""
        if isinstance(encoded, BadRecord):
            self._skip_or_raise(f"{origin.location}: {encoded.reason}.")
            return
        has_labels = isinstance(encoded, LabeledExample)
        if any(writer.num_documents and writer.has_labels != has_labels for writer in self.writers.values()):
            raise UserError(
                f"{origin.location}: examples with labels and plain documents cannot share a data set. "
                "Prepare each kind by itself, and mix them as sources."
            )

        token_ids = encoded.token_ids if isinstance(encoded, LabeledExample) else encoded
        document_hash = _hash_to_unit_interval(token_ids)
        self.lowest_hash = min(self.lowest_hash, document_hash)
        self.highest_hash = max(self.highest_hash, document_hash)
        self.num_tokens_read += len(token_ids)
        if origin.changes:
            self.changes.update(origin.changes)
        if len(token_ids) <= self._num_special_tokens:
            self.num_empty_documents += 1

        is_validation = origin.is_validation or document_hash < self.val_threshold
        writer = self.writers["val" if is_validation else "train"]
        writer.num_documents += 1
        if isinstance(encoded, LabeledExample):
            writer.add_example(encoded.token_ids, encoded.labels)
        else:
            writer.add_tokens(token_ids)

    def _skip_or_raise(self, problem: str) -> None:
        if not self.config.skip_bad_records:
            raise UserError(f"{problem} Fix it, or give --skip-bad-records.")
        self.num_skipped_records += 1
        if self.num_skipped_records < _MAX_LOGGED_BAD_RECORDS:
            log.warning(f"Skipping {problem}")
        elif self.num_skipped_records == _MAX_LOGGED_BAD_RECORDS:
            log.warning(f"Skipping {problem} Further ones are only counted.")

    def save_progress(self, cursor: InputCursor) -> None:
        """Store all that `resume` needs to continue from `cursor`, if a shard has been written since the last save."""
        self.cursor = cursor
        num_shards = sum(len(writer.shards) for writer in self.writers.values())
        if num_shards == self._num_shards_at_last_save:
            return
        self._num_shards_at_last_save = num_shards

        # These keys are part of the stored format.
        state: dict[str, Any] = {
            "key": self.job_key,
            "threshold": self.val_threshold,
            "lowest": self.lowest_hash,
            "highest": self.highest_hash,
            "done": self.cursor,
            "tokens_in": self.num_tokens_read,
            "skipped": self.num_skipped_records,
            "empty": self.num_empty_documents,
            "changes": self.changes,
        }
        pending_rows: dict[str, Any] = {}
        for split_name, writer in self.writers.items():
            state[split_name] = writer.state_dict()
            pending_rows[split_name] = np.frombuffer(writer.pending_rows(), np.uint8)
        archive = io.BytesIO()
        np.savez(archive, state=np.frombuffer(json.dumps(state).encode(), np.uint8), **pending_rows)
        retry(lambda: self.store.write(self.progress_file, archive.getvalue()), mds.UPLOAD_TIMEOUT)

    def resume(self) -> bool:
        """Load the progress of an interrupted job with the same input and settings. Returns whether there was one."""
        try:
            with np.load(io.BytesIO(self.store.read(self.progress_file))) as archive:
                members = {name: archive[name].tobytes() for name in archive}
        except (FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError):
            return False
        state = json.loads(members["state"])
        if state["key"] != self.job_key:
            return False

        self.val_threshold = state["threshold"]
        self.lowest_hash = state["lowest"]
        self.highest_hash = state["highest"]
        self.cursor = InputCursor(*state["done"])
        self.num_tokens_read = state["tokens_in"]
        self.num_skipped_records = state["skipped"]
        self.num_empty_documents = state["empty"]
        self.changes = collections.Counter(state.get("changes", {}))
        for split_name, writer in self.writers.items():
            writer.load_state_dict(state[split_name], pending_rows=members[split_name])
        return True

    def close(self) -> None:
        for writer in self.writers.values():
            writer.close()


def _hash_to_unit_interval(token_ids: np.ndarray) -> float:
    top_53_bits = xxhash.xxh3_64_intdigest(token_ids.data) >> 11  # as many as a float holds exactly
    return top_53_bits / 2**53
