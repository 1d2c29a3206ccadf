"""Reads checkpoints as docs/preemption.md describes them, with none of the project's own reading code."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
import xxhash

Files = Mapping[str, bytes]  # by their keys within a run folder


def local_files(run: Path) -> dict[str, bytes]:
    return {path.relative_to(run).as_posix(): path.read_bytes() for path in run.glob("checkpoints/*/*")}


def intact(files: Files) -> list[tuple[int, int]]:
    """(attempt, step) of each checkpoint whose manifest and checksums hold, from old to new."""
    found = []
    for key in files:
        if match := re.fullmatch(r"(checkpoints/step-(\d+))/manifest\.a(\d+)\.json", key):
            try:
                listed = json.loads(files[key])["files"]
                if all(xxhash.xxh3_128_hexdigest(files[f"{match[1]}/{n}"]) == f["xxh3_128"] for n, f in listed.items()):
                    found.append((int(match[3]), int(match[2])))
            except (KeyError, ValueError):
                continue
    return sorted(found)


def tensors(files: Files) -> dict[str, np.ndarray]:
    """The whole tensors of the newest intact checkpoint."""
    attempt, step = intact(files)[-1]
    folder, whole = f"checkpoints/step-{step}", {}
    loaded = {
        k: safetensors.numpy.load(files[k]) for k in files if re.fullmatch(rf"{folder}/.*\.a{attempt}\.safetensors", k)
    }
    for name, entry in json.loads(files[f"{folder}/tensors.a{attempt}.json"]).items():
        whole[name] = np.full(entry["shape"], np.nan).astype(entry["dtype"])
        for part in entry["parts"]:
            window = tuple(slice(at, at + size) for at, size in zip(part["offsets"], part["sizes"], strict=True))
            whole[name][window] = loaded[f"{folder}/{part['file']}"][name]
    return whole


def identical(a: dict[str, np.ndarray], b: dict[str, np.ndarray]) -> bool:
    return bool(a) and a.keys() == b.keys() and all(a[name].tobytes() == b[name].tobytes() for name in a)
