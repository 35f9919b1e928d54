"""Checks that a table's rows belong to one task, or to one series, where only one is expected."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from metafun_jax.console import some
from metafun_jax.data.dataset import Spec
from metafun_jax.data.tables import tasks
from metafun_jax.data.tables.cells import Table, Values
from metafun_jax.data.tables.encoding import Layout, as_rows
from metafun_jax.errors import MetaFunError


def read_one_task(spec: Spec, x: Any) -> tuple[Spec, dict[str, str]]:
    """The spec with this context's spelling of dates, and the task's name in each task column."""
    layout = Layout.of(spec)
    if not isinstance(context := as_rows(layout, x, "x_context"), Table):
        return spec, {}
    task = task_of(spec, x, "x_context", {})
    tasks.check_one_task(context, None, layout.task, layout.familiar)
    return dataclasses.replace(spec, format=layout.spelled_as(context).to_json()), task


def task_of(spec: Spec, x: Any, name: str, expected: Mapping[str, str]) -> dict[str, str]:
    """The one name in each task column that `x` has, which must be any `expected` one."""
    if not isinstance(x, pd.DataFrame):
        return {}
    table, task = Table.of(x, name), {}
    for column in tasks.present(table, spec.format["task"]):
        found = {*table.text(column).unique(), expected.get(column, "")} - {""}
        if len(found) > 1:
            raise MetaFunError(
                f"`predict` takes one task, but with {name} there are several in {column!r} "
                f"({some(sorted(found), 3)}); `predict_table` takes many"
            )
        task[column] = min(found, default="")
    return task


def check_series(spec: Spec, x: Any, time: Values, y: np.ndarray) -> None:
    """Refuses a context, a table or an array, of several series: a forecast would blend them."""
    if len(np.unique(time)) == len(time):
        return
    layout, name = Layout.of(spec), "x_context"
    assert layout.forecast is not None
    if isinstance(x, pd.DataFrame):
        x = Table.of(x, name)
    if isinstance(x, Table):
        columns, name = tasks.present(x, layout.task), x.name
        task = pd.factorize(tasks.task_names(x, columns))[0]
        tasks.check_one_series(x, task, time, layout.names, "give each series a task of its own")
        if columns:
            return
    layout.forecast.check_one_series(time, y, name)
