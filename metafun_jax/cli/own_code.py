"""The flags that name a user's own functions. A run never stores them."""

import dataclasses
import importlib
import inspect
import os
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from metafun_jax.config.options import Options, option
from metafun_jax.errors import MetaFunError

_ARGUMENTS = {"model_factory": ("config", "spec", "rngs"), "episode_fn": ("key", "split")}


@dataclasses.dataclass(frozen=True)
class OwnModel(Options):
    """Your own model."""

    model_factory: str = option(
        "", "MODULE:NAME of a function (config, spec, rngs) -> Model. Give it to every command."
    )


@dataclasses.dataclass(frozen=True)
class OwnEpisodes(Options):
    """Your own tasks."""

    episode_fn: str = option(
        "",
        "MODULE:NAME of a function (key, split) -> Episode, or of a numpy_episodes. It goes with "
        "--data=custom:regression or custom:classification.",
    )


def named(options: Mapping[str, Any]) -> dict[str, str]:
    """Those of these flags that were given."""
    return {flag: options[flag] for flag in _ARGUMENTS if options.get(flag)}


def others(options: Mapping[str, Any]) -> dict[str, Any]:
    return {flag: value for flag, value in options.items() if flag not in _ARGUMENTS}


def imported(options: Mapping[str, Any]) -> dict[str, Any]:
    """The functions that `options` name. Importing them may start JAX, so join a cluster first."""
    return {flag: _function(flag, text) for flag, text in named(options).items()}


def resolved(options: Mapping[str, Any]) -> dict[str, Any]:
    """`options`, with the functions in place of their names."""
    return others(options) | imported(options)


def _function(flag: str, text: str) -> Any:
    module, _, name = text.partition(":")
    if module.endswith(".py") or not all(map(str.isidentifier, [*module.split("."), name])):
        raise MetaFunError(f"--{flag}={text} is not MODULE:NAME, such as mine:{flag} for mine.py")
    try:
        found = getattr(_module(module), name, None)
    except ModuleNotFoundError as error:
        raise MetaFunError(
            f"--{flag}={text} needs the module {error.name}, which is neither in this folder nor "
            "installed"
        ) from None
    if found is None:
        raise MetaFunError(f"--{flag}={text} names nothing: {sys.modules[module]} has no {name}")
    from metafun_jax.data.custom import numpy_episodes

    on_host = flag == "episode_fn" and isinstance(found, numpy_episodes)
    try:
        inspect.signature(found.function if on_host else found).bind(*_ARGUMENTS[flag])
    except (TypeError, ValueError):
        arguments = ", ".join(_ARGUMENTS[flag])
        raise MetaFunError(f"--{flag}={text} is not a function of ({arguments})") from None
    return found


def _module(name: str) -> ModuleType:
    """Looks in the current folder first, as `python -m` does."""
    folder = os.getcwd()
    sys.path.insert(0, folder)
    try:
        return importlib.import_module(name)
    finally:
        # The folder goes last, so that the module's later imports work but it hides no library.
        sys.path.remove(folder)
        sys.path.append(folder)
