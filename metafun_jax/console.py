"""Messages for people. They go to stderr, which leaves stdout to results."""

import sys
from collections.abc import Iterable
from typing import SupportsInt


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def warn(source: str, notes: Iterable[str]) -> None:
    for note in notes:
        say(f"warning: {source}: {note}")


def counted(count: SupportsInt, noun: str) -> str:
    return f"{int(count):,} {noun}{'' if count == 1 else 's'}"


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names, quoted, and how many more there are."""
    texts = [repr(str(name)) for name in names]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest
