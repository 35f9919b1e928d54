"""Typed, documented dataclass fields. They check their own values and become the flags."""

import dataclasses
import math
import numbers
import os
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, SupportsInt

from metafun_jax.errors import MetaFunError


class Range(NamedTuple):
    """Whole numbers from `low` to `high`, both included. Written N or MIN:MAX."""

    low: int
    high: int

    def at_most(self, most: SupportsInt) -> "Range":
        return Range(min(self.low, int(most)), min(self.high, int(most)))

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}:{self.high}"


Condition = Mapping[str, tuple[Any, ...]]


def option(
    default: Any,
    help: str,
    *,
    at_least: float = -math.inf,
    above: float = -math.inf,
    below: float = 2**31,
    needs: Condition | Sequence[Condition] = ({},),
) -> Any:
    """A field of an `Options` dataclass.

    `needs` maps other options (or the data's "task" and "source") to the values under which this
    one has an effect. Changing it under any other is an error. Of a list, any one is enough.
    """
    limits = {"at_least": at_least, "above": above, "below": below}
    conditions = [needs] if isinstance(needs, Mapping) else needs
    return dataclasses.field(
        default=default, metadata={"help": help, "limits": limits, "needs": conditions}
    )


def why_idle(field: dataclasses.Field, values: Mapping[str, Any]) -> str:
    """Why an option has no effect beside these `values` of the others, or "" if it has one."""
    unmet = [
        next(
            ((name, values[name], ok) for name, ok in each.items() if values[name] not in ok), None
        )
        for each in field.metadata["needs"]
    ]
    if not all(unmet):
        return ""
    found, wanted = [], []
    for name, value, allowed in filter(None, unmet):
        flag = "data" if name in ("task", "source") else name
        found.append(f"--{flag}={as_text(values.get(flag, value))}")
        wanted.append(f"{name} {' or '.join(map(as_text, allowed))}")
    return f"has no effect with {' and '.join(found)} (it needs {', or '.join(wanted)})"


@dataclasses.dataclass(frozen=True)
class Options:
    """Converts each field to its declared type, from text too, and checks its limits."""

    def __post_init__(self) -> None:
        for name, value in typed(type(self), vars(self)).items():
            object.__setattr__(self, name, value)


def typed(group: type, options: Mapping[str, Any]) -> dict[str, Any]:
    """A value for each field of `group`: that of `options`, converted, or else its default."""
    kinds = option_types(group)
    return {
        field.name: _checked(field, kinds[field.name], options.get(field.name, field.default))
        for field in dataclasses.fields(group)
    }


def _checked(field: dataclasses.Field, kind: Any, value: Any) -> Any:
    if value is None and field.default is None:
        return None
    try:
        converted = _convert(value, kind)
    except (TypeError, ValueError):
        raise MetaFunError(f"--{field.name}={value} is not {describe(kind)}") from None
    _check_limits(field.name, converted, **field.metadata["limits"])
    return converted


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
