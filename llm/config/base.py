"""The base class of every config section, and the units that settings are written in."""

import re
from fractions import Fraction
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator


class Section(BaseModel):
    """One section of a config: frozen, and with no unknown keys.

    The docstring under each field is its description in the config reference.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_bools_as_numbers(cls, values: Any) -> Any:
        """Pydantic would read `true` as 1. Wrapped in a list, it is refused like any other value of a wrong type."""
        if not isinstance(values, dict):
            return values
        values = dict(values)
        for key, field in cls.model_fields.items():
            if isinstance(values.get(key), bool) and "bool" not in str(field.annotation):
                values[key] = [values[key]]
        return values

    def is_default(self, key: str) -> bool:
        return bool(getattr(self, key) == type(self).model_fields[key].default)


class Conflicts(ValueError):
    """The error for settings that are each valid but do not fit together. `reasons` maps each key to what is wrong."""

    def __init__(self, reasons: dict[str, str]) -> None:
        super().__init__("; ".join(f"{key}: {reason}" for key, reason in reasons.items()))
        self.reasons = reasons


def first_mistake(error: ValidationError) -> str:
    """The first thing that is wrong with settings which were read from a stored model, as `key: reason`."""
    detail = error.errors()[0]
    key = ".".join(map(str, detail["loc"]))
    return f"{key}: {detail['msg'].removeprefix('Value error, ')}"


def raise_conflicts(reasons: dict[str, str]) -> None:
    """Raise `Conflicts` if there are any, so that the user sees all of them at once."""
    if reasons:
        raise Conflicts(reasons)


# The digits are bounded, since `1e999999999` would take minutes to turn into an exact number.
_NUMBER = r"\d[\d_]{0,63}(?:\.\d{1,64})?(?:[eE]\+?\d{1,2})?"
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_UNIT_EXAMPLES = {
    "ba": "100ba (batches)",
    "tok": "2e9tok",
    "ep": "1ep",
    "dur": "0.1dur (of the run)",
    "s": "90s, 30m, 4h",
}
_SIZE_EXPONENTS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_time(text: str) -> tuple[Fraction, str]:
    """Split `100ba`, `2e9tok`, `1.5ep`, `0.1dur` or `1h30m` into amount and unit. Wall time comes in seconds."""
    match = re.fullmatch(rf"({_NUMBER}) ?(ba|tok|ep|dur)", text)
    if match:
        return Fraction(match[1].replace("_", "")), match[2]
    if not re.fullmatch(rf"(?:{_NUMBER}[smhd])+", text):
        raise ValueError(f"{text!r} is not a time")
    total = Fraction(0)
    for amount, unit in re.findall(rf"({_NUMBER})([smhd])", text):
        total += Fraction(amount.replace("_", "")) * _SECONDS_PER_UNIT[unit]
    return total, "s"


def seconds(text: str) -> float:
    """A wall time such as `1h30m`, in seconds."""
    amount, _ = parse_time(text)
    return float(amount)


def _time_validator(*units: str, allow_zero: bool = False, allow_auto: bool = False) -> BeforeValidator:
    """A validator for a time that is written in one of these units."""

    def validate(value: Any) -> str:
        if allow_auto and value == "auto":
            return value
        examples = ", ".join(_UNIT_EXAMPLES[unit] for unit in units)
        if allow_auto:
            examples += "; or write auto"
        wrong_unit = ValueError(f"{value!r} needs one of these units: {examples}")
        try:
            amount, unit = parse_time(str(value))
        except ValueError:
            raise wrong_unit from None
        if unit not in units:
            raise wrong_unit
        if unit == "ba" and amount.denominator != 1:
            raise ValueError(f"{value} is not a whole number of batches")
        if amount == 0 and not allow_zero:
            raise ValueError("must be more than zero")
        return str(value)

    return BeforeValidator(validate)


def _parse_size(value: Any) -> Any:
    """Turn `500mb` or `32mib` into bytes. Anything but text is left to pydantic."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(rf"({_NUMBER}) ?([kmgt]?)(i?)b?", value.lower())
    if not match:
        raise ValueError(f"{value!r} is not a size such as 500mb or 20gb")
    amount, prefix, binary = match.groups()
    base = 1024 if binary else 1000
    return int(float(amount.replace("_", "")) * base ** _SIZE_EXPONENTS[prefix])


Duration = Annotated[str, _time_validator("ba", "tok", "ep")]
Interval = Annotated[str, _time_validator("ba", "tok", "ep", "dur")]
Span = Annotated[str, _time_validator("ba", "tok", "ep", "dur", allow_zero=True)]
SaveInterval = Annotated[str, _time_validator("ba", "tok", "ep", "dur", "s", allow_auto=True)]
WallTime = Annotated[str, _time_validator("s")]
Bytes = Annotated[int, BeforeValidator(_parse_size), Field(gt=0)]
Probability = Annotated[float, Field(ge=0, lt=1)]
NAME_PATTERN = r"^[\w.+=-]+$"
Name = Annotated[str, Field(pattern=NAME_PATTERN)]
