"""Writing a model's folder. The file that makes it a model comes last, so a folder is either whole or plainly not."""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llm.checkpoint.description import ModelDescription
from llm.checkpoint.stored import EXPORT_FILE, EXPORT_VERSION
from llm.checkpoint.tensors import write_file
from llm.credentials import redact
from llm.data.tokenizer import Tokenizer
from llm.errors import RunError, UserError
from llm.model.transformer import Transformer
from llm.stores import cache_root, open_store
from llm.stores.base import checksum

FILE_BYTES = 4 * 10**9
_LAST = (EXPORT_FILE, "config.json")
_OF_A_MODEL = re.compile(
    r"(dalsegno|config|generation_config|tokenizer|tokenizer_config|special_tokens_map)\.json"
    r"|(model(-\d+-of-\d+)?|weights-\d+)\.safetensors(\.index\.json)?"
)


class ExportDestination:
    def __init__(self, location: str, overwrite: bool) -> None:
        """Refuses at once, before any weights are read."""
        if not location or location.startswith("hf:"):
            raise UserError(f"--out {location!r} is neither a folder nor an object-store URL.")
        self.store, self.overwrite = open_store(location), overwrite
        self._in_the_way()

    def _in_the_way(self) -> list[str]:
        if (path := self.store.local_path()) is not None and path.is_file():
            raise UserError(f"{self.store.url} is a file. Give --out a folder.")
        keys = sorted(self.store.list(), key=lambda key: (key not in _LAST, key))
        if foreign := [key for key in keys if not _OF_A_MODEL.fullmatch(key)]:
            raise UserError(
                f"{self.store.url} holds {foreign[0]}, which is no part of an export. Choose another --out."
            )
        if keys and not self.overwrite:
            raise UserError(f"{self.store.url} is not empty. Choose another --out, or give --overwrite.")
        return keys

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """A folder to write into. Its files replace the destination's only if the context ends well."""
        home = self.store.local_path()
        # On the destination's own file system, so that each file has only to be renamed.
        beside = cache_root() if home is None else home if home.is_mount() else home.resolve().parent
        beside.mkdir(parents=True, exist_ok=True)
        old = self._in_the_way()
        with tempfile.TemporaryDirectory(prefix=".export-", suffix=".partial", dir=beside) as folder:
            yield Path(folder)
            for key in old:  # one by one, so that the old model stops being one first
                self.store.delete([key])
            for file in sorted(Path(folder).iterdir(), key=lambda file: file.name in _LAST):
                if home is None:
                    self.store.upload(file.name, file)
                else:
                    home.mkdir(exist_ok=True)
                    file.replace(home / file.name)


class WeightFile(NamedTuple):
    path: Path
    bytes: int
    xxh3_128: str
    tensors: list[str]


def write_weights(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> list[WeightFile]:
    """Into as many files as it takes, holding one file's tensors at a time."""
    files: list[WeightFile] = []
    group: dict[str, Tensor] = {}

    def flush() -> None:
        path = folder / f"weights-{len(files):05}.safetensors"
        files.append(WeightFile(path, *write_file(path, group, {"format": "pt"}), list(group)))
        group.clear()

    size = 0
    for name, tensor in tensors:
        if not tensor.isfinite().all():
            raise RunError(f"{name} is not finite, so nothing is written.")
        if group and size + tensor.nbytes > FILE_BYTES:
            flush()
            size = 0
        group[name], size = tensor.detach().contiguous(), size + tensor.nbytes
    flush()
    return files


def write_export(
    folder: Path, net: Transformer, description: ModelDescription, tokenizer: Tokenizer, dtype: torch.dtype, about: dict
) -> None:
    """Our own format. Buffers keep their type: rounded spectral filters would be other filters."""
    parameters = ((name, parameter.to(dtype)) for name, parameter in net.named_parameters())
    written = write_weights(folder, (item for part in (parameters, net.named_buffers()) for item in part))
    files: dict[str, Any] = {file.path.name: {"bytes": file.bytes, "xxh3_128": file.xxh3_128} for file in written}
    files["tokenizer.json"] = {"bytes": len(tokenizer.serialized), "xxh3_128": checksum(tokenizer.serialized)}
    record = {"format": "dalsegno-model", "version": EXPORT_VERSION, **redact(about)}
    record |= {"description": description.model_dump(mode="json"), "tokenizer": tokenizer.describe(), "files": files}
    store = open_store(folder)
    store.write("tokenizer.json", tokenizer.serialized)
    store.write(EXPORT_FILE, json.dumps(record, indent=1).encode())
