"""A Hugging Face model on the hub, on disk or in an object store. Only JSON, tokenizers and safetensors are read."""

import contextlib
import functools
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llm.checkpoint.description import ModelDescription
from llm.checkpoint.reader import local_copy
from llm.checkpoint.stored import FolderModel
from llm.data.hub import hub_file
from llm.data.tokenizer import Tokenizer, load_tokenizer
from llm.errors import Corrupt, UserError
from llm.hf.families import read_config
from llm.stores import open_store, retry

PREFIX = "hf:"
CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_BESIDE_A_TOKENIZER = (CONFIG, "tokenizer_config.json", "special_tokens_map.json")
_OLDER_TOKENIZERS = ("vocab.json", "merges.txt", "tokenizer.model")


class HuggingFaceModel(FolderModel):
    def __init__(self, location: str, patience: float = 0.0) -> None:
        """`location` is a folder, `hf:NAME` or `hf:NAME@REVISION`."""
        self.name, self.patience = location, patience
        self._store = None if location.startswith(PREFIX) else open_store(location)
        self._repository, _, self._revision = location.removeprefix(PREFIX).partition("@")
        self.family, self._description = read_config(self._json(CONFIG), location)

    @property
    def description(self) -> ModelDescription:
        return self._description

    @functools.cached_property
    def weight_files(self) -> list[str]:
        try:
            files = sorted(set(self._json(INDEX)["weight_map"].values()))
        except _Missing:
            return [WEIGHTS]
        except (KeyError, TypeError, AttributeError):
            raise Corrupt(f"{self.name}/{INDEX} is damaged: it has no weight_map.") from None
        if odd := [file for file in files if "/" in str(file) or not str(file).endswith(".safetensors")]:
            raise UserError(f"{self.name}/{INDEX} names {odd[0]}, which is no safetensors file of that folder.")
        return files

    def tokenizer(self) -> Tokenizer:
        with tempfile.TemporaryDirectory() as folder:

            def bring(*files: str) -> bool:
                for file in files:
                    with contextlib.suppress(_Missing), self.fetch(file) as path:
                        shutil.copyfile(path, Path(folder, file))
                return any(Path(folder, file).exists() for file in files)

            if not (bring("tokenizer.json") or bring(*_OLDER_TOKENIZERS)):
                raise UserError(f"{self.name} has no tokenizer. Save its tokenizer.json beside the weights.")
            bring(*_BESIDE_A_TOKENIZER)
            try:
                tokenizer = load_tokenizer(folder)
            except UserError as error:
                raise UserError(str(error).replace(folder, self.name)) from None
        tokenizer.name = self.name.removeprefix(PREFIX)
        tokenizer.leads_with_bos = tokenizer.backend.encode("").ids[:1] == [tokenizer.bos_id]
        if tokenizer.vocab_size > (size := self.description.model.vocab_size or 0):
            raise UserError(f"{self.name} has {size:,} ids, too few for its tokenizer's {tokenizer.vocab_size:,}.")
        return tokenizer

    @contextlib.contextmanager
    def fetch(self, file: str) -> Iterator[Path]:
        with contextlib.ExitStack() as stack:
            try:
                if (store := self._store) is not None:
                    path = retry(lambda: stack.enter_context(local_copy(store, file)), self.patience)
                else:
                    path = hub_file(self._repository, file, self._revision or None)
                    self._revision = path.parent.name  # so that all files are of one commit
            except FileNotFoundError:
                cures = {CONFIG: " Check the name.", WEIGHTS: " Pickled weights can run code, so they are never read."}
                raise _Missing(f"{self.name} has no {file}.{cures.get(file, '')}") from None
            yield path

    def _json(self, file: str) -> Any:
        with self.fetch(file) as path:
            try:
                return json.loads(path.read_bytes())
            except ValueError as error:
                raise Corrupt(f"{self.name}/{file} is damaged: {error}.") from None


class _Missing(UserError):
    """The model has no such file."""
