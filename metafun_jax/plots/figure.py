"""What all figures share."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np


@contextlib.contextmanager
def panels(path: Path, rows: int, columns: int, *, share: bool = False) -> Iterator[np.ndarray]:
    """Gives a (rows, columns) array of axes, and saves the figure to `path`."""
    import matplotlib  # Here, as it takes longer to import than a short command takes to run.
    from matplotlib.figure import Figure

    # Users' text stays text, even with a $ in it.
    style: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    with matplotlib.rc_context(style):
        figure = Figure(figsize=(3.6 * columns, 2.8 * rows), layout="constrained")
        yield figure.subplots(rows, columns, squeeze=False, sharex=share, sharey=share)
        figure.savefig(path, dpi=110)
