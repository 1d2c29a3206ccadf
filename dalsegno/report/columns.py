"""From metrics.jsonl to arrays, a block at a time: a million steps make a file of half a gigabyte."""

import io
import json
import re
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json

from dalsegno.report.reduce import Column, sum_by_steps
from llm.errors import UserError

_BLOCK = 2**23  # bytes
_LOAD_ROWS = 256  # that are kept of one block's expert loads
_NUMBERS = re.compile(
    r"step|tokens|lr|grad_norm|guard/skipped|loss/train/total|loss/(average/[^/]+/)?eval(/.+)?"
    r"|throughput/(tokens_per_sec|mfu)|time/\w+|acc(_norm)?/.+"
)
_NULL = re.compile(rb'": ?null')
_NOT_FINITE = -1e300  # stands in for null, which Arrow would not tell from a key that is absent
_LOADS = re.compile(r"moe/load/\d+")


@dataclass
class Metrics:
    """NaN stands for a value that was logged and not finite. A step without the value has no entry."""

    numbers: dict[str, Column] = field(default_factory=dict)
    loads: dict[int, Column] = field(default_factory=dict)  # by block of the model, with a column for each expert

    @property
    def last_step(self) -> int:
        return int(self.numbers["step"].steps[-1]) if self.numbers else 0


def read_metrics(file: IO[bytes], name: str) -> Metrics:
    parts: dict[str, list[Column]] = {}
    line, previous = 1, -1
    while block := file.read(_BLOCK) + file.readline():
        block = _without_torn_line(block)
        try:
            columns = _columns(block, previous)
        except (pa.ArrowException, ValueError):
            columns = _columns(_checked(block, name, line, previous), previous)
        for key, column in columns.items():
            parts.setdefault(key, []).append(column)
        line += block.count(b"\n")
        previous = int(columns["step"].steps[-1]) if columns else previous
    metrics = Metrics()
    for key in list(parts):
        own = parts.pop(key)
        if len({part.values.shape[1:] for part in own}) > 1:
            raise UserError(f"In {name}, the number of experts in {key} changes. Is it the file of a single run?")
        column = Column(*map(np.concatenate, zip(*own, strict=True)))
        if _LOADS.fullmatch(key):
            metrics.loads[int(key.rpartition("/")[2])] = column
        else:
            metrics.numbers[key] = column
    return metrics


def _without_torn_line(block: bytes) -> bytes:
    """A job that was killed, or is writing just now, may leave half a line at the end."""
    end = max(block.rfind(b"\n"), block.rfind(b"\r")) + 1
    try:
        json.loads(block[end:] or b"{}")
    except ValueError:
        return block[:end] if block[end:].startswith((b"{", b"\0")) else block
    return block


def _columns(block: bytes, previous: int) -> dict[str, Column]:
    """Arrow parses several times faster than `json`. Raises ValueError for anything unusual."""
    if not block.strip():
        return {}
    text = _NULL.sub(f'":{_NOT_FINITE}'.encode(), block)
    options = arrow_json.ReadOptions(use_threads=False, block_size=len(text) + 1)
    table = arrow_json.read_json(io.BytesIO(text), options)
    if "step" not in table.column_names or table["step"].type != pa.int64() or table["step"].null_count:
        raise ValueError("a step is missing")
    steps, columns = _floats(table["step"].combine_chunks()).astype(np.int64), {}
    if np.any(np.diff(steps, prepend=previous) <= 0):
        raise ValueError("the steps are out of order")
    for key in table.column_names:
        if not (_NUMBERS.fullmatch(key) or _LOADS.fullmatch(key)):
            continue
        every = table[key].combine_chunks()
        present, at = every.drop_null(), steps[_floats(every.is_valid().cast(pa.int8())) > 0]
        if _NUMBERS.fullmatch(key):
            columns[key] = Column(at, _floats(present))
        elif pa.types.is_list(present.type) and len(present.value_lengths().unique()) == 1:
            loads = np.nan_to_num(_floats(present.flatten())).reshape(len(at), -1)
            columns[key] = sum_by_steps(Column(at, loads), _LOAD_ROWS)
        else:
            raise ValueError(f"{key} is not a table")
    return columns


def _floats(array: pa.Array) -> np.ndarray:
    """Read from the buffer, because Arrow's `to_numpy` imports pandas, which takes longer than a small report."""
    if array.null_count or not (pa.types.is_integer(array.type) or pa.types.is_floating(array.type)):
        raise ValueError("not numbers")
    array = array.cast(pa.float64(), safe=False)
    values = np.frombuffer(array.buffers()[1], np.float64, len(array), 8 * array.offset)
    return np.where(np.abs(values) < 1e299, values, np.nan)


def _checked(block: bytes, name: str, first_line: int, previous: int) -> bytes:
    """The slow way: name the line at fault, or else drop the keys that the page does not show and Arrow refused."""
    lines, experts = [], dict[str, int]()
    for number, line in enumerate(block.splitlines(), first_line):
        if not line.strip():
            continue
        where = f"{name}, line {number}"
        try:
            row = json.loads(line.decode("utf-8-sig"), parse_constant=lambda _: None)
        except ValueError:
            raise UserError(f"{where} is not JSON in UTF-8. Mend or remove that line.") from None
        if not isinstance(row, dict) or type(row.get("step")) is not int or not previous < row["step"] < 2**53:
            raise UserError(f"{where} needs a whole `step` above {previous}. Mend or remove that line.")
        previous, shown = row["step"], {k: v for k, v in row.items() if _NUMBERS.fullmatch(k) or _LOADS.fullmatch(k)}
        for key, value in shown.items():
            if _LOADS.fullmatch(key):
                fits = isinstance(value, list) and len(value) == experts.setdefault(key, len(value)) > 0
                if not (fits and all(map(_is_number, value)) and None not in value):
                    raise UserError(f"{where}: {key} should have a count for each expert. Mend or remove that line.")
            elif not _is_number(value):
                raise UserError(f"{where}: {key} should be a number, not {value!r}. Mend or remove that line.")
        lines.append(json.dumps(shown))
    return "\n".join(lines).encode()


def _is_number(value: Any) -> bool:
    return value is None or type(value) in (int, float)
