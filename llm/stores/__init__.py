"""Local folders and object stores behind one interface."""

import os
from pathlib import Path

from llm.stores.base import Store
from llm.stores.local import LocalStore
from llm.stores.retries import retry, set_default_timeout, store_timeout

__all__ = ["Store", "cache_root", "is_url", "open_store", "retry", "set_default_timeout", "store_timeout"]


def is_url(location: str) -> bool:
    """Whether a location is remote. A `file://` URL is not."""
    return "://" in location and not location.startswith("file://")


def open_store(location: str | Path) -> Store:
    """The store for a local folder, or for an `s3://`, `gs://` or `az://` URL."""
    location = str(location)
    if is_url(location):
        from llm.stores.remote import RemoteStore  # here, so that a local run does not import obstore

        return RemoteStore(location)
    return LocalStore(Path(location.removeprefix("file://")).expanduser())


def cache_root() -> Path:
    """The local folder for prepared raw files, downloaded shards and checkpoints that await upload."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = Path(os.environ.get("DALSEGNO_CACHE") or user_cache / "dalsegno")
    return root.expanduser().absolute()
