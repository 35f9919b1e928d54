"""The figures of a run directory."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from metafun_jax.plots.figure import panels

Points = tuple[Float[np.ndarray, " points"], Float[np.ndarray, " points"]]
_MOST_PANELS = 9


def plot_learning_curve(rows: Sequence[Mapping[str, Any]], best_step: int, path: Path) -> None:
    found = dict.fromkeys(name for row in reversed(rows) for name in row)
    names = [name for name in found if name == "loss" or name.startswith("val_")]
    with panels(path, 1, len(names)) as axes:
        for axis, name in zip(axes.flat, names, strict=True):
            axis.plot(
                *zip(*((row["step"], row[name]) for row in rows if name in row), strict=True), ".-"
            )
            axis.axvline(best_step, color="grey", linestyle=":", label="kept weights")
            axis.set(xlabel="step", title=name)
        axes[0, 0].legend(frameon=False)


def plot_fit(
    grid: Float[np.ndarray, " grid"],
    mean: Float[np.ndarray, "iterations grid"],
    band: Sequence[Float[np.ndarray, "iterations grid"]],
    context: Points,
    targets: Points,
    path: Path,
) -> None:
    """The prediction after each iteration, with any `band` of a lower and an upper bound."""
    shown = np.unique(np.linspace(0, len(mean) - 1, _MOST_PANELS).round().astype(int))
    columns = min(len(shown), 3)
    with panels(path, math.ceil(len(shown) / columns), columns, share=True) as axes:
        for axis, count in zip(axes.flat, shown, strict=False):
            axis.plot(grid, mean[count], label="prediction")
            if band:
                axis.fill_between(grid, band[0][count], band[1][count], alpha=0.2, label="95%")
            axis.plot(*context, "ko", markersize=5, label="context")
            axis.plot(*targets, "x", color="grey", markersize=4, label="targets")
            axis.set_title(f"T = {count}")
        for axis in axes.flat[len(shown) :]:
            axis.set_visible(False)
        values = np.concatenate([context[1], targets[1], mean[-1]])
        margin = 0.3 * np.ptp(values) or 1
        axes[0, 0].set_ylim(values.min() - margin, values.max() + margin)
        axes[0, 0].legend(frameon=False)
