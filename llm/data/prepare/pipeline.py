"""`dalsegno prepare`: tokenize raw files into a data set of MDS shards."""

import contextlib
import dataclasses
import functools
import json
import logging
import math
import os
from collections.abc import Iterator
from typing import Any

from llm.data.dataset import DESCRIPTION_FILE, open_split
from llm.data.index import INDEX_FILE
from llm.data.prepare.encoder import RecordEncoder
from llm.data.prepare.job import OnProgress, PrepareJob
from llm.data.prepare.output import NewSplit, Output
from llm.data.prepare.packing import ExistingSet, Packer
from llm.data.prepare.records import CHANGES
from llm.data.prepare.report import build_report, describe_left_out
from llm.data.tokenizer import Tokenizer, train_tokenizer
from llm.errors import RunError, UserError
from llm.stores import Store, open_store

log = logging.getLogger("dalsegno")

DEFAULT_VAL_FRACTION = 0.01


def prepare(
    job: PrepareJob,
    out: str,
    *,
    workers: int | None = None,
    overwrite: bool = False,
    progress: OnProgress | None = None,
) -> dict[str, Any]:
    """Write the data set, or finish writing it after an interruption, and return its report."""
    store = open_store(out)
    output = Output(store, job.part.split_folders())
    if job.val_inputs and job.config.val_fraction:
        raise UserError("Give --val or --val-fraction, not both.")

    Output(store).finish_replacing()
    if job.part.total > 1:
        output.finish_replacing()
    if not overwrite:
        job = job.with_rules_of(store.read_json(f"{output.folders['train']}/{DESCRIPTION_FILE}") or {})
    if not overwrite and _is_up_to_date(output, job):
        log.info(f"{out} is up to date.")
        return build_report(output)
    output.refuse_unrelated_files()
    if not overwrite:
        _refuse_other_data_set(store, job)

    tokenizer = _load_or_train_tokenizer(job)
    encoder = RecordEncoder(tokenizer, job.config, job.seq_len)
    write = functools.partial(write_shards, output, job, encoder, workers, progress)

    val_fraction = _val_fraction(job)
    packer = write(val_threshold=val_fraction, resume=True)
    has_empty_split = any(writer.num_tokens == 0 for writer in packer.writers.values())
    if has_empty_split and val_fraction and job.part.total == 1:
        val_threshold = _threshold_to_fill_both_splits(packer, val_is_required=job.config.val_fraction is not None)
        # A single document that went to training is already where it belongs.
        if val_threshold > 0 or packer.writers["val"].num_tokens > 0:
            packer = write(val_threshold=val_threshold, resume=False)

    if packer.record_kind == "chat":
        tokenizer = _with_stop_id(tokenizer, encoder.chat.end_of_turn_id())
    output.publish(describe_splits(job, packer), tokenizer, job.input_hashes())
    return build_report(output)


def usable_cores() -> int:
    """Count the CPU cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _is_up_to_date(output: Output, job: PrepareJob) -> bool:
    """Whether the store holds this very job's data set, with every shard present and of the right size."""
    store = output.store
    description = store.read_json(f"{output.folders['train']}/{DESCRIPTION_FILE}") or {}
    if description.get("job", {}).get("key") != job.key or _has_other_template(description, job):
        return False
    files = output.files()
    for split_name in description["splits"]:
        folder = job.part.split_folders()[split_name]
        split = open_split(f"{store.url}/{folder}")
        if split is None:
            return False
        for shard in split.shards:
            file = files.get(f"{folder}/{shard.raw.basename}")
            if file is None or file.size != shard.raw.bytes:
                return False
    return True


def _has_other_template(description: dict[str, Any], job: PrepareJob) -> bool:
    return "chat" in description and description["chat"]["key"] != job.chat_key


def _refuse_other_data_set(store: Store, job: PrepareJob) -> None:
    """Refuse to replace a data set made from other paths or settings, since a run may depend on it.

    Input that was edited in place does replace its own data set, unless other files were appended to that.
    """
    this_job = json.loads(json.dumps(job.describe()))  # as it would be read back
    for folder in {"train", job.part.split_folders()["train"]}:
        description = store.read_json(f"{folder}/{DESCRIPTION_FILE}") or {}
        stored_job = description.get("job", {})
        differs = any(stored_job.get(key) != this_job[key] for key in ("inputs", "settings"))
        differs = differs or _has_other_template(description, job) or "appended" in description
        if differs and store.read_json(f"{folder}/{INDEX_FILE}"):
            raise UserError(
                f"{store.url} holds a data set made from other inputs or settings. "
                "Choose another --out, or give --overwrite to replace it, or --append to add to it."
            )


def _load_or_train_tokenizer(job: PrepareJob) -> Tokenizer:
    if job.pretrained_tokenizer is not None:
        return job.pretrained_tokenizer
    return job.with_chat_template(train_tokenizer(str(job.config.tokenizer), job.tokenizer_training_text()))


def _with_stop_id(tokenizer: Tokenizer, token_id: int | None) -> Tokenizer:
    if token_id is None or token_id in tokenizer.stop_ids:
        return tokenizer
    tokenizer = tokenizer.copy()
    tokenizer.extras = dataclasses.replace(tokenizer.extras, stop_ids=[*tokenizer.extras.stop_ids, token_id])
    return tokenizer


def _val_fraction(job: PrepareJob) -> float:
    if job.config.val_fraction is not None:
        return job.config.val_fraction
    if any(file.is_validation for file in job.files):
        return 0.0
    return DEFAULT_VAL_FRACTION


def write_shards(
    output: Output,
    job: PrepareJob,
    encoder: RecordEncoder,
    num_workers: int | None,
    on_progress: OnProgress | None,
    *,
    val_threshold: float,
    resume: bool,
    adds_to: ExistingSet | None = None,
) -> Packer:
    """Read, tokenize and pack the input once. The packer that is returned has the counts and the list of shards."""
    packer = Packer(output, job, encoder.dtype, val_threshold, adds_to)
    if resume and packer.resume():
        log.info(f"Resuming after the {packer.num_tokens_read:,} tokens that an earlier run of this command wrote.")
    else:
        output.delete_unfinished()

    with contextlib.closing(packer), _disable_tokenizers_parallelism():
        records = job.records(packer.cursor, on_progress)
        for batch in encoder.encode_all(records, num_workers or usable_cores()):
            for origin, encoded in batch:
                packer.add(encoded, origin)
            last_origin, _ = batch[-1]
            packer.save_progress(last_origin.next_cursor)
        packer.finish()

    if packer.num_tokens_read == 0:
        inputs = ", ".join(job.inputs)
        if left_out := describe_left_out(inputs, packer.chat_counts, job.seq_len):
            raise UserError(f"{left_out} None is left.")
        if packer.num_held_out_copies:
            raise UserError(f"Every document in {inputs} is in the validation split already, so none is added.")
        scope = " for this part" if job.part.total > 1 else ""
        raise UserError(f"There is no document in {inputs}{scope}.")
    return packer


@contextlib.contextmanager
def _disable_tokenizers_parallelism() -> Iterator[None]:
    """Turn off the thread pool of `tokenizers`. Our workers fill the cores, so it would only hand work around."""
    previous_value = os.environ.get("TOKENIZERS_PARALLELISM")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    try:
        yield
    finally:
        os.environ["TOKENIZERS_PARALLELISM"] = previous_value or "true"


def _threshold_to_fill_both_splits(packer: Packer, val_is_required: bool) -> float:
    """Return the threshold that moves one document into the empty split, or 0 if there is only one document.

    With few documents, chance can leave either split empty.
    """
    if packer.lowest_hash < packer.highest_hash:
        if packer.writers["train"].num_tokens == 0:
            return packer.highest_hash
        return math.nextafter(packer.lowest_hash, 1)

    advice = "To have one, cut the text up with --text-unit paragraph or line, or give --val FILE."
    if val_is_required:
        raise UserError(f"A single document cannot be split for validation. {advice}")
    log.warning(f"The input is a single document, so there is no validation split. {advice}")
    return 0.0


def describe_splits(job: PrepareJob, packer: Packer) -> dict[str, NewSplit]:
    """Check the counts, and return each split that has any rows, with its description."""
    num_tokens_written = sum(writer.num_tokens for writer in packer.writers.values())
    if num_tokens_written != packer.num_tokens_read:
        raise RunError(
            f"{packer.num_tokens_read:,} tokens were read and {num_tokens_written:,} written. "
            "This is a bug in dalsegno."
        )
    if packer.writers["train"].num_tokens == 0:
        raise UserError("Every document went to validation. Lower --val-fraction, or use fewer parts.")
    if packer.num_empty_documents:
        log.warning(f"Empty documents are kept, as their special tokens alone: {packer.num_empty_documents:,}.")
    if left_out := describe_left_out(", ".join(job.inputs), packer.chat_counts, job.seq_len):
        log.warning(left_out)

    splits = {}
    split_names = [name for name in ("val", "train") if packer.writers[name].num_tokens]
    for split_name in split_names:
        writer = packer.writers[split_name]
        description = {
            "kind": "examples" if writer.has_labels else "packed",
            "seq_len": job.seq_len,
            "dtype": writer.dtype.name,
            "documents": writer.num_documents,
            "tokens": writer.num_tokens,
            "tokens_in": packer.num_tokens_read,
            "skipped_records": packer.num_skipped_records,
            **{key: packer.changes[key] for key in CHANGES},
            "splits": split_names,
            "eos": job.config.eos,
            "bos": job.config.bos,
            "job": job.describe(),
        }
        if packer.record_kind == "chat":
            description["chat"] = {"key": job.chat_key, "counts": packer.chat_counts}
        if writer.has_labels and job.config.pack:
            description["packed_examples"] = True
        splits[split_name] = NewSplit(writer.shards, description)
    return splits
