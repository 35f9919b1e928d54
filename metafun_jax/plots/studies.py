"""The figures of the studies, from the rows of their CSV files."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from metafun_jax.plots.figure import panels

Curves = Mapping[str, Sequence[Sequence[Mapping[str, Any]]]]  # Entry -> seed -> rows of metrics.


def plot_iterations(tables: Sequence[pd.DataFrame], path: Path) -> None:
    """A row of panels for each size of episode: quality, latency and arithmetic against T."""
    with panels(path, len(tables), 3) as axes:
        for (quality, latency, flops), table in zip(axes, tables, strict=True):
            for count, rows in table.groupby("trained_iters"):
                colour = _band(quality, rows.num_iters, rows, f"trained with T = {count}")
                own = rows[rows.num_iters == count]
                quality.plot(own.num_iters, own.score, "o", color=colour, markersize=7)
            for count in table.num_iters[table.recommended]:
                quality.axvline(count, color="grey", linestyle=":", label="smallest good T")
            _scale(quality, table)
            _zoom(quality, table, table.num_iters <= table.trained_iters)
            quality.set(title=_title(table))
            costs = table.dropna(subset="adapt_ms").groupby("num_iters").first()
            for stage in ("adapt", "predict"):
                latency.plot(costs[f"{stage}_ms"], ".-", label=stage)
                flops.plot(costs[f"{stage}_flops"] / 1e6, ".-", label=stage)
            latency.set(ylabel="ms a task", ylim=0, title=f"latency on {costs.device.iloc[0]}")
            flops.set(ylabel="MFLOPs a task", ylim=0, title="arithmetic")
            for axis in (quality, latency, flops):
                axis.set_xlabel("iterations T")
                axis.locator_params("x", integer=True)
                axis.legend(frameon=False, fontsize="small")


def plot_comparison(table: pd.DataFrame, curves: Curves, path: Path) -> None:
    """Validation quality as training goes on, then the final score at each size of episode."""
    sizes = [rows for _, rows in table.groupby(_block(table))]
    columns = min(len(sizes) + 1, 3)
    key = f"val_{table.metric.iloc[0]}"
    with panels(path, math.ceil((len(sizes) + 1) / columns), columns) as axes:
        first, *others = axes.flat
        for index, seeds in enumerate(curves.values()):
            for rows in seeds:
                # Untrained weights would set the scale, and hide what follows.
                points = [(row["seconds"], row[key]) for row in rows[1:] if key in row]
                first.plot(*zip(*points, strict=True), ".-", color=f"C{index}", markersize=3, lw=1)
        first.set(title="validation, each seed")
        for axis, rows in zip(others, sizes, strict=False):
            handles = [_mark(axis, row, f"C{index}") for index, row in enumerate(rows.itertuples())]
            axis.set(title=_title(rows))
        for axis in (first, *others[: len(sizes)]):
            _scale(axis, table)
            axis.set(xlabel="training time (s)", xlim=(0, 1.05 * axis.get_xlim()[1]))
        for axis in others[len(sizes) :]:
            axis.set_visible(False)
        first.figure.legend(
            handles, sizes[0].entry, loc="outside lower center", ncols=2 * columns, frameon=False
        )


def plot_context_sizes(table: pd.DataFrame, trained_up_to: int, path: Path) -> None:
    """Each entry's score against the number of context points."""
    shots = table.shots.astype(int)
    with panels(path, 1, 1) as axes:
        axis = axes[0, 0]
        axis.figure.set_size_inches(6, 4)
        for name, rows in table.groupby("entry", sort=False):
            style = {} if rows.trained.all() else {"color": "black", "linestyle": "--"}
            _band(axis, shots[rows.index], rows, str(name), **style)
        if shots.max() > trained_up_to:
            axis.axvspan(trained_up_to, shots.max(), color="0.94", zorder=0, label="past training")
        _scale(axis, table)
        _zoom(axis, table, shots <= trained_up_to)
        axis.set(xlabel="context points", xscale="log")
        axis.set_xticks(shots.unique(), map(str, shots.unique()))
        axis.tick_params("x", which="minor", bottom=False, labelbottom=False)
        axis.legend(frameon=False)


def _block(table: pd.DataFrame) -> pd.Series:
    """Numbers the sizes of episode: an entry has one row at each."""
    return table.groupby(["entry", "trained"]).cumcount()


def _band(axis: Any, x: pd.Series, rows: pd.DataFrame, label: str, **style: Any) -> str:
    (line,) = axis.plot(x, rows.score, marker=".", label=label, **style)
    low, high = rows.score - rows.score_ci95, rows.score + rows.score_ci95
    axis.fill_between(x, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    return line.get_color()


def _mark(axis: Any, row: Any, colour: str) -> Any:
    if not row.trained:
        return axis.axhline(row.score, color=colour, linestyle="--", linewidth=1)
    return axis.errorbar(row.train_seconds, row.score, row.score_ci95, fmt="o", color=colour)


def _scale(axis: Any, table: pd.DataFrame) -> None:
    """Squared errors that span a decade go on a log scale."""
    metric = table.metric.iloc[0]
    axis.set_ylabel(metric)
    if metric == "mse" and 0 < 10 * table.score.min() < table.score.max():
        axis.set_yscale("log")


def _zoom(axis: Any, table: pd.DataFrame, as_trained: pd.Series) -> None:
    """Lets a curve that blows up beyond what it was trained on run off the panel."""
    low, high = table.score[as_trained].min(), table.score[as_trained].max()
    if table.metric.iloc[0] == "log_likelihood" and table.score.min() < 2 * low - high < high:
        axis.set_ylim(2 * low - high, table.score.max() + 0.1 * (high - low))


def _title(rows: pd.DataFrame) -> str:
    sizes = [f"{name} {rows[name].iloc[0]}" for name in ("ways", "shots") if name in rows]
    return ", ".join([rows.split.iloc[0], *sizes])
