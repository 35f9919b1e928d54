"""The flags of a command and their help, generated from `Options` dataclasses."""

import dataclasses
import textwrap
import typing
from collections.abc import Mapping
from typing import Any

from metafun_jax.config.options import as_text, option_types
from metafun_jax.config.parsing import Groups
from metafun_jax.config.parsing import parse as parse
from metafun_jax.errors import MetaFunError


def require(options: Mapping[str, Any], *names: str) -> None:
    for name in names:
        if not options.get(name):
            raise MetaFunError(f"--{name} is required")


def describe(groups: Groups) -> str:
    """Each group's flags under its docstring. A flag that an earlier group has is only named."""
    lines: list[str] = []
    seen: set[tuple[str, str]] = set()
    for group in groups:
        lines += ["", (group.__doc__ or "").partition("\n")[0]]
        repeated = []
        for field in dataclasses.fields(group):
            choices = typing.get_args(option_types(group)[field.name])
            text = field.metadata["help"]
            if choices and isinstance(choices[0], str):
                text += f" One of {', '.join(choices)}."
            flag = f"--{field.name}" + (
                "" if field.default is None else f"={as_text(field.default)}"
            )
            if (field.name, text) in seen:
                repeated.append(flag)
                continue
            seen.add((field.name, text))
            lines += textwrap.wrap(
                text, 100, initial_indent=f"  {flag:<28} ", subsequent_indent=" " * 31
            )
        if repeated:
            also = "Also, as above: " + " ".join(repeated)
            lines += textwrap.wrap(also, 100, initial_indent="  ", subsequent_indent="  ")
    return "\n".join(lines)
