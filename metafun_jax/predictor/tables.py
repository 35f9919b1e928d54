"""Predicting the rows of a table, which may hold many tasks, each with a context of its own."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from metafun_jax.console import some, warn
from metafun_jax.data.tables import rows
from metafun_jax.data.tables.cells import Table
from metafun_jax.data.tables.columns import Notes
from metafun_jax.data.tables.encoding import Layout
from metafun_jax.data.tables.forecast import Forecast
from metafun_jax.data.tables.reading import matching_columns, read_table
from metafun_jax.data.tables.writing import write_table
from metafun_jax.errors import MetaFunError
from metafun_jax.predictor import inputs
from metafun_jax.predictor.batches import predict_tasks
from metafun_jax.predictor.predictor import Predictor, checked_iters
from metafun_jax.predictor.results import (
    ClassPrediction,
    RegressionPrediction,
    check_probabilities,
    class_columns,
    regression_columns,
    to_result,
)


@dataclasses.dataclass
class _Side:
    """The context or the targets: their features, and their rows in each of the targets' tasks."""

    table: Table
    x: np.ndarray
    tasks: list[Int[np.ndarray, " rows"]]
    notes: Notes


def predict_files(
    predictor: Predictor, context: Path, target: Path, output: Path, num_iters: int | None
) -> int:
    """Writes the target table with its predictions, and returns how many rows it has."""
    names = Layout.of(predictor.spec).names
    known, asked = (Table(read_table(path, names), str(path)) for path in (context, target))
    frame = _predict(predictor, known, asked, num_iters)
    write_table(frame, output)
    return len(frame)


def predict_frames(
    predictor: Predictor, context: Any, target: Any, num_iters: int | None
) -> pd.DataFrame:
    for name, frame in (("context", context), ("target", target)):
        if not isinstance(frame, pd.DataFrame):
            raise MetaFunError(f"{name} must be a pandas DataFrame; `predict` takes arrays")
    return _predict(predictor, Table(context, "context"), Table(target, "target"), num_iters)


def _predict(
    predictor: Predictor, context: Table, target: Table, num_iters: int | None
) -> pd.DataFrame:
    layout, num_iters = Layout.of(predictor.spec), checked_iters(num_iters)
    context_notes, target_notes = Notes(), Notes()
    has_tasks = _has_tasks(layout.task, context, target)
    context, y = rows.labelled(
        context,
        [layout.task] * has_tasks + [layout.label] * bool(layout.label),
        [column.name for column in layout.outputs],
        layout.order,
        context_notes,
    )
    context_tasks, target_tasks, names = _tasks(layout.task if has_tasks else "", context, target)
    known = _Side(context, layout.features(context, context_notes), context_tasks, context_notes)
    asked = _Side(target, layout.features(target, target_notes), target_tasks, target_notes)

    if new := [name for name, own in zip(names, context_tasks, strict=True) if not len(own)]:
        lack = f"no rows for {layout.task} {some(new)}" if has_tasks else "no labelled rows"
        if layout.label:
            raise MetaFunError(f"{context.name} has {lack}; add an example of each class")
        context_notes.append(f"there are {lack}, so the prediction is that for any task")
    if layout.label:
        added = _classify(predictor, layout, known, asked, num_iters)
    else:
        added = _regress(predictor, layout, known, y, asked, num_iters)
    warn(context.name, context_notes)
    warn(target.name, target_notes)
    if taken := [name for name in added if name in target.frame.columns]:
        raise MetaFunError(f"{target.name} already has a column {some(taken)}; rename or drop it")
    return pd.concat([target.frame, pd.DataFrame(added).set_axis(target.frame.index)], axis=1)


def _has_tasks(column: str, context: Table, target: Table) -> bool:
    """Whether the tables name their tasks. For a single task they need not."""
    named = [
        table for table in (context, target) if column and matching_columns(table.frame, column)
    ]
    if len(named) == 1 and named[0].text(column).nunique() > 1:
        other = target if named[0] is context else context
        raise MetaFunError(
            f"{other.name} has no column {column!r}, and {named[0].name} has several tasks; add it"
        )
    return len(named) == 2


def _tasks(column: str, context: Table, target: Table) -> tuple[list, list, list[str]]:
    """For each of the targets' tasks: its context rows, its target rows and its name."""
    if not column:
        return [np.arange(len(context))], [np.arange(len(target))], [""]
    if (blank := rows.blank(target, column)).any():
        target.refuse(column, blank, "names no task; fill it in")
    task, names = pd.factorize(target.text(column))

    def by_task(index: np.ndarray) -> list[np.ndarray]:
        order = np.argsort(index, kind="stable")
        return np.split(order, np.searchsorted(index[order], np.arange(len(names))))[1:]

    return by_task(names.get_indexer(context.text(column))), by_task(task), list(names)


def _regress(
    predictor: Predictor,
    layout: Layout,
    known: _Side,
    y: np.ndarray,
    asked: _Side,
    num_iters: int | None,
) -> dict[str, np.ndarray]:
    spec = predictor.spec
    if layout.forecast:
        assert spec.x_scaling is not None
        _from_now(layout.forecast, known, asked, spec.x_scaling.shift[layout.forecast.feature])
    else:
        for column, values in zip(layout.outputs, y.T, strict=True):
            column.note_far(values, known.notes)
    x, x_target = (inputs.standardised(side.x, spec.x_scaling) for side in (known, asked))
    y = inputs.standardised(y, spec.y_scaling)
    contexts = [inputs.padded_context(x[own], y[own], None) for own in known.tasks]

    (mean, std), has_std = np.empty((2, len(x_target), spec.y_dim)), True
    for _, own, prediction in predict_tasks(predictor, contexts, x_target, asked.tasks, num_iters):
        result = to_result(prediction, spec, None)
        assert isinstance(result, RegressionPrediction)
        mean[own], std[own], has_std = result.mean, result.std, result.std is not None
    names = [column.name for column in layout.outputs]
    return regression_columns(mean, std if has_std else None, names)


def _from_now(forecast: Forecast, known: _Side, asked: _Side, now: float) -> None:
    """Keeps each task's latest rows, and moves the last to `now`, so float32 loses nothing."""
    past, future = known.x[:, forecast.feature], asked.x[:, forecast.feature]
    ahead = np.full(len(future), np.nan)
    for task, (own, targets) in enumerate(zip(known.tasks, asked.tasks, strict=True)):
        if len(own):
            known.tasks[task] = own = own[np.argsort(past[own], kind="stable")[-forecast.window :]]
            ahead[targets] = future[targets] - past[own[-1]]
            past[own] = past[own] - past[own[-1]] + now
    future[:] = np.nan_to_num(ahead) + now
    asked.notes += forecast.out_of_reach(ahead)


def _classify(
    predictor: Predictor, layout: Layout, known: _Side, asked: _Side, num_iters: int | None
) -> dict[str, Any]:
    spec = predictor.spec
    label, names = rows.groups(known.table, layout.label, known.notes)
    check_probabilities(len(asked.x), len(names), asked.table.name)
    x, x_target = (inputs.standardised(side.x, spec.x_scaling) for side in (known, asked))
    classes, contexts = [], []
    for own in known.tasks:
        present, number = np.unique(label[own], return_inverse=True)
        classes.append(present)
        contexts.append(inputs.padded_context(x[own], number.astype(np.int32), len(present)))

    # A class that a task's context lacks keeps probability 0.
    probs = np.zeros((len(x_target), len(names)), np.float32)
    predicted = np.zeros(len(x_target), int)
    for task, own, output in predict_tasks(predictor, contexts, x_target, asked.tasks, num_iters):
        result = to_result(output, spec, classes[task])
        assert isinstance(result, ClassPrediction)
        predicted[own], probs[np.ix_(own, classes[task])] = result.labels, result.probs
    originals = known.table[layout.label].iloc[np.unique(label, return_index=True)[1]]
    return class_columns(originals.array[predicted], probs, names)
