"""What all figures share."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from metafun_jax.files import replacing


@contextlib.contextmanager
def panels(path: Path, rows: int, columns: int, *, share: bool = False) -> Iterator[np.ndarray]:
    """Gives a (rows, columns) array of axes, and then puts the figure in the place of `path`."""
    import matplotlib  # It takes longer to import than a short command takes to run.
    from matplotlib.figure import Figure

    # A $ in a user's text must not start a formula.
    style: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    with matplotlib.rc_context(style), replacing(path) as draft:
        figure = Figure(figsize=(3.6 * columns, 2.8 * rows), layout="constrained")
        yield figure.subplots(rows, columns, squeeze=False, sharex=share, sharey=share)
        figure.savefig(draft, dpi=110)
