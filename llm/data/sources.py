"""From the `data` section to splits that are ready to read and known to fit together."""

import glob
import logging
import shlex
from collections.abc import Callable
from dataclasses import dataclass

from filelock import FileLock

from llm.config.data import DataConfig, PrepareConfig
from llm.data.dataset import Split, open_dataset
from llm.data.inputs import NoInput
from llm.data.job import Job
from llm.data.prepare import prepare
from llm.data.tokenizer import Tokenizer, load_tokenizer
from llm.errors import UserError
from llm.stores import cache_root

log = logging.getLogger("dalsegno")


@dataclass(frozen=True)
class Sources:
    train: dict[str, Split]
    validation: dict[str, Split]
    tokenizer: Tokenizer

    def document_marks(self) -> tuple[int | None, int | None]:
        """The ids that end and that start a document, where all splits have them."""
        about = [split.description or {"eos": True} for split in (*self.train.values(), *self.validation.values())]
        eos, bos = (all(own.get(kind) for own in about) for kind in ("eos", "bos"))
        return self.tokenizer.eos_id if eos else None, self.tokenizer.bos_id if bos else None


def find_sources(config: DataConfig, seq_len: int, of_model: Callable[[], Tokenizer] | None = None) -> Sources:
    """Open each source, preparing raw ones into the cache first.

    `of_model` gives the tokenizer of weights that exist already. It is asked only if the data names none.
    """
    sources = config.named_sources
    paths = dict.fromkeys([*(source.path for source in sources.values()), *(config.validation or {}).values()])
    prepared = {path: open_prepared(path) for path in paths}
    # Every tokenizer in play, with where it was found. Raw files take the first unless they name their own.
    known = [("data.tokenizer", load_tokenizer(config.tokenizer))] if config.tokenizer else []
    known += [(path, t) for path, found in prepared.items() if found and (t := found[0].tokenizer())]

    def splits(path: str, settings: PrepareConfig) -> tuple[Split, Split | None]:
        if found := prepared[path]:
            return found
        inherit = settings.tokenizer is None or settings.tokenizer.startswith("train:")
        if inherit and of_model and not known:
            known.append(("the model", of_model()))
        job = Job([path], seq_len, settings, tokenizer=known[0][1] if inherit and known else None)
        try:
            found = _prepare_cached(job)
        except NoInput:
            raise UserError(missing_data_message(path, config, settings, seq_len)) from None
        known.extend((path, t) for t in [found[0].tokenizer()] if t)
        return found

    train, validation = {}, {}
    for name, source in sources.items():
        train[name], held_out = splits(source.path, source.prepare or config.prepare)
        if held_out and config.validation is None:
            validation[name] = held_out
    for name, path in (config.validation or {}).items():
        whole, held_out = splits(path, config.prepare.model_copy(update={"val_fraction": 0.0}))
        validation[name] = held_out or whole
    if not known and of_model:
        known.append(("the model", of_model()))
        log.warning(f"The data does not record its tokenizer, and is read as having the model's: {known[0][1]}.")
    if not known:
        first = next(iter(train.values())).store.url
        raise UserError(f"{first} does not record its tokenizer. Name the one that made it: data.tokenizer=NAME")
    for origin, tokenizer in known:
        if tokenizer.fingerprint != known[0][1].fingerprint:
            raise UserError(
                f"The tokenizers differ: {known[0][0]} has {known[0][1]}, and {origin} has {tokenizer}. "
                "Prepare all data with one of them."
            )
    found = Sources(train, validation, known[0][1])
    found.tokenizer.leads_with_bos = found.document_marks()[1] is not None
    return found


def open_prepared(path: str) -> tuple[Split, Split | None] | None:
    return None if path.startswith("hf://") or glob.has_magic(path) else open_dataset(path)


def _prepare_cached(job: Job) -> tuple[Split, Split | None]:
    _ = job.files  # a missing input is reported before a tokenizer is fetched
    folder = cache_root() / "data" / job.key
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "train/index.json").exists():
            log.info(f"Preparing {job.inputs[0]} into {folder}; later runs reuse it.")
            prepare(job, str(folder), overwrite=True)
    found = open_dataset(str(folder))
    assert found is not None
    return found


def missing_data_message(path: str, config: DataConfig, settings: PrepareConfig, seq_len: int) -> str:
    words = ["dalsegno", "prepare", config.made_from or "YOUR_FILES", "--out", path]
    words += ["--tokenizer", settings.tokenizer or config.tokenizer or "TOKENIZER", "--seq-len", str(seq_len)]
    for key, value in settings.model_dump(exclude_defaults=True, exclude={"tokenizer"}).items():
        flag = key.replace("_", "-")
        words += [f"--{flag}" if value else f"--no-{flag}"] if isinstance(value, bool) else [f"--{flag}", str(value)]
    return f"There is no data at {path}. Prepare it with:\n  {shlex.join(words)}"
