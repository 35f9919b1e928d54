"""The paper's figure: how each model's curve moves from one iteration to the next."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from jaxtyping import Float

from metafun_jax.plots.figure import panels
from metafun_jax.plots.training import Points

_MOST_CURVES = 9
_INK, _FAINT = "#1f2430", "#8a909c"


def plot_sinusoid(
    grid: Float[np.ndarray, " grid"],
    truth: Float[np.ndarray, " grid"],
    context: Points,
    curves: Mapping[str, Float[np.ndarray, "iterations grid"]],
    path: Path,
) -> None:
    """A panel for each model, with its curves from light (before it adapts) to dark."""
    from matplotlib import colormaps

    reach = 1.5 * np.abs(truth).max()
    with panels(path, 1, len(curves), share=True) as axes:
        axes[0, 0].figure.set_size_inches(6.4 * len(curves), 4.4)
        axes[0, 0].figure.get_layout_engine().set(w_pad=0.15, h_pad=0.12)
        for axis, (name, means) in zip(axes.flat, curves.items(), strict=True):
            last = len(means) - 1
            axis.axvspan(grid[0], context[0].min() - 0.3, color="#f3f4f7", linewidth=0)
            axis.text(
                0.02, 0.97, "no context here", transform=axis.transAxes, color=_FAINT, va="top"
            )
            counts = np.unique(np.linspace(0, last, _MOST_CURVES).round().astype(int))
            colours = colormaps["YlGnBu"](np.linspace(0.27, 0.85, len(counts)))
            steps = [
                axis.plot(grid, means[count], color=colour, lw=3 if count == last else 1.5)[0]
                for count, colour in zip(counts, colours, strict=True)
            ]
            (true,) = axis.plot(grid, truth, color="#e4572e", linestyle=(0, (3, 3)), lw=1.6)
            (dots,) = axis.plot(*context, "o", color=_INK, markersize=9, mec="white", mew=1.5)
            error = np.mean((means[last] - truth) ** 2)
            axis.set_title(name, loc="left", fontsize=15, fontweight="bold", color=_INK)
            axis.set_title(f"MSE {error:.2g} at T = {last}", loc="right", fontsize=11, color=_FAINT)
            axis.set(xlim=(grid[0], grid[-1]), ylim=(-reach, reach))
            axis.spines[:].set_color(_FAINT)
            axis.tick_params(colors=_FAINT)
            axis.legend(
                steps,
                [f"T = {counts[0]}", *map(str, counts[1:])],
                loc="upper center",
                bbox_to_anchor=(0.5, -0.07),
                ncols=len(steps),
                frameon=False,
                handlelength=1.4,
                handletextpad=0.5,
                columnspacing=1.2,
            )
        axes[0, 0].add_artist(axes[0, 0].get_legend())
        axes[0, 0].legend(
            [true, dots], ["true function", "context"], loc="lower right", frameon=False
        )
