"""The flags of a command and their help, generated from `Options` dataclasses."""

import dataclasses
import textwrap
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from metafun_jax.config.models import MODEL_OPTIONS
from metafun_jax.config.options import Groups, as_text, option_types
from metafun_jax.config.parsing import parse as parse
from metafun_jax.config.resolve import TRAIN_OPTIONS, RunConfig, idle_options, resolve
from metafun_jax.errors import MetaFunError

_VALUES = (
    "The values are those that --model={} gets on --data={}. A flag of training that has no value "
    "is unset or has no effect there. Add your own flags to --help to see the values of your run."
)


def require(options: Mapping[str, Any], *names: str) -> None:
    for name in names:
        if not options.get(name):
            raise MetaFunError(f"--{name} is required")


def describe(groups: Groups, arguments: Sequence[str] = ()) -> str:
    """Each group's flags. Those of training show the values that a run with `arguments` gets."""
    values: dict[type, Mapping[str, Any]] = {
        group: {field.name: field.default for field in dataclasses.fields(group)}
        for group in groups
    }
    lines: list[str] = []
    idle: Mapping[str, str] = {}
    if RunConfig in groups:
        try:
            given = parse(groups, arguments)
            names = {name for group in TRAIN_OPTIONS for name in option_types(group)}
            config = resolve({name: given[name] for name in names & given.keys()})
        except (MetaFunError, OSError) as error:  # Whoever is stuck needs the help most.
            lines += ["", *_wrapped(f"Your flags are left out of this help: {error}.")]
            given, config = {}, resolve({})
        idle, chosen = idle_options(config), (config.data, config.training, config.model)
        values |= {group: {} for group in MODEL_OPTIONS} | {type(g): vars(g) for g in chosen}
        values[RunConfig] = {**values[RunConfig], **given}
        # The chosen model's flags come before those of the other models.
        groups = sorted(groups, key=lambda group: not values[group])
        lines += ["", *_wrapped(_VALUES.format(config.model_name, config.data.data))]

    seen: set[tuple[str, str]] = set()
    for group in groups:
        lines += ["", (group.__doc__ or "").partition("\n")[0]]
        repeated = []
        for field in dataclasses.fields(group):
            name, text, value = field.name, field.metadata["help"], values[group].get(field.name)
            choices = typing.get_args(option_types(group)[name])
            if choices and isinstance(choices[0], str):
                text += f" One of {', '.join(choices)}."
            flag = f"--{name}" if value is None or name in idle else f"--{name}={as_text(value)}"
            if (name, text) in seen:
                repeated.append(flag)
            else:
                seen.add((name, text))
                lines += _wrapped(text, f"  {flag:<28} ", " " * 31)
        lines += _wrapped(" ".join(repeated), "  Also, as above: ", "  ")
    return "\n".join(lines)


def _wrapped(text: str, first: str = "", rest: str = "") -> list[str]:
    return textwrap.wrap(text, 100, initial_indent=first, subsequent_indent=rest)
