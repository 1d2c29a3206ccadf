"""Renewing temporary credentials before they expire."""

import threading
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from llm.errors import RunError

Credential = dict[str, Any]  # in obstore's form; "expires_at" is a datetime, or None for one that lasts


class RenewingProvider:
    """A credential provider for obstore. It calls `fetch` again when half of a credential's remaining time has passed.

    If that fails, the old credential serves for as long as it is valid.
    """

    def __init__(self, fetch: Callable[[], Credential]) -> None:
        self._fetch = fetch
        self._lock = threading.Lock()
        self._credential = fetch()
        self._fetched_at = _now()

    def __call__(self) -> Credential:
        with self._lock:
            expires_at = self._credential["expires_at"]
            if expires_at is None or _now() < self._fetched_at + (expires_at - self._fetched_at) / 2:
                return self._credential
            try:
                self._credential = self._fetch()
            except RunError:
                if _now() >= expires_at:
                    raise
            self._fetched_at = _now()
            return self._credential


def _now() -> datetime:
    return datetime.now(UTC)
