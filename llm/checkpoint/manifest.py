"""The list of a checkpoint's files. It is written last, so a checkpoint exists exactly when its manifest does."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import NamedTuple

from llm.errors import Corrupt, check_version
from llm.stores.base import checksum

FORMAT_VERSION = 1
_FILE = re.compile(r"(?:.*/)?step-(\d+)/(?P<stem>[\w-]+)\.a(\d+)\.(?P<rest>[\w.]+)")


class CheckpointId(NamedTuple):
    """Ordered as they were made: a step can be saved again by a later attempt, after a fall-back."""

    attempt: int
    step: int

    def __str__(self) -> str:
        return f"step {self.step} (attempt {self.attempt})"

    @property
    def folder(self) -> str:
        return f"checkpoints/step-{self.step}"

    def file(self, name: str) -> str:
        """`state.json` is stored as `state.a3.json` by the third attempt."""
        return name.replace(".", f".a{self.attempt}.", 1)

    def key(self, name: str) -> str:
        return f"{self.folder}/{self.file(name)}"


def by_checkpoint(keys: Iterable[str]) -> dict[CheckpointId, list[str]]:
    """Sort a listing by the checkpoint that each file belongs to. Other files are left out."""
    groups: dict[CheckpointId, list[str]] = {}
    for key in keys:
        if match := _FILE.fullmatch(key):
            groups.setdefault(CheckpointId(int(match[3]), int(match[1])), []).append(key)
    return groups


class FileRecord(NamedTuple):
    bytes: int
    xxh3_128: str
    rank: int  # who wrote it


@dataclass(frozen=True)
class Manifest:
    run_id: str
    attempt: int
    step: int
    files: dict[str, FileRecord]  # by their names as stored
    val_loss: float | None = None
    permanent: bool = False
    suspect: bool = False

    @property
    def id(self) -> CheckpointId:
        return CheckpointId(self.attempt, self.step)

    @property
    def key(self) -> str:
        return self.id.key("manifest.json")

    def to_bytes(self) -> bytes:
        files = {name: record._asdict() for name, record in self.files.items()}
        content = {"format": "dalsegno-checkpoint", "version": FORMAT_VERSION, **asdict(self), "files": files}
        return json.dumps(content | {"checksum": _own_checksum(content)}, indent=1).encode()

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> "Manifest":
        try:
            content = json.loads(data)
            intact = content.pop("checksum") == _own_checksum(content)
        except (ValueError, KeyError, AttributeError, TypeError):
            intact = False
        if not intact:
            raise Corrupt(f"{name} is damaged")
        check_version(name, content.pop("version"), FORMAT_VERSION)
        del content["format"]
        if any("/" in file for file in content["files"]):
            raise Corrupt(f"{name} names a file outside its folder")
        return cls(**content | {"files": {file: FileRecord(**record) for file, record in content["files"].items()}})


def _own_checksum(content: dict) -> str:
    return checksum(json.dumps(content, sort_keys=True).encode())
