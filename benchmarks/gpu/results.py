"""`results.json`, which is rewritten whenever there is something new to record."""

import datetime
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llm.errors import UserError

VERSION = 1
HEADLINE_PART = "foundry-1b"
TOY_LABEL = "toy sizes on a CPU: these figures say nothing about a GPU"


class Results:
    """The host and one record for each part. Parts that an earlier command left in the file are kept."""

    def __init__(self, path: Path, host: dict[str, Any]) -> None:
        self.path = path
        self.host = host
        self.toy = not host["gpu"]
        self.parts: dict[str, dict[str, Any]] = self._earlier_parts() if path.exists() else {}

    def _earlier_parts(self) -> dict[str, dict[str, Any]]:
        try:
            earlier = json.loads(self.path.read_text())
            version = earlier["version"]
            host = earlier["host"]
            same_host = all(host[key] == self.host[key] for key in ("device", "torch"))
            parts = earlier["parts"]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self.path} does not hold this benchmark's results. Give another --out.") from None
        if version != VERSION:
            raise UserError(f"{self.path} has format version {version}, not {VERSION}. Give another --out.")
        if not same_host:
            raise UserError(
                f"{self.path} holds results from {host['device']} on torch {host['torch']}. Give another --out."
            )
        return parts

    def start_part(self, name: str, overrides: Sequence[str]) -> dict[str, Any]:
        """A new record for the part to fill, in place of any earlier one."""
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        self.parts[name] = {"status": "running", "toy": self.toy, "started": now, "overrides": list(overrides)}
        self.save()
        return self.parts[name]

    def as_dict(self) -> dict[str, Any]:
        headline = self.parts.get(HEADLINE_PART, {})
        ours = headline.get("trainers", {}).get("dalsegno", {})
        return {
            "version": VERSION,
            "host": self.host,
            "parts": self.parts,
            "statuses": {name: record["status"] for name, record in self.parts.items()},
            "sizes": TOY_LABEL if self.toy else "full",
            "mfu": ours.get("mfu_by_llm_foundry"),
            "vs_best_peer": headline.get("vs_best_peer"),
        }

    def save(self) -> None:
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps(self.as_dict(), indent=2) + "\n")
        partial.replace(self.path)
