"""Sends each tokenized document to the training or validation split, and saves the progress for a resume."""

import collections
import io
import json
import logging
import zipfile
from typing import Any, NamedTuple

import numpy as np
import xxhash

from llm.data import mds
from llm.data.dataset import PROGRESS_FILE
from llm.data.prepare.best_fit import ExamplePool, Row
from llm.data.prepare.chat_encoder import ChatExamples, UnusedConversation
from llm.data.prepare.encoder import Encoded
from llm.data.prepare.job import InputCursor, PrepareJob, RecordOrigin
from llm.data.prepare.output import Output
from llm.data.prepare.records import BadRecord, LabeledExample
from llm.errors import UserError

log = logging.getLogger("dalsegno")

_MAX_LOGGED_BAD_RECORDS = 10
# What is counted of conversations, by its key in a description and in a report.
CHAT_COUNTS = ("too_long", "no_assistant_turn", "split_conversations")
_RECORD_KINDS = {"documents": "plain documents", "examples": "examples with labels", "chat": "conversations"}


class ExistingSet(NamedTuple):
    """What the documents that are added to a data set must respect."""

    record_kind: str
    held_out_hashes: np.ndarray  # the `document_hash` of each validation document, sorted


class Packer:
    """One pass over a job's records, with a shard writer for each split.

    A document goes to validation if its hash, a number in [0, 1), is below `val_threshold`. The hash is of its
    token ids, so copies of a document never land in both splits, whatever their file format or part.
    """

    def __init__(
        self, output: Output, job: PrepareJob, dtype: np.dtype, val_threshold: float, adds_to: ExistingSet | None = None
    ) -> None:
        self.store = output.store
        self.config = job.config
        first_numbers = output.first_shard_numbers()
        # Progress is resumed only by the same job, beside the same older shards.
        self.job_key = job.key_with_template
        if adds_to is not None or any(first_numbers.values()):
            self.job_key += json.dumps([first_numbers, adds_to is not None], sort_keys=True)
        self.val_threshold = val_threshold
        folders = output.folders
        self.writers = {
            split_name: mds.SplitWriter(
                self.store, folder, job.seq_len, dtype, job.config.shard_size, first_numbers[split_name]
            )
            for split_name, folder in folders.items()
        }
        self._pools = {split_name: ExamplePool(job.seq_len) for split_name in folders}
        self.progress_file = f"{folders['train']}/{PROGRESS_FILE}"

        self.cursor = InputCursor(0, 0)
        self.lowest_hash = 1.0
        self.highest_hash = 0.0
        self.num_tokens_read = 0
        self.num_skipped_records = 0
        self.num_empty_documents = 0
        self.changes: collections.Counter[str] = collections.Counter()  # what the readers changed in the input
        self.record_kind = adds_to.record_kind if adds_to else None  # a key of _RECORD_KINDS, from the first record on
        self._held_out_hashes = adds_to.held_out_hashes if adds_to else np.empty(0)
        self.num_held_out_copies = 0
        self.chat_counts = dict.fromkeys(CHAT_COUNTS, 0)
        self._num_special_tokens = [job.config.bos, job.config.eos].count(True)  # in each document
        self._num_shards_at_last_save = 0

    def add(self, encoded: Encoded, origin: RecordOrigin) -> None:
        """Write one document or example to its split."""
        if isinstance(encoded, BadRecord):
            self._skip_or_raise(f"{origin.location}: {encoded.reason}.")
            return
        if isinstance(encoded, UnusedConversation):
            self._check_kind("chat", origin)
            if self.chat_counts[encoded.reason] == 0:
                problem = "is too long" if encoded.reason == "too_long" else "has no assistant turn to train on"
                log.warning(f"Leaving out {origin.location}: the conversation {problem}. Others like it are counted.")
            self.chat_counts[encoded.reason] += 1
        elif isinstance(encoded, ChatExamples):
            self._check_kind("chat", origin)
            if len(encoded.examples) > 1:
                self.chat_counts["split_conversations"] += 1
            self._add_examples(encoded.examples, origin)
        elif isinstance(encoded, LabeledExample):
            self._check_kind("examples", origin)
            self._add_examples([encoded], origin)
        else:
            self._check_kind("documents", origin)
            split_name = self._assign_split(encoded, origin)
            if split_name is not None:
                self.num_tokens_read += len(encoded)
                self.writers[split_name].add_tokens(encoded)

    def _check_kind(self, kind: str, origin: RecordOrigin) -> None:
        if self.record_kind is not None and self.record_kind != kind:
            raise UserError(
                f"{origin.location}: {_RECORD_KINDS[kind]} and {_RECORD_KINDS[self.record_kind]} cannot share a data "
                "set. Prepare each kind by itself, and mix them as sources."
            )
        self.record_kind = kind

    def _assign_split(self, token_ids: np.ndarray, origin: RecordOrigin) -> str | None:
        """Choose a document's split, and count the document. None for a copy of one that is held out already."""
        hash_value = document_hash(token_ids)
        if len(self._held_out_hashes):
            index = np.searchsorted(self._held_out_hashes, hash_value)
            if index < len(self._held_out_hashes) and self._held_out_hashes[index] == hash_value:
                self.num_held_out_copies += 1
                return None
        self.lowest_hash = min(self.lowest_hash, hash_value)
        self.highest_hash = max(self.highest_hash, hash_value)
        if origin.changes:
            self.changes.update(origin.changes)
        if len(token_ids) <= self._num_special_tokens:
            self.num_empty_documents += 1
        split_name = "val" if origin.is_validation or hash_value < self.val_threshold else "train"
        self.writers[split_name].num_documents += 1
        return split_name

    def _add_examples(self, examples: list[LabeledExample], origin: RecordOrigin) -> None:
        """Write the examples of one record, all to the same split."""
        split_name = self._assign_split(examples[-1].token_ids, origin)
        if split_name is None:
            return
        writer = self.writers[split_name]
        for example in examples:
            self.num_tokens_read += len(example.token_ids)
            if self.config.pack:
                _write_rows(writer, self._pools[split_name].add(example))
            elif self.record_kind == "chat":
                _write_rows(writer, [[example]])
            else:
                writer.add_example(example.token_ids, example.labels)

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
            "kind": self.record_kind,
            "chat": self.chat_counts,
            "held_out_copies": self.num_held_out_copies,
        }
        pending_rows: dict[str, Any] = {}
        for split_name, writer in self.writers.items():
            state[split_name] = writer.state_dict()
            pending_rows[split_name] = np.frombuffer(writer.pending_rows(), np.uint8)
            for name, data in self._pools[split_name].state_dict().items():
                pending_rows[f"{split_name}_pool_{name}"] = np.frombuffer(data, np.uint8)
        archive = io.BytesIO()
        np.savez(archive, state=np.frombuffer(json.dumps(state).encode(), np.uint8), **pending_rows)
        self.store.write(self.progress_file, archive.getvalue())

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
            prefix = f"{split_name}_pool_"
            pool_state = {name.removeprefix(prefix): data for name, data in members.items() if name.startswith(prefix)}
            if pool_state:
                self._pools[split_name].load_state_dict(pool_state, writer.dtype)
        # Release 1 stored none of these.
        has_labels = any(writer.has_labels for writer in self.writers.values())
        self.record_kind = state.get("kind", "examples" if has_labels else "documents")
        self.chat_counts = state.get("chat", self.chat_counts)
        self.num_held_out_copies = state.get("held_out_copies", 0)
        return True

    def finish(self) -> None:
        """Pack the examples that are still waiting, and store each split's last shard."""
        for split_name, writer in self.writers.items():
            _write_rows(writer, self._pools[split_name].drain())
            writer.finish()

    def close(self) -> None:
        for writer in self.writers.values():
            writer.close()


def _write_rows(writer: mds.SplitWriter, rows: list[Row]) -> None:
    for row in rows:
        writer.add_examples([example.token_ids for example in row], [example.labels for example in row])


def record_kind_of(description: dict[str, Any]) -> str:
    """Which kind of record a data set was made from."""
    if "chat" in description:
        return "chat"
    return "examples" if description["kind"] == "examples" else "documents"


def document_hash(token_ids: np.ndarray) -> float:
    """A hash of a document's token ids, as a number in [0, 1)."""
    top_53_bits = xxhash.xxh3_64_intdigest(token_ids.data) >> 11  # as many as a float holds exactly
    return top_53_bits / 2**53
