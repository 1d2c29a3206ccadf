"""An independent reader of checkpoints, for tests and benchmarks to check the project's own against.

It follows the format in docs/preemption.md, and uses none of the project's code.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import xxhash

Files = Mapping[str, bytes]  # the contents of files, by their keys within a run folder

_MANIFEST_KEY = re.compile(r"(?P<folder>checkpoints/step-(?P<step>\d+))/manifest\.a(?P<attempt>\d+)\.json")


class CheckpointId(NamedTuple):
    """Names a checkpoint. Ids sort in the order in which the checkpoints were saved."""

    attempt: int
    step: int


def local_files(run: Path) -> dict[str, bytes]:
    """Read every checkpoint file of a run folder on disk."""
    return {path.relative_to(run).as_posix(): path.read_bytes() for path in run.glob("checkpoints/*/*")}


def intact(files: Files) -> list[CheckpointId]:
    """Return the checkpoints whose files are all present and match their checksums, oldest first."""
    checkpoints = []
    for key in files:
        match = _MANIFEST_KEY.fullmatch(key)
        if match and _checksums_match(files, key, match["folder"]):
            checkpoints.append(CheckpointId(int(match["attempt"]), int(match["step"])))
    return sorted(checkpoints)


def _checksums_match(files: Files, manifest_key: str, folder: str) -> bool:
    try:
        records = json.loads(files[manifest_key])["files"]
        return all(
            xxhash.xxh3_128_hexdigest(files[f"{folder}/{name}"]) == record["xxh3_128"]
            for name, record in records.items()
        )
    except (KeyError, ValueError):  # a file is missing, or the manifest is damaged
        return False


def tensors(files: Files) -> dict[str, np.ndarray]:
    """Return the full tensors of the newest intact checkpoint, assembled from their shards."""
    attempt, step = intact(files)[-1]
    folder = f"checkpoints/step-{step}"
    shards_by_file = {}
    for key, contents in files.items():
        if re.fullmatch(rf"{folder}/.*\.a{attempt}\.safetensors", key):
            shards_by_file[key] = safetensors.numpy.load(contents)

    full_tensors = {}
    index = json.loads(files[f"{folder}/tensors.a{attempt}.json"])
    for name, entry in index.items():
        tensor = np.full(entry["shape"], np.nan).astype(entry["dtype"])  # so that a gap between shards shows
        for part in entry["parts"]:
            extents = zip(part["offsets"], part["sizes"], strict=True)
            window = tuple(slice(offset, offset + size) for offset, size in extents)
            tensor[window] = shards_by_file[f"{folder}/{part['file']}"][name]
        full_tensors[name] = tensor
    return full_tensors


def identical(first: dict[str, np.ndarray], second: dict[str, np.ndarray]) -> bool:
    """Return whether two sets of tensors are bitwise equal. Empty sets are not, so that a check cannot pass on them."""
    if not first or first.keys() != second.keys():
        return False
    return all(first[name].tobytes() == second[name].tobytes() for name in first)
