"""Local folders and object stores behind one interface."""

import os
from pathlib import Path

from llm.stores.base import Store
from llm.stores.local import LocalStore
from llm.stores.retries import retry

__all__ = ["Store", "cache_root", "is_url", "open_store", "retry"]


def is_url(location: str) -> bool:
    return "://" in location and not location.startswith("file://")


def open_store(location: str | Path) -> Store:
    if is_url(str(location)):
        from llm.stores.remote import RemoteStore

        return RemoteStore(str(location))
    return LocalStore(Path(str(location).removeprefix("file://")).expanduser())


def cache_root() -> Path:
    """Where prepared raw files, downloaded shards and checkpoints that await upload are kept."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dalsegno"
    return Path(os.environ.get("DALSEGNO_CACHE") or default).expanduser().absolute()
