"""Data that is passed in Python, in place of a file."""

import sys
from collections.abc import Mapping
from typing import Any

from metafun_jax.errors import MetaFunError

FRAME, ARRAYS = "<data frame>", "<arrays>"


class InMemory(str):
    """A name that stands for such data and carries it. A run stores only the name."""

    content: Any


def named(data: Any) -> Any:
    """The value of the option `data`: a frame or a mapping gets its name, and a path stays."""
    pandas = sys.modules.get("pandas")  # Importing is slow, and a frame means it is imported.
    if isinstance(data, Mapping):
        name = InMemory(ARRAYS)
    elif pandas and isinstance(data, pandas.DataFrame):
        name = InMemory(FRAME)
    elif data is None or isinstance(data, str) or hasattr(data, "__fspath__"):
        return data
    else:
        raise MetaFunError(
            "data must be a name, a path, a pandas data frame or {'x': x, 'y': y}, not "
            f"{type(data).__name__}"
        )
    name.content = data
    return name


def content(data: str) -> Any:
    """The data behind one of these names, which is lost once the name has been stored."""
    if not isinstance(data, InMemory):
        what, example = (
            ("a data frame", "frame") if data == FRAME else ("arrays", "{'x': x, 'y': y}")
        )
        raise MetaFunError(
            f"the run was trained on {what}, which it does not keep; pass data={example} in "
            "Python, or --data=FILE with the same rows"
        )
    return data.content
