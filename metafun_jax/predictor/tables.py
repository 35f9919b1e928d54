"""Predicting the rows of a table, which may hold many tasks, each with a context of its own."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from metafun_jax.console import some, warn
from metafun_jax.data.names import like
from metafun_jax.data.tables import rows, tasks
from metafun_jax.data.tables.cells import Table
from metafun_jax.data.tables.columns import Notes
from metafun_jax.data.tables.encoding import Layout
from metafun_jax.data.tables.forecast import Forecast
from metafun_jax.data.tables.reading import read_table
from metafun_jax.data.tables.writing import write_table
from metafun_jax.errors import MetaFunError
from metafun_jax.predictor import frames, inputs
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
    frame = _beside(asked.frame, _predict(predictor, known, asked, num_iters), asked.name)
    write_table(frame, output)
    return len(frame)


def predict_frames(
    predictor: Predictor, context: Any, target: Any, num_iters: int | None
) -> pd.DataFrame:
    for name, frame in (("context", context), ("target", target)):
        if not isinstance(frame, pd.DataFrame):
            raise MetaFunError(f"{name} must be a pandas DataFrame; `predict` takes arrays")
    known, asked = Table.of(context, "context"), Table.of(target, "target")
    return _beside(target, _predict(predictor, known, asked, num_iters), "target")


def _beside(frame: pd.DataFrame, added: dict[str, Any], name: str) -> pd.DataFrame:
    if taken := [column for column in added if column in frame.columns]:
        raise MetaFunError(f"{name} already has a column {some(taken)}; rename or drop it")
    return pd.concat([frame, pd.DataFrame(added).set_axis(frame.index)], axis=1)


def _predict(
    predictor: Predictor, context: Table, target: Table, num_iters: int | None
) -> dict[str, Any]:
    """The columns to add to the targets."""
    layout = Layout.of(predictor.spec).spelled_as(target, context)
    num_iters = checked_iters(num_iters)
    context_notes, target_notes = Notes(), Notes()
    columns = _task_columns(layout, context, target)
    context, y = rows.labelled(
        context,
        [*columns, *filter(None, [layout.label])],
        [column.name for column in layout.outputs],
        layout.order,
        context_notes,
    )
    context_tasks, target_tasks, names = _tasks(columns, context, target)
    known = _Side(context, layout.features(context, context_notes), context_tasks, context_notes)
    asked = _Side(target, layout.features(target, target_notes), target_tasks, target_notes)
    if layout.forecast:
        frames.check_series(predictor.spec, context, known.x[:, layout.forecast.feature], y)

    if new := [name for name, own in zip(names, context_tasks, strict=True) if not len(own)]:
        lack = f"no rows for {' / '.join(columns)} {some(new)}" if columns else "no labelled rows"
        if layout.label:
            raise MetaFunError(f"{context.name} has {lack}; add an example of each class")
        context_notes.append(f"there are {lack}, so the prediction is that for any task")
    if layout.label:
        added = _classify(predictor, layout, known, asked, num_iters)
    else:
        added = _regress(predictor, layout, known, y, asked, num_iters)
    warn(context.name, context_notes)
    warn(target.name, target_notes)
    return added


def _task_columns(layout: Layout, context: Table, target: Table) -> list[str]:
    """Those that both tables have. For a single task they need none."""
    shared = tasks.present(target, tasks.present(context, layout.task))
    for table, other in ((context, target), (target, context)):
        if (own := tasks.present(table, layout.task)) == shared:
            continue
        # A column of one table alone does no harm if it tells no more tasks apart.
        if tasks.task_names(table, own).nunique() > tasks.task_names(table, shared).nunique():
            lacking = some(column for column in own if column not in shared)
            raise MetaFunError(
                f"{other.name} has no column {lacking}, and {table.name} has several tasks; add it"
            )
    tasks.check_one_task(context, target, layout.task, layout.familiar)
    return shared


def _tasks(columns: list[str], context: Table, target: Table) -> tuple[list, list, list[str]]:
    """For each of the targets' tasks: its context rows, its target rows and its name."""
    if not columns:
        return [np.arange(len(context))], [np.arange(len(target))], [""]
    for column in columns:
        if (blank := rows.blank(target, column)).any():
            target.refuse(column, blank, "names no task; fill it in")
    task, names = pd.factorize(tasks.task_names(target, columns))

    def by_task(index: np.ndarray) -> list[np.ndarray]:
        order = np.argsort(index, kind="stable")
        return np.split(order, np.searchsorted(index[order], np.arange(len(names))))[1:]

    own = names.get_indexer(tasks.task_names(context, columns))
    return by_task(own), by_task(task), list(names)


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
    label, names = rows.groups(known.table, [layout.label], known.notes)
    originals = known.table[layout.label].iloc[np.unique(label, return_index=True)[1]]
    every = inputs.possible_classes(spec, names)
    label, shared = np.searchsorted(every.names, names)[label], len(spec.shared_classes or ())
    check_probabilities(len(asked.x), len(every.names), asked.table.name)
    x, x_target = (inputs.standardised(side.x, spec.x_scaling) for side in (known, asked))
    classes, contexts = [], []
    for own in known.tasks:
        possible = np.union1d(label[own], np.flatnonzero(every.numbers < shared))
        numbers = every.numbers[possible]
        numbers[numbers >= shared] = shared + np.arange(np.sum(numbers >= shared))
        classes.append(inputs.Classes(possible, numbers))
        y = numbers[np.searchsorted(possible, label[own])]
        contexts.append(inputs.padded_context(x[own], y, numbers))

    # A class that a task cannot have keeps probability 0.
    probs = np.zeros((len(x_target), len(every.names)), np.float32)
    predicted = np.zeros(len(x_target), int)
    for task, own, output in predict_tasks(predictor, contexts, x_target, asked.tasks, num_iters):
        result = to_result(output, spec, classes[task])
        assert isinstance(result, ClassPrediction)
        predicted[own], probs[np.ix_(own, result.classes)] = result.labels, result.probs
    lacking = np.setdiff1d(every.names, names)
    if len(lacking):
        typed = like(np.array(originals.tolist()), lacking.astype(str))
        originals = pd.Series([*originals, *typed.tolist()])
        originals = originals.astype(str) if originals.dtype == object else originals
    place = pd.Index([*names, *lacking]).get_indexer(every.names)
    return class_columns(originals.array[place[predicted]], probs, every.names)
