"""Reading flags and flag files with absl, for the fields of `Options` dataclasses."""

import difflib
import re
from collections.abc import Sequence
from typing import Any

from absl import flags

from metafun_jax.config.options import Groups, option_types
from metafun_jax.errors import MetaFunError
from metafun_jax.files import local_path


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
