"""The labelled rows of a table: their outputs or labels, tasks and splits."""

import collections
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Shaped

from metafun_jax.console import counted, some
from metafun_jax.data.splits import SPLIT_NAMES
from metafun_jax.data.tables.cells import Table
from metafun_jax.data.tables.columns import Column, Notes
from metafun_jax.data.tables.reading import folded
from metafun_jax.data.tables.tasks import task_names


def labelled(
    table: Table,
    texts: Sequence[str],
    outputs: Sequence[str],
    output_gaps: bool,
    order: Column | None,
    notes: Notes,
) -> tuple[Table, Float[np.ndarray, "rows outputs"]]:
    """The rows with a gap in none of these columns, and their outputs. Notes the other rows.

    With `output_gaps`, one output is enough for a row, and those that it lacks are NaN.
    """
    remedy = "correct or empty the cell; a column of classes goes in --label_column"
    y = np.array([table.numbers(name, remedy) for name in outputs])
    y = np.where(np.isnan(y), np.nan, y)  # NaN has many bit patterns, and fingerprints need one.
    gaps = {repr(name): blank(table, name) for name in texts}
    if output_gaps and len(outputs) > 1:
        gaps["output"] = np.isnan(y).all(0)
    else:
        gaps |= dict(zip(map(repr, outputs), np.isnan(y), strict=True))
    if order:
        gaps[repr(order.name)] = np.isnan(order.values(table))
    keep = np.ones(len(table), bool)
    for what, gap in gaps.items():
        if (lost := gap & keep).any():
            count, first = counted(lost.sum(), "row"), table.frame.index[lost][0]
            notes.append(f"left out {count} with no {what}, from row {first}")
        keep &= ~gap
    return table.where(keep), y.reshape(len(outputs), len(table)).T[keep]


def with_company(names: pd.Series, notes: Notes) -> Bool[np.ndarray, " rows"]:
    """Which rows are not alone in their task, as a row of totals is. Notes the others."""
    keep = names.duplicated(keep=False).to_numpy()
    if len(alone := names[~keep]):
        notes.append(f"left out {counted(len(alone), 'task')} with only one row: {some(alone)}")
    return keep


def blank(table: Table, column: str) -> np.ndarray:
    return (table.text(column) == "").to_numpy()


def groups(
    table: Table, columns: Sequence[str], notes: Notes
) -> tuple[Int[np.ndarray, " rows"], Shaped[np.ndarray, " groups"]]:
    """Each row's task or class, as an index into their sorted names."""
    index, names = pd.factorize(task_names(table, columns), sort=True)
    names = names.to_numpy(object)
    counts = collections.Counter(map(folded, names))
    if alike := sorted((name for name in names if counts[folded(name)] > 1), key=folded):
        notes.append(
            f"{some(columns)} has names that differ only in case or spacing, kept apart: "
            f"{some(alike, 4)}"
        )
    return index, names


def given_splits(table: Table, column: str) -> Int[np.ndarray, " rows"]:
    """Each row's index in SPLITS, from a column that must name one."""
    if ((given := split_numbers(table, column)) < 0).any():
        table.refuse(column, given < 0, "must be train, val or test")
    return given


def split_numbers(table: Table, column: str) -> Int[np.ndarray, " rows"]:
    """Each row's index in SPLITS, or -1 for any other text."""
    index, names = pd.factorize(table.text(column))
    return np.array([SPLIT_NAMES.get(folded(name), -1) for name in names], int)[index]
