"""`dalsegno prepare`: raw files to a data set."""

import contextlib
import functools
import json
import logging
import math
import os
import re
from collections.abc import Iterator
from typing import Any

from llm.data.dataset import DESCRIPTION, INDEX, PROGRESS, TOKENIZER, open_split, publish
from llm.data.encoding import Encoder
from llm.data.job import Job, Progress
from llm.data.mds import PATIENCE
from llm.data.packing import Packer
from llm.data.token_files import is_bare
from llm.data.tokenizer import Tokenizer, learn_tokenizer
from llm.errors import RunError, UserError
from llm.stores import Store, open_store, retry

log = logging.getLogger("dalsegno")
DEFAULT_VAL_FRACTION = 0.01
_OWN_FILE = re.compile(
    rf"(part-\d+-of-\d+/)?(shard\.\d+\.mds|{INDEX}|{DESCRIPTION}|{TOKENIZER}|{PROGRESS})(\..*partial)?"
)


def prepare(
    job: Job, out: str, *, workers: int | None = None, overwrite: bool = False, progress: Progress = lambda *_: None
) -> dict[str, Any]:
    """Write the data set, or finish writing it, and return its report."""
    store, folders = open_store(out), job.folders()
    if job.val_inputs and job.config.val_fraction:
        raise UserError("Give --val or --val-fraction, not both.")
    earlier = store.read_json(f"{folders['train']}/{DESCRIPTION}") or {}
    stored = {key: entry for folder in folders.values() for key, entry in store.list(folder).items()}
    if not overwrite and earlier.get("job", {}).get("key") == job.key and _is_whole(store, folders, earlier, stored):
        log.info(f"{out} is up to date.")
        return report(store, folders)
    _check_replaceable(store, job, list(stored), overwrite)
    tokenizer = job.chosen_tokenizer or learn_tokenizer(str(job.config.tokenizer), job.learning_text())
    if tokenizer.vocab_size > 2**16 and (bare := [f.name for f, _ in job.files if f.format == "bin" and is_bare(f)]):
        raise UserError(f"{bare[0]} has no header, so its ids have 16 bits, too few for {tokenizer}. Use .npy.")
    encoder = Encoder(tokenizer, job.config, job.seq_len)

    def pack(threshold: float, resume: bool) -> Packer:
        packer = Packer(store, folders, job.config, job.seq_len, encoder.dtype, job.key)
        packer.threshold = threshold
        if resume and packer.resume():
            log.info(f"Going on from {packer.tokens_in:,} tokens that an earlier run of this command wrote.")
        else:
            # The indexes go first, so that nothing looks complete from here on.
            store.delete([f"train/{INDEX}", f"val/{INDEX}", *(f"{folder}/{INDEX}" for folder in folders.values())])
            store.delete([key for folder in folders.values() for key in store.list(folder)])
        with contextlib.closing(packer), _one_thread_a_call():
            records = job.records(packer.done, tokenizer.eos_id, progress)
            for batch in encoder.encode_all(records, workers or usable_cores()):
                for (_, place, validation), encoded in batch:
                    packer.add(encoded, place, validation)
                packer.note_progress(batch[-1][0][0])
            for writer in packer.writers.values():
                writer.finish()
        return packer

    fraction = job.config.val_fraction
    if fraction is None:
        fraction = 0.0 if any(validation for _, validation in job.files) else DEFAULT_VAL_FRACTION
    packer = pack(fraction, resume=True)
    if not packer.tokens_in:
        raise UserError(f"There is no document in {', '.join(job.inputs)}" + " for this part" * (job.part[1] > 1) + ".")
    if fraction and job.part[1] == 1 and not all(writer.tokens for writer in packer.writers.values()):
        threshold = _threshold_for_few(packer, asked=job.config.val_fraction is not None)
        if threshold or packer.writers["val"].tokens:
            packer = pack(threshold, resume=False)
    _complete(job, packer, tokenizer)
    return report(store, folders)


def _threshold_for_few(packer: Packer, asked: bool) -> float:
    """With few documents, chance can leave a split empty. Move the one nearest to it."""
    if packer.lowest < packer.highest:
        return packer.highest if packer.writers["val"].tokens else math.nextafter(packer.lowest, 1)
    cure = "To have one, cut the text up with --text-unit paragraph or line, or give --val FILE."
    if asked:
        raise UserError(f"A single document cannot be split for validation. {cure}")
    log.warning(f"The input is a single document, so there is no validation split. {cure}")
    return 0.0


def _complete(job: Job, packer: Packer, tokenizer: Tokenizer) -> None:
    written = sum(writer.tokens for writer in packer.writers.values())
    if written != packer.tokens_in:
        raise RunError(f"{packer.tokens_in:,} tokens were read and {written:,} written. This is a bug in dalsegno.")
    if not packer.writers["train"].tokens:
        raise UserError("Every document went to validation. Lower --val-fraction, or use fewer parts.")
    if packer.empty:
        log.warning(f"Empty documents are kept, as their special tokens alone: {packer.empty:,}.")
    present = [name for name in ("val", "train") if packer.writers[name].tokens]
    for writer in (packer.writers[name] for name in present):
        about = {
            "kind": "examples" if writer.labelled else "packed",
            "seq_len": job.seq_len,
            "dtype": writer.dtype.name,
            "documents": writer.documents,
            "tokens": writer.tokens,
            "tokens_in": packer.tokens_in,
            "skipped_records": packer.skipped,
            "splits": present,
            "eos": job.config.eos,
            "bos": job.config.bos,
            "job": job.describe(),
        }
        retry(functools.partial(publish, packer.store, writer.folder, writer.shards, about, tokenizer), PATIENCE)
    packer.store.delete([packer.progress_key])


def report(store: Store, folders: dict[str, str]) -> dict[str, Any]:
    about = {name: store.read_json(f"{folder}/{DESCRIPTION}") for name, folder in folders.items()}
    counts = ("documents", "tokens", "rows")
    splits = {name: {key: split[key] for key in counts} for name, split in about.items() if split}
    totals = {key: sum(split[key] for split in splits.values()) for key in counts}
    shared = {key: about["train"][key] for key in ("tokens_in", "skipped_records", "dtype", "seq_len", "kind")}
    return {"path": store.url, **totals, **shared, "tokenizer": about["train"]["tokenizer"], "splits": splits}


def _is_whole(store: Store, folders: dict[str, str], about: dict[str, Any], stored: dict[str, Any]) -> bool:
    for folder in (folders[name] for name in about["splits"]):
        split = open_split(f"{store.url}/{folder}")
        if split is None:
            return False
        for raw in (shard["raw_data"] for shard in split.shards):
            if stored.get(f"{folder}/{raw['basename']}", (None,))[0] != raw["bytes"]:
                return False
    return True


def _check_replaceable(store: Store, job: Job, keys: list[str], overwrite: bool) -> None:
    """Edited input replaces its own data set. Anything else in the way may be what a run depends on."""
    foreign = [key for key in keys if not _OWN_FILE.fullmatch(key.partition("/")[2])]
    if foreign := foreign or [INDEX] * (store.read_json(INDEX) is not None):
        raise UserError(
            f"{store.url}/{foreign[0]} is not part of a data set that this command made. Choose another --out."
        )
    now = json.loads(json.dumps(job.describe()))
    for folder in () if overwrite else {"train", job.folders()["train"]}:
        earlier = (store.read_json(f"{folder}/{DESCRIPTION}") or {}).get("job", {})
        if any(earlier.get(key) != now[key] for key in ("inputs", "settings")) and store.read_json(f"{folder}/{INDEX}"):
            cure = "Choose another --out, or give --overwrite."
            raise UserError(f"{store.url} holds a data set made from other inputs or settings. {cure}")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def _one_thread_a_call() -> Iterator[None]:
    """Our workers already fill the cores; the tokenizer's own pool would only hand work back and forth."""
    before = os.environ.get("TOKENIZERS_PARALLELISM")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    try:
        yield
    finally:
        os.environ["TOKENIZERS_PARALLELISM"] = before or "true"
