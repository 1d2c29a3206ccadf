"""The list of a checkpoint's files. It is written last, so a checkpoint exists exactly when its manifest does."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from llm.errors import Corrupt, check_version
from llm.stores.base import checksum

FORMAT_VERSION = 2
_CHECKPOINT_FILE = re.compile(r"(?:.*/)?step-(?P<step>\d+)/[\w-]+\.a(?P<attempt>\d+)\.[\w.]+")


class CheckpointId(NamedTuple):
    """Names one checkpoint of a run, and its files.

    Ids sort in the order of saving. The attempt comes first, because one that resumed from an older checkpoint can
    save a step again.
    """

    attempt: int
    step: int

    def __str__(self) -> str:
        return f"step {self.step} (attempt {self.attempt})"

    @property
    def folder(self) -> str:
        return f"checkpoints/step-{self.step}"

    def file(self, name: str) -> str:
        """A file's name as stored: the third attempt stores `state.json` as `state.a3.json`."""
        return name.replace(".", f".a{self.attempt}.", 1)

    def key(self, name: str) -> str:
        """A file's path within the run folder."""
        return f"{self.folder}/{self.file(name)}"


def group_by_checkpoint(keys: Iterable[str]) -> dict[CheckpointId, list[str]]:
    """Group a store's keys by the checkpoint that they belong to. Keys of other files are left out."""
    groups: dict[CheckpointId, list[str]] = {}
    for key in keys:
        if match := _CHECKPOINT_FILE.fullmatch(key):
            checkpoint_id = CheckpointId(int(match["attempt"]), int(match["step"]))
            groups.setdefault(checkpoint_id, []).append(key)
    return groups


class FileRecord(NamedTuple):
    """A manifest's entry for one file: its size, its checksum and the rank that wrote it."""

    bytes: int
    xxh3_128: str
    rank: int


@dataclass(frozen=True)
class Manifest:
    """A checkpoint's files, and the facts that decide how long it is kept."""

    run_id: str
    attempt: int
    step: int
    files: dict[str, FileRecord]  # by their names as stored
    val_loss: float | None = None
    permanent: bool = False  # kept for good, by `save_keep_every`
    suspect: bool = False  # saved while the loss may have been diverging, so a rollback may undo it

    @property
    def id(self) -> CheckpointId:
        return CheckpointId(self.attempt, self.step)

    @property
    def key(self) -> str:
        return self.id.key("manifest.json")

    def without_files(self) -> "Manifest":
        """The facts that retention needs, whose size does not depend on the number of ranks."""
        return replace(self, files={})

    def to_bytes(self) -> bytes:
        files = {name: record._asdict() for name, record in self.files.items()}
        content = {"format": "dalsegno-checkpoint", "version": FORMAT_VERSION, **asdict(self), "files": files}
        content["checksum"] = _content_checksum(content)
        return json.dumps(content, indent=1).encode()

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> "Manifest":
        """Parse and verify a manifest. `name` is for error messages."""
        try:
            content = json.loads(data)
            stored_checksum = content.pop("checksum")
            intact = stored_checksum == _content_checksum(content)
        except (ValueError, KeyError, AttributeError, TypeError):
            intact = False
        if not intact:
            raise Corrupt(f"{name} is damaged")
        check_version(name, content.pop("version"), FORMAT_VERSION)
        del content["format"]
        if any("/" in file for file in content["files"]):
            raise Corrupt(f"{name} names a file outside its folder")
        content["files"] = {file: FileRecord(**record) for file, record in content["files"].items()}
        return cls(**content)


def _content_checksum(content: dict[str, Any]) -> str:
    return checksum(json.dumps(content, sort_keys=True).encode())
