"""Print a command's result, as JSON or as indented text."""

import json
from typing import Any

from llm.stores.credentials import redact


def show(result: dict[str, Any], as_json: bool) -> None:
    """Print `result`, with any credentials in it redacted."""
    result = redact(result)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        print("\n".join(_format_lines(result)))


def _format_lines(mapping: dict[str, Any], indent: str = "") -> list[str]:
    """Return a line for each key. The contents of a dict or a list follow on indented lines."""
    lines = []
    for key, value in mapping.items():
        label = f"{indent}{_format_key(key)}:"
        if value in (None, [], {}):
            lines.append(f"{label} none")
        elif isinstance(value, dict):
            lines.append(label)
            lines += _format_lines(value, indent + "  ")
        elif isinstance(value, list):
            lines.append(label)
            lines += [f"{indent}  - {_format_value(item)}" for item in value]
        else:
            lines.append(f"{label} {_format_value(value)}")
    return lines


def _format_key(key: str) -> str:
    return key.replace("_", " ")


def _format_value(value: Any) -> str:
    """Format a value on one line."""
    if isinstance(value, dict):
        fields = [f"{_format_key(key)} {_format_value(item)}" for key, item in value.items() if item is not None]
        return ", ".join(fields)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.5g}"
    if str(value).isprintable():
        return str(value)
    return repr(value)  # so that stored text cannot send control codes to the terminal
