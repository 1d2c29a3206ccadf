"""A command's result, for a person or as JSON."""

import json
from typing import Any

from llm.stores.credentials import redact


def show(result: dict[str, Any], as_json: bool) -> None:
    result = redact(result)
    print(json.dumps(result, indent=2) if as_json else "\n".join(_lines(result)))


def _lines(tree: dict[str, Any], indent: str = "") -> list[str]:
    def text(value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{key.replace('_', ' ')} {text(v)}" for key, v in value.items() if v is not None)
        if isinstance(value, bool):
            return "yes" if value else "no"
        if isinstance(value, int | float):
            return f"{value:,}" if isinstance(value, int) else f"{value:,.5g}"
        return str(value) if str(value).isprintable() else repr(value)

    lines = []
    for key, value in tree.items():
        label = f"{indent}{key.replace('_', ' ')}:"
        if isinstance(value, dict) and value:
            lines += [label, *_lines(value, indent + "  ")]
        elif isinstance(value, list) and value:
            lines += [label, *(f"{indent}  - {text(item)}" for item in value)]
        else:
            lines.append(f"{label} {'none' if value in (None, [], {}) else text(value)}")
    return lines
