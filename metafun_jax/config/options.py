"""Typed, documented dataclass fields. They check their own values and become the flags."""

import dataclasses
import functools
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

    Args:
      default: the value that it has if no source, model or preset prefers another.
      help: what `--help` says of it.
      at_least, above, below: the limits of a number, or of each number in a list.
      needs: maps other options, or the data's "task" and the kind of its "source", to the values
        with which this one has an effect. If it is a list, any one of its maps is enough.
    """
    limits = {"at_least": at_least, "above": above, "below": below}
    conditions = [needs] if isinstance(needs, Mapping) else needs
    return dataclasses.field(
        default=default, metadata={"help": help, "limits": limits, "needs": conditions}
    )


@dataclasses.dataclass(frozen=True)
class Options:
    """A group of options. It converts each from text, and refuses a value that is bad or idle."""

    def __post_init__(self) -> None:
        vars(self).update(settle([type(self)], given=vars(self), inherited={}))


Groups = Sequence[type[Options]]


def settle(
    groups: Groups, given: Mapping[str, Any], inherited: Mapping[str, Any], **facts: str
) -> dict[str, Any]:
    """A checked value for each option of `groups`. This alone deals with options that are idle.

    An idle option is one that has no effect beside the others. It is put back to its field's
    default, unless the user has moved it, which is an error.

    Args:
      groups: the dataclasses whose options are wanted. Other names are ignored.
      given: what the user chose.
      inherited: the values under those, from a source, a model, a preset or a stored run.
      **facts: the "task" and "source" of the data, where they are known.
    """
    values, unmoved = {}, {}
    for group in groups:
        kinds = option_types(group)
        for field in dataclasses.fields(group):
            name, check = field.name, functools.partial(_checked, field, kinds[field.name])
            unmoved[name] = field.default, check(inherited.get(name, field.default))
            values[name] = check(given[name]) if name in given else unmoved[name][1]
    for name, reason in idle(groups, values | facts).items():
        if values[name] not in unmoved[name]:
            raise MetaFunError(f"--{name} {reason}; remove it")
        values[name] = unmoved[name][0]
    return values


def select[Group: Options](group: type[Group], options: Mapping[str, Any]) -> Group:
    """The dataclass `group`, from those of `options` that it has and that have an effect in it."""
    return group(**settle([group], given={}, inherited=options))


def idle(groups: Groups, values: Mapping[str, Any]) -> dict[str, str]:
    """The options that have no effect beside these `values`, each with the reason."""
    fields = (field for group in groups for field in dataclasses.fields(group))
    return {f.name: reason for f in fields if (reason := _why_idle(f.metadata["needs"], values))}


def _why_idle(needs: Sequence[Condition], values: Mapping[str, Any]) -> str:
    found, wanted = [], []
    for condition in needs:
        # A value that is not known might be any, so it stands in no option's way.
        unmet = [name for name, ok in condition.items() if values.get(name, ok[0]) not in ok]
        if not unmet:
            return ""
        flag = "data" if unmet[0] in ("task", "source") else unmet[0]
        found.append(f"--{flag}={as_text(values[flag])}")
        wanted.append(f"{unmet[0]} {' or '.join(map(as_text, condition[unmet[0]]))}")
    return f"has no effect with {' and '.join(found)} (it needs {', or '.join(wanted)})"


def _checked(field: dataclasses.Field, kind: Any, value: Any) -> Any:
    if value is None and field.default is None:
        return None
    try:
        converted = _convert(value, kind)
    except (TypeError, ValueError):
        raise MetaFunError(f"--{field.name}={value} is not {_describe(kind)}") from None
    _check_limits(field.name, converted, **field.metadata["limits"])
    return converted


def option_types(options: type) -> dict[str, Any]:
    """Each field's type, without its `| None`."""
    return {
        name: typing.get_args(kind)[0] if type(None) in typing.get_args(kind) else kind
        for name, kind in typing.get_type_hints(options).items()
    }


def _describe(kind: Any) -> str:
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
        if not isinstance(number, (int, float)):
            continue
        for holds, rule in (
            (number >= at_least, f"at least {at_least}"),
            (number > above, f"above {above}"),
            (number < below, f"below {below}"),
        ):
            if not holds:
                raise MetaFunError(f"--{name}={as_text(value)} must be {rule}")
