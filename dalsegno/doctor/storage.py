"""Check that the data can be read and the run can be stored. A job that is using either is not disturbed.

A store that does not answer is reported at once, where a run would wait for it.
"""

import tempfile
import uuid
from pathlib import Path

from dalsegno.config.run import RunConfig
from dalsegno.doctor.check import Failure, Skipped
from llm.checkpoint.lock import FolderLock
from llm.checkpoint.records import RUN_FILE, RUN_VERSION
from llm.config.data import PrepareConfig
from llm.data.dataset import Split
from llm.data.mds_reader import read_row
from llm.data.prepare.inputs import InputNotFound
from llm.data.prepare.selection import select_files, select_held_out
from llm.data.prepare.sources import missing_data_message, open_prepared
from llm.data.shard_files import open_shard
from llm.data.tokenizer import load_tokenizer
from llm.errors import UserError, check_version
from llm.stores import Store, cache_root, open_store, store_timeout


@store_timeout(0)
def check_data(config: RunConfig) -> str:
    """Read a sample of every source and validation set, and load the tokenizers. Raw files are not prepared."""
    data = config.data
    prepare_by_path = {}
    for path in (data.validation or {}).values():
        prepare_by_path[path] = data.prepare
    for source in data.named_sources.values():
        prepare_by_path[source.path] = source.prepare or data.prepare
    if data.tokenizer:
        load_tokenizer(data.tokenizer)
    findings = []
    for path, prepare in prepare_by_path.items():
        if splits := open_prepared(path):
            for split in filter(None, splits):
                _read_last_shard(split)
            findings.append(f"{path} ({splits[0].rows:,} rows)")
        else:
            findings.append(_read_raw_files(path, prepare, config))
    return f"Read from {', '.join(findings)}"


def _read_last_shard(split: Split) -> None:
    """Read the tokenizer and the last shard, which is the smallest, and the one that an interrupted copy lacks."""
    split.tokenizer()
    shard = split.shards[-1]
    with open_shard(split.store, shard) as file:
        if shard.rows:
            read_row(file.fileno(), shard, 0, split.store.url)


def _read_raw_files(path: str, prepare: PrepareConfig, config: RunConfig) -> str:
    try:
        if any(source.path == path for source in config.data.named_sources.values()):
            files = [file for file, _ in select_files([path], (), prepare)]
        else:
            files = select_held_out(path, prepare)
    except InputNotFound:
        raise UserError(missing_data_message(path, config.data, prepare, config.max_seq_len)) from None
    with files[0].open() as stream:
        stream.read(1)
    if prepare.tokenizer and not prepare.tokenizer.startswith("train:"):
        load_tokenizer(prepare.tokenizer, prepare.eos_token)
    return f"{path} (raw files: {len(files):,})"


@store_timeout(0)
def check_store(config: RunConfig) -> str:
    """Try what a run does in each place that it writes to, on a probe file. The run folder is not claimed."""
    if not (config.save_folder or config.compile_cache or config.load_path):
        raise Skipped("The run has no save_folder.")
    findings = []
    if config.save_folder:
        store = open_store(config.save_folder)
        if identity := store.read_json(RUN_FILE):
            check_version(f"The run folder {store.url}", identity.get("version"), RUN_VERSION)
        _probe(store, exclusive=True)
        _probe(open_store(cache_root()), exclusive=False)
        findings.append(f"{store.url} can be written")
    if config.compile_cache:
        _probe(open_store(config.compile_cache), exclusive=False)
        findings.append(f"{config.compile_cache} can be written")
    if config.load_path:
        from llm.locate import read_starting_model  # slow to import

        read_starting_model(config.save_folder, config.load_path, lambda stored: stored.description)
        findings.append("the starting weights are there")
    return "; ".join(findings)


def _probe(store: Store, exclusive: bool) -> None:
    """Write, read and delete a file. With `exclusive`, also try what keeps two jobs out of one run folder."""
    path = store.local_path()
    if path is None:
        _write_and_delete(store, f".doctor-{uuid.uuid4().hex}", exclusive)
        return
    # A folder that a run has yet to make is not made here.
    existing = next(folder for folder in (path, *path.parents) if folder.exists())
    try:
        with tempfile.TemporaryDirectory(prefix=".doctor-", dir=existing) as scratch:
            _write_and_delete(open_store(scratch), "probe", exclusive)
            if exclusive:
                lock = FolderLock(Path(scratch))
                lock.acquire()
                lock.release()
    except OSError as error:
        cure = f"Choose another folder, or make {existing} a folder with free space that you can write to."
        raise Failure(f"{store.url} cannot be written: {error.strerror}.", cure) from None


def _write_and_delete(store: Store, folder: str, exclusive: bool) -> None:
    key = f"{folder}/probe"
    store.write(key, b"first")
    try:
        if key not in store.list(folder) or store.read(key) != b"first":
            raise Failure(f"{store.url} does not give back what was written to it.", "Use another store.")
        if exclusive and store.create(key, b"second"):
            cause = f"{store.url} ignores create-only writes, so two jobs could both own the run."
            raise Failure(cause, "Use a store that supports If-None-Match.")
    finally:
        store.delete([key])
