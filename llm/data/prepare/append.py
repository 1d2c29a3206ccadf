"""`dalsegno prepare --append`: add files to a data set, after its shards and without touching its validation split."""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from llm.config.data import PrepareConfig
from llm.data.dataset import Split, open_dataset
from llm.data.mds_reader import read_row
from llm.data.prepare.encoder import RecordEncoder
from llm.data.prepare.job import JobFile, OnProgress, PrepareJob, input_name
from llm.data.prepare.output import NewSplit, Output
from llm.data.prepare.packing import ExistingSet, document_hash, record_kind_of
from llm.data.prepare.pipeline import describe_splits, write_shards
from llm.data.prepare.report import HELD_OUT_COPIES, add_up, build_report
from llm.data.shard_files import open_shard
from llm.data.tokenizer import Tokenizer, load_tokenizer
from llm.errors import UserError
from llm.stores import open_store

log = logging.getLogger("dalsegno")


@dataclasses.dataclass(frozen=True)
class _AppendJob(PrepareJob):
    """A job that reads only those of its files that the data set does not hold yet."""

    known_inputs: dict[str, str] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def part_files(self) -> list[JobFile]:
        known_hashes = set(self.known_inputs.values())
        new_files = []
        for job_file in self.files:
            if self.input_hash(job_file.file) in known_hashes:
                continue
            name = job_file.file.name
            if input_name(job_file.file) in self.known_inputs:
                raise UserError(
                    f"{name} has changed since it went into {self.out}, and adding it again would repeat its old "
                    "documents. Put what is new into a file of another name, or start over with --overwrite."
                )
            if job_file.is_validation:
                raise UserError(
                    f"{name} is for validation, and --append keeps the validation split as it is. "
                    "Leave it out, and name it under data.validation."
                )
            new_files.append(job_file)
        return new_files


def append(
    inputs: Sequence[str],
    out: str,
    config: PrepareConfig,
    seq_len: int | None = None,
    val_inputs: Sequence[str] = (),
    *,
    workers: int | None = None,
    progress: OnProgress | None = None,
) -> dict[str, Any]:
    """Add the files that the data set at `out` does not hold yet to its training split, and return its report."""
    output = Output(open_store(out))
    output.finish_replacing()
    dataset = open_dataset(out)
    tokenizer = dataset.train.tokenizer() if dataset else None
    if dataset is None or tokenizer is None:
        raise UserError(f"--append needs a data set that `dalsegno prepare` made, and {out} holds none.")
    output.refuse_unrelated_files()
    old_description = dataset.train.description or {}

    known_inputs = output.read_inputs()
    config = _with_settings_of_set(config, seq_len, old_description, tokenizer)
    job = _AppendJob(
        inputs,
        old_description["seq_len"],
        config,
        val_inputs,
        tokenizer=tokenizer,
        out=out,
        known_inputs=known_inputs or {},
    )
    if job.pretrained_tokenizer and job.pretrained_tokenizer.chat_template != tokenizer.chat_template:
        raise UserError(f"--chat-template differs from the template of {out}. Leave it out.")
    if known_inputs is None or old_description.get("has_unrecorded_inputs"):
        _refuse_unrecorded_inputs(job, old_description)
    if not job.part_files:
        log.info(f"{out} is up to date: it holds all of these files.")
        return build_report(output)
    log.info(
        f"Files to add to {out}: {len(job.part_files):,}. Already in it: {len(job.files) - len(job.part_files):,}."
    )

    packer = write_shards(
        output,
        job,
        RecordEncoder(tokenizer, config, job.seq_len),
        workers,
        progress,
        val_threshold=0.0,
        resume=True,
        adds_to=ExistingSet(record_kind_of(old_description), _held_out_hashes(dataset.val, tokenizer)),
    )
    if packer.num_held_out_copies:
        log.warning(f"Documents that the validation split holds already are left out: {packer.num_held_out_copies:,}.")
    added = describe_splits(job, packer)["train"]
    description = add_up([old_description, added.description | {HELD_OUT_COPIES: packer.num_held_out_copies}])
    for key in ("documents", "tokens"):
        description[key] = old_description[key] + added.description[key]
    description["appended"] = [*old_description.get("appended", []), added.description["job"]]
    # A checkpoint of release 1 does not say how large its data was, and its order depends on that.
    old_size = [dataset.train.num_shards, old_description["tokens"]]
    description["earlier_sizes"] = [*old_description.get("earlier_sizes", []), old_size]
    if known_inputs is None:
        description["has_unrecorded_inputs"] = True
    shards = [*(shard.entry() for shard in dataset.train.shards), *added.shards]
    output.publish({"train": NewSplit(shards, description)}, tokenizer, job.known_inputs | job.input_hashes())
    return build_report(output)


def _with_settings_of_set(
    config: PrepareConfig, seq_len: int | None, description: dict[str, Any], tokenizer: Tokenizer
) -> PrepareConfig:
    """Take the settings that all rows must share from the data set, and refuse options that contradict them."""
    inherited = {
        "eos": description["eos"],
        "bos": description["bos"],
        "pack": description["job"]["settings"].get("pack", False),
    }
    conflicts = []
    if seq_len is not None and seq_len != description["seq_len"]:
        conflicts.append(f"--seq-len (it has {description['seq_len']})")
    names_tokenizer = config.tokenizer and not config.tokenizer.startswith("train:")
    if names_tokenizer and load_tokenizer(str(config.tokenizer)).fingerprint != tokenizer.fingerprint:
        conflicts.append(f"--tokenizer (it has {tokenizer})")
    if config.eos_token and tokenizer.backend.token_to_id(config.eos_token) != tokenizer.eos_id:
        conflicts.append("--eos-token")
    if description["eos"] and not config.eos:
        conflicts.append("--no-eos")
    if config.bos and not description["bos"]:
        conflicts.append("--bos")
    if config.pack and not inherited["pack"]:
        conflicts.append("--pack")
    if config.val_fraction and config.val_fraction != description["job"]["settings"].get("val_fraction"):
        conflicts.append("--val-fraction (its validation split stays as it is)")
    if conflicts:
        raise UserError(f"With --append, these differ from the data set, so leave them out: {', '.join(conflicts)}.")
    return config.model_copy(update=inherited)


def _refuse_unrecorded_inputs(job: PrepareJob, description: dict[str, Any]) -> None:
    """Release 1 recorded the paths that it was given, but not which files it found there."""
    old_paths = description["job"]["inputs"]
    for path in [*job.inputs, *job.val_inputs]:
        if path.rstrip("/") in [old_path.rstrip("/") for old_path in old_paths]:
            raise UserError(
                f"{job.out} was made from {path} by an earlier release, which did not record the files there. "
                "Name only the new files."
            )
    log.warning(f"{job.out} does not record its first files. One from {', '.join(old_paths)} may be added twice.")


def _held_out_hashes(val: Split | None, tokenizer: Tokenizer) -> np.ndarray:
    """The sorted hashes of the validation documents, so that no copy of one is added to training."""
    if val is None:
        return np.empty(0)
    return np.sort(np.fromiter(map(document_hash, _documents(val, tokenizer)), np.float64))


def _documents(split: Split, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """Yield the token ids of each document or example in a split."""
    description = split.description or {}
    if description["kind"] == "examples":
        for row in _rows(split):
            yield from np.split(row["tokens"], row["example_starts"][1:] if "example_starts" in row else [])
        return
    if not description["eos"] and not description["bos"]:
        log.warning("No token separates the validation documents, so copies of them in the new files are not found.")
        return

    pieces: list[np.ndarray] = []  # of the document that the rows so far leave open
    for row in _rows(split):
        if description["eos"]:
            starts = np.flatnonzero(row["tokens"] == tokenizer.eos_id) + 1
        else:
            starts = np.flatnonzero(row["tokens"] == tokenizer.bos_id)
        *endings, opening = np.split(row["tokens"], starts)
        for ending in endings:
            yield np.concatenate([*pieces, ending])
            pieces = []
        pieces.append(opening)
    yield np.concatenate(pieces)


def _rows(split: Split) -> Iterator[dict[str, np.ndarray]]:
    for shard in split.shards:
        with open_shard(split.store, shard) as file:
            for row in range(shard.rows):
                yield read_row(file.fileno(), shard, row, split.store.url)
