"""The kinds of stored model: a checkpoint, or a folder of weights. Describing one does not import torch."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from llm.checkpoint.description import ModelDescription
from llm.checkpoint.reader import Checkpoint, check_file, local_copy
from llm.config.base import first_mistake
from llm.data.tokenizer import Tokenizer
from llm.data.tokenizer_files import read_tokenizer_file
from llm.errors import Corrupt, UserError, check_version
from llm.stores import Store, retry
from llm.stores.base import FileDigest, file_checksum

EXPORT_FILE = "dalsegno.json"
EXPORT_VERSION = 2


class StoredModel(ABC):
    """A trained model in a folder or an object store, whose weights have not been loaded."""

    name: str  # for messages

    @property
    @abstractmethod
    def description(self) -> ModelDescription: ...

    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...


class CheckpointModel(StoredModel):
    """A checkpoint's trained weights, or one of the weight averages in it."""

    def __init__(self, checkpoint: Checkpoint, average: str | None = None) -> None:
        self.checkpoint = checkpoint
        self.average = average
        self.name = f"step {checkpoint.id.step} of {checkpoint.store.url}"
        if average:
            self.name += f" (average {average})"

    @functools.cached_property
    def description(self) -> ModelDescription:
        try:
            return ModelDescription.from_checkpoint_state(self.checkpoint.state)
        except ValidationError as error:  # The checksums match, so this is no damage that an older checkpoint avoids.
            raise UserError(f"The config of {self.name} is not valid: {first_mistake(error)}.") from None

    def tokenizer(self) -> Tokenizer:
        return self.checkpoint.tokenizer()


class FolderModel(StoredModel):
    """A model stored as unsharded tensors in safetensors files, with no training state."""

    @property
    @abstractmethod
    def weight_files(self) -> list[str]: ...

    @abstractmethod
    def fetch(self, file: str) -> contextlib.AbstractContextManager[Path]:
        """A local path to the file, valid until the context ends."""


class ExportedModel(FolderModel):
    """A model in Dal Segno's weights-only format. `record` is its parsed `dalsegno.json`."""

    def __init__(self, store: Store, record: Any, store_timeout: float | None = None) -> None:
        self.store = store
        self.record = record
        self.store_timeout = store_timeout
        self.name = store.url
        if not isinstance(record, dict) or record.get("format") != "dalsegno-model":
            raise UserError(f"{store.url}/{EXPORT_FILE} was not written by `dalsegno export`.")
        check_version(f"The model {store.url}", record.get("version"), EXPORT_VERSION)
        try:
            self._description = ModelDescription.model_validate(record["description"])
            self.tokenizer_name = record["tokenizer"]["name"]
            self._files = {name: FileDigest(file["bytes"], file["xxh3_128"]) for name, file in record["files"].items()}
        except ValidationError as error:
            raise Corrupt(f"{store.url}/{EXPORT_FILE} is damaged: {first_mistake(error)}.") from None
        except (KeyError, TypeError, AttributeError):
            raise Corrupt(f"{store.url}/{EXPORT_FILE} is damaged. Export the model again.") from None
        if any("/" in name for name in self._files):
            raise Corrupt(f"{store.url}/{EXPORT_FILE} names a file outside its folder.")

    @property
    def description(self) -> ModelDescription:
        return self._description

    @property
    def weight_files(self) -> list[str]:
        return [name for name in self._files if name.endswith(".safetensors")]

    def tokenizer(self) -> Tokenizer:
        with self.fetch("tokenizer.json") as path:
            return Tokenizer.restore(read_tokenizer_file(path, f"{self.name}/tokenizer.json"), self.record["tokenizer"])

    def verify(self) -> None:
        """Check every file against its recorded size and checksum."""
        for file in self._files:
            with self.fetch(file):
                pass

    @contextlib.contextmanager
    def fetch(self, file: str) -> Iterator[Path]:
        with contextlib.ExitStack() as stack:
            try:
                path = retry(lambda: stack.enter_context(local_copy(self.store, file)), self.store_timeout)
                check_file(file, self._files.get(file), path.stat().st_size, lambda: file_checksum(path))
            except (FileNotFoundError, Corrupt) as error:
                fault = error if isinstance(error, Corrupt) else f"{file} is missing"
                raise Corrupt(f"{self.name} is damaged: {fault}. Copy or export it again.") from None
            yield path
