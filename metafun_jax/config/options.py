"""Typed, documented dataclass fields. They check their own values and become the flags."""

import dataclasses
import math
import numbers
import os
import typing
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from metafun_jax.errors import MetaFunError


class Range(NamedTuple):
    """Whole numbers from `low` to `high`, both included. Written N or MIN:MAX."""

    low: int
    high: int

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}:{self.high}"


def option(
    default: Any,
    help: str,
    *,
    at_least: float = -math.inf,
    above: float = -math.inf,
    below: float = 2**31,
    needs: Mapping[str, tuple[Any, ...]] | None = None,
) -> Any:
    """A field of an `Options` dataclass.

    `needs` maps other options (or the data's "task" and "source") to the values under which this
    one has an effect. Changing it under any other is an error.
    """
    limits = {"at_least": at_least, "above": above, "below": below}
    return dataclasses.field(
        default=default, metadata={"help": help, "limits": limits, "needs": needs or {}}
    )


@dataclasses.dataclass(frozen=True)
class Options:
    """Converts each field to its declared type, from text too, and checks its limits."""

    def __post_init__(self) -> None:
        kinds = option_types(type(self))
        for field in dataclasses.fields(self):
            value, kind = getattr(self, field.name), kinds[field.name]
            if value is None and field.default is None:
                continue
            try:
                converted = _convert(value, kind)
            except (TypeError, ValueError):
                raise MetaFunError(f"--{field.name}={value} is not {describe(kind)}") from None
            _check_limits(field.name, converted, **field.metadata["limits"])
            object.__setattr__(self, field.name, converted)


def option_types(options: type) -> dict[str, Any]:
    """Each field's type, without its `| None`."""
    hints = typing.get_type_hints(options)
    types = {field.name: hints[field.name] for field in dataclasses.fields(options)}
    return {
        name: typing.get_args(kind)[0] if type(None) in typing.get_args(kind) else kind
        for name, kind in types.items()
    }


def describe(kind: Any) -> str:
    if typing.get_origin(kind) is Literal:
        return "one of " + ", ".join(typing.get_args(kind))
    if typing.get_origin(kind) is tuple:
        return "a comma-separated list"
    return {
        int: "a whole number",
        float: "a finite number",
        bool: "true or false",
        str: "text",
        Range: "N or MIN:MAX",
    }[kind]


def as_text(value: Any) -> str:
    """A value as it is written after a flag."""
    if isinstance(value, bool):
        return str(value).lower()
    return ",".join(map(str, value)) if type(value) in (tuple, list) else str(value)


def _convert(value: Any, kind: Any) -> Any:
    if typing.get_origin(kind) is tuple:
        items = value.split(",") if isinstance(value, str) else value
        return tuple(_convert(item, typing.get_args(kind)[0]) for item in items if item != "")
    if kind is Range:
        ends = value if isinstance(value, (tuple, list)) else str(value).split(":")
        low, high = (_convert(end, int) for end in (ends if len(ends) == 2 else 2 * ends))
        if low <= high:
            return Range(low, high)
    elif kind is int and isinstance(value, (str, numbers.Integral)):
        return int(value)
    elif kind is float and math.isfinite(float(value)):
        return float(value)
    elif kind is str:
        return os.fspath(value)
    elif (kind is bool and isinstance(value, bool)) or value in typing.get_args(kind):
        return value
    raise ValueError(value)


def _check_limits(name: str, value: Any, at_least: float, above: float, below: float) -> None:
    for number in value if isinstance(value, tuple) else (value,):
        if not isinstance(number, numbers.Real):
            continue
        for holds, rule in (
            (not number < at_least, f"at least {at_least}"),
            (not number <= above, f"above {above}"),
            (number < below, f"below {below}"),
        ):
            if not holds:
                raise MetaFunError(f"--{name}={as_text(value)} must be {rule}")
