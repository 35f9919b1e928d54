"""Chooses the command, and turns errors into one line and an exit code."""

import contextlib
import importlib
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType

from metafun_jax import __version__
from metafun_jax.cli import flags, runtime
from metafun_jax.console import say
from metafun_jax.errors import Interrupted, MetaFunError

COMMANDS = ("train", "eval", "predict", "export", "embed", "iterations", "compare", "search")

FAILED = 1
UNFINISHED = 75  # EX_TEMPFAIL: run the same command again.

_LESS_MEMORY = {
    "eval": "lower --shots, --queries or --ways",
    "predict": "give a smaller --context, or set JAX_PLATFORMS=cpu",
    "export": "set JAX_PLATFORMS=cpu",
}
_HELP = {"--help", "-h", "--helpfull", "--helpshort"}
_FLAG_NOTES = """\
--flagfile=FILE reads flags from a file, one a line. A later flag overrides an earlier one.
Turn a true/false flag off with --noNAME."""


def main(arguments: Sequence[str] | None = None) -> None:
    with plain_errors():
        _dispatch(sys.argv[1:] if arguments is None else arguments)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (MetaFunError, OSError, MemoryError) as error:
        say(f"error: {' '.join(str(error).split()) or 'out of memory'}")
        sys.exit(FAILED)
    except KeyboardInterrupt as interrupt:
        say(f"Interrupted: {interrupt}" if isinstance(interrupt, Interrupted) else "Interrupted.")
        sys.exit(UNFINISHED)


def _dispatch(arguments: Sequence[str]) -> None:
    name, *rest = arguments or ["--help"]
    if name in _HELP:
        print("usage: metafun COMMAND [--flag=value ...]\n")
        print(*(f"  {each:<12}{_command(each).__doc__}" for each in COMMANDS), sep="\n")
        print("\nmetafun COMMAND --help lists a command's flags.")
    elif name == "--version":
        print(__version__)
    elif name not in COMMANDS:
        raise MetaFunError(f"{name!r} is not a command; choose from {', '.join(COMMANDS)}")
    elif _HELP.intersection(rest):
        command = _command(name)
        print(f"usage: metafun {name} [--flag=value ...]\n\n{command.__doc__}\n\n{_FLAG_NOTES}")
        print(flags.describe(command.OPTIONS, [each for each in rest if each not in _HELP]))
    else:
        options = flags.parse(_command(name).OPTIONS, rest)
        runtime.prepare()
        runtime.share_devices(name)
        with _memory_errors(name):
            _command(name).run(options)


@contextlib.contextmanager
def _memory_errors(command: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:  # JAX raises either, with pages of detail.
        if "RESOURCE_EXHAUSTED" not in str(error) or "memory" not in str(error).lower():
            raise
        remedy = _LESS_MEMORY.get(command, "lower --batch_size, or add --remat")
        raise MetaFunError(f"the device ran out of memory; {remedy}") from None


def _command(name: str) -> ModuleType:
    return importlib.import_module(f"metafun_jax.cli.{name}")
