"""The base of every config section, and the units that settings are written in."""

import re
from fractions import Fraction
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _no_bool_as_number(cls, values: Any) -> Any:
        """Pydantic would take `true` for 1. In a list it is refused, like any value of the wrong type."""
        if not isinstance(values, dict):
            return values
        wrong = [k for k, field in cls.model_fields.items() if "bool" not in str(field.annotation)]
        return {key: [value] if isinstance(value, bool) and key in wrong else value for key, value in values.items()}


class Conflicts(ValueError):
    """Settings of one section that cannot hold together, as {key: reason}."""

    def __init__(self, reasons: dict[str, str]) -> None:
        super().__init__("; ".join(f"{key}: {reason}" for key, reason in reasons.items()))
        self.reasons = reasons


def require(*checks: tuple[object, str, str]) -> None:
    """Raise for every (condition, key, reason) whose condition fails, all at once."""
    if reasons := {key: reason for holds, key, reason in checks if not holds}:
        raise Conflicts(reasons)


_NUMBER = r"\d[\d_]*(?:\.\d+)?(?:[eE]\+?\d+)?"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_EXAMPLES = {"ba": "100ba (batches)", "tok": "2e9tok", "ep": "1ep", "dur": "0.1dur (of the run)", "s": "90s, 30m, 4h"}


def parse_time(text: str) -> tuple[Fraction, str]:
    """Split `100ba`, `2e9tok`, `1.5ep`, `0.1dur` or `1h30m` into amount and unit. Wall time comes in seconds."""
    if match := re.fullmatch(rf"({_NUMBER}) ?(ba|tok|ep|dur)", text):
        return Fraction(match[1].replace("_", "")), match[2]
    if re.fullmatch(rf"(?:{_NUMBER}[smhd])+", text):
        parts = re.findall(rf"({_NUMBER})([smhd])", text)
        return Fraction(sum(Fraction(amount.replace("_", "")) * _SECONDS[unit] for amount, unit in parts)), "s"
    raise ValueError(f"{text!r} is not a time")


def seconds(text: str) -> float:
    return float(parse_time(text)[0])


def _time_in(*units: str, zero: bool = False) -> BeforeValidator:
    def check(value: Any) -> str:
        try:
            amount, unit = parse_time(str(value))
        except ValueError:
            amount, unit = Fraction(0), ""
        if unit not in units:
            raise ValueError(f"{value!r} needs one of these units: {', '.join(_EXAMPLES[u] for u in units)}")
        if unit == "ba" and amount.denominator != 1:
            raise ValueError(f"{value} is not a whole number of batches")
        if amount == 0 and not zero:
            raise ValueError("must be more than zero")
        return str(value)

    return BeforeValidator(check)


def _to_bytes(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(rf"({_NUMBER}) ?([kmgt]?)(i?)b?", value.lower()):
        return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
    raise ValueError(f"{value!r} is not a size such as 500mb or 20gb")


Duration = Annotated[str, _time_in("ba", "tok", "ep")]
Interval = Annotated[str, _time_in("ba", "tok", "ep", "dur")]
Span = Annotated[str, _time_in("ba", "tok", "ep", "dur", zero=True)]
SaveInterval = Annotated[str, _time_in("ba", "tok", "ep", "dur", "s")]
WallTime = Annotated[str, _time_in("s")]
Bytes = Annotated[int, BeforeValidator(_to_bytes), Field(gt=0)]
Probability = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(pattern=r"^[\w.+=-]+$")]
