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
from metafun_jax.errors import MetaFunError
from metafun_jax.predictor.compiled import CompiledModel, checked_iters, joined, predict_tasks
from metafun_jax.predictor.frames import check_series
from metafun_jax.predictor.inputs import (
    Classes,
    model_inputs,
    padded_context,
    possible_classes,
    standardised,
    supported,
)
from metafun_jax.predictor.results import ClassPrediction, RegressionPrediction, check_probabilities


@dataclasses.dataclass
class _Side:
    """The context or the targets: their features, and their rows in each of the targets' tasks."""

    table: Table
    x: np.ndarray
    tasks: list[Int[np.ndarray, " rows"]]
    notes: Notes
    now: Any = np.nan  # In a forecast, the end of the context of each row's task.


def predict_table_files(
    model: CompiledModel, context: Path, target: Path, num_iters: int | None
) -> pd.DataFrame:
    names = Layout.of(model.spec).names
    known, asked = (Table(read_table(path, names), str(path)) for path in (context, target))
    return _beside(asked.frame, _predict(model, known, asked, num_iters), asked.name)


def predict_frames(
    model: CompiledModel, context: Any, target: Any, num_iters: int | None
) -> pd.DataFrame:
    for name, frame in (("context", context), ("target", target)):
        if not isinstance(frame, pd.DataFrame):
            raise MetaFunError(f"{name} must be a pandas DataFrame; `predict` takes arrays")
    known, asked = Table.of(context, "context"), Table.of(target, "target")
    return _beside(target, _predict(model, known, asked, num_iters), "target")


def _beside(frame: pd.DataFrame, added: dict[str, Any], name: str) -> pd.DataFrame:
    if taken := [column for column in added if column in frame.columns]:
        raise MetaFunError(f"{name} already has a column {some(taken)}; rename or drop it")
    return pd.concat([frame, pd.DataFrame(added).set_axis(frame.index)], axis=1)


def _predict(
    model: CompiledModel, context: Table, target: Table, num_iters: int | None
) -> dict[str, Any]:
    """The columns to add to the targets."""
    layout = Layout.of(model.spec).spelled_as(target, context)
    num_iters = checked_iters(num_iters)
    context_notes, target_notes = Notes(), Notes()
    columns = _task_columns(layout, context, target)
    context, y = rows.labelled(
        context,
        [*columns, *filter(None, [layout.label])],
        [column.name for column in layout.outputs],
        layout.output_gaps,
        layout.order,
        context_notes,
    )
    context_tasks, target_tasks, names = _tasks(columns, context, target)
    known = _Side(context, layout.features(context, context_notes), context_tasks, context_notes)
    asked = _Side(target, layout.features(target, target_notes), target_tasks, target_notes)
    if layout.forecast:
        check_series(model.spec, context, known.x[:, layout.forecast.feature], y)

    if new := [name for name, own in zip(names, context_tasks, strict=True) if not len(own)]:
        lack = f"no rows for {' / '.join(columns)} {some(new)}" if columns else "no labelled rows"
        if layout.label:
            raise MetaFunError(f"{context.name} has {lack}; add an example of each class")
        context_notes.append(f"there are {lack}, so the prediction is that for any task")
    if layout.label:
        added = _classify(model, layout, known, asked, num_iters)
    else:
        added = _regress(model, layout, known, y, asked, num_iters)
    warn(context.name, context_notes)
    warn(target.name, target_notes)
    return added


def _task_columns(layout: Layout, context: Table, target: Table) -> list[str]:
    """The task columns that both tables have. Tables of a single task need none."""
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
    model: CompiledModel,
    layout: Layout,
    known: _Side,
    y: np.ndarray,
    asked: _Side,
    num_iters: int | None,
) -> dict[str, np.ndarray]:
    spec, likelihood = model.spec, model.likelihood
    for column, values in zip(layout.outputs, y.T, strict=True):
        if likelihood and not (possible := supported(likelihood, values)).all():
            problem = f"is a value that the {likelihood.__name__} likelihood does not support"
            known.table.refuse(column.name, ~possible, problem)
        if not layout.forecast and model.unfamiliar != "adapt":
            column.note_far(values, known.notes)
    if layout.forecast:
        _keep_latest(layout.forecast, known, asked)
    if not asked.tasks:  # A table with no rows still gains the model's columns.
        known.tasks = asked.tasks = [np.arange(0)]
    x, x_target = (model_inputs(spec, side.x, side.now) for side in (known, asked))
    y = standardised(y, spec.y_scaling)
    contexts = [padded_context(x[own], y[own], None) for own in known.tasks]
    blocks = predict_tasks(model, contexts, x_target, asked.tasks, num_iters)
    _, places, parts = zip(*blocks, strict=True)
    prediction = joined(parts, np.argsort(np.concatenate(places)))
    names = [column.name for column in layout.outputs]
    return RegressionPrediction.of(prediction, spec.y_scaling).columns(names)


def _keep_latest(forecast: Forecast, known: _Side, asked: _Side) -> None:
    """Cuts each task's context to the rows that the model reads, and notes where it ends."""
    time = known.x[:, forecast.feature]
    known.now, asked.now = (np.full(len(side.x), np.nan) for side in (known, asked))
    for task, (own, targets) in enumerate(zip(known.tasks, asked.tasks, strict=True)):
        if len(own):
            known.tasks[task] = own = own[np.argsort(time[own], kind="stable")[-forecast.window :]]
            known.now[own] = asked.now[targets] = time[own[-1]]
    asked.notes += forecast.out_of_reach(asked.x, asked.now)


def _classify(
    model: CompiledModel, layout: Layout, known: _Side, asked: _Side, num_iters: int | None
) -> dict[str, Any]:
    spec = model.spec
    label, names = rows.groups(known.table, [layout.label], known.notes)
    originals = known.table[layout.label].iloc[np.unique(label, return_index=True)[1]]
    every = possible_classes(spec, names)
    label, shared = np.searchsorted(every.names, names)[label], len(spec.shared_classes or ())
    check_probabilities(len(asked.x), len(every.names), asked.table.name)
    x, x_target = (model_inputs(spec, side.x) for side in (known, asked))
    classes, contexts = [], []
    # Shared classes keep their numbers in every task. A task's others are numbered after them.
    for own in known.tasks:
        possible = np.union1d(label[own], np.flatnonzero(every.numbers < shared))
        numbers = every.numbers[possible]
        numbers[numbers >= shared] = shared + np.arange(np.sum(numbers >= shared))
        classes.append(Classes(possible, numbers))
        y = numbers[np.searchsorted(possible, label[own])]
        contexts.append(padded_context(x[own], y, numbers))

    # A class that a task cannot have keeps probability 0.
    probs = np.zeros((len(x_target), len(every.names)), np.float32)
    predicted = np.zeros(len(x_target), int)
    for task, own, output in predict_tasks(model, contexts, x_target, asked.tasks, num_iters):
        result = ClassPrediction.of(output.logits, classes[task])
        predicted[own], probs[np.ix_(own, result.classes)] = result.labels, result.probs
    # Labels keep the type of the context's column, also for a shared class that it lacks.
    lacking = np.setdiff1d(every.names, names)
    if len(lacking):
        typed = like(np.array(originals.tolist()), lacking.astype(str))
        originals = pd.Series([*originals, *typed.tolist()])
        originals = originals.astype(str) if originals.dtype == object else originals
    place = pd.Index([*names, *lacking]).get_indexer(every.names)
    return ClassPrediction(originals.array[place[predicted]], probs, every.names).columns()
