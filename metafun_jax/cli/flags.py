"""absl flags and their help, generated from `Options` dataclasses."""

import dataclasses
import difflib
import re
import textwrap
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from absl import flags

from metafun_jax.config.options import Options, as_text, option_types
from metafun_jax.errors import MetaFunError
from metafun_jax.files import local_path

Groups = Sequence[type[Options]]


def parse(groups: Groups, arguments: Sequence[str]) -> dict[str, Any]:
    """The flags that were given, from flag files too. The dataclasses check their values."""
    values = flags.FlagValues()
    values.set_gnu_getopt()
    for group in groups:
        for name, kind in option_types(group).items():
            if name not in values:
                define = flags.DEFINE_boolean if kind is bool else flags.DEFINE_string
                define(name, None, "", flag_values=values)
    for path in re.findall(r"^--?flagfile[=\n](.*)", "\n".join(arguments), re.MULTILINE):
        local_path(path, "flagfile")
    try:
        _, *stray = values(["metafun", *arguments])
    except flags.UnrecognizedFlagError as error:
        guesses = difflib.get_close_matches(error.flagname, list(values), 1)
        hint = f"try --{guesses[0]}" if guesses else "see --help"
        raise MetaFunError(f"--{error.flagname} is not a flag of this command; {hint}") from None
    except flags.Error as error:
        raise MetaFunError(str(error).removeprefix("ERROR:: ")) from None
    if stray:
        raise MetaFunError(f"{stray[0]!r} is not a flag; flags are written --name=value")
    return {name: values[name].value for name in values if values[name].present}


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
