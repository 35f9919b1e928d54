"""Regression episodes from the tasks of a table. Rows are sorted by task."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int, PRNGKeyArray

from metafun_jax.config import Range
from metafun_jax.core.episode import Episode
from metafun_jax.data.samplers import Sampler, draw_distinct, draw_size, split_rows
from metafun_jax.data.tables.forecast import SLACK


class TaskPicker(Sampler):
    """Picks a task, and rows of it. A task's rows are `size` in a row from `start`."""

    y: Float[Any, "rows outputs"]
    start: Int[Any, " tasks"]
    size: Int[Any, " tasks"]
    shots: Range = struct.field(pytree_node=False)
    queries: Range = struct.field(pytree_node=False)
    gaps: bool = struct.field(pytree_node=False)  # Whether `y` has NaN, which masks then hide.

    def sample(self, key: PRNGKeyArray) -> Episode:
        task_key, shots_key, queries_key, rows_key = jax.random.split(key, 4)
        task = draw_size(task_key, Range(0, len(self.start) - 1))
        context, targets, context_mask, target_mask = self.pick(
            rows_key, task, draw_size(shots_key, self.shots), draw_size(queries_key, self.queries)
        )
        y_context, y_target = self.y[context], self.y[targets]
        if self.gaps:
            context_mask = context_mask[:, None] & ~jnp.isnan(y_context)
            target_mask = target_mask[:, None] & ~jnp.isnan(y_target)
        return Episode(context, y_context, targets, y_target, context_mask, target_mask, task=task)

    def pick(
        self, key: PRNGKeyArray, task: Array, shots: Array, queries: Array
    ) -> tuple[Array, Array, Array, Array]:
        """The context's rows and the targets', then the mask of each."""
        context, targets, context_mask, target_mask = split_rows(
            key, self.size[task], shots, queries, self.shots.high, self.queries.high
        )
        return self.start[task] + context, self.start[task] + targets, context_mask, target_mask

    def facts(self) -> dict[str, int]:
        return {"tasks": len(self.start)}


class Cuts(NamedTuple):
    """The places at which a task's rows, in order of time, divide into a past and a future."""

    row: Int[Array | np.ndarray, " cuts"]  # The first of the future.
    past: Int[Array | np.ndarray, " cuts"]  # Rows before it.
    future: Int[Array | np.ndarray, " cuts"]  # Rows within the horizon.


class ForecastPicker(TaskPicker):
    """The latest rows before a cut, and some of those after it. `start` counts `cuts`."""

    cuts: Cuts

    def pick(
        self, key: PRNGKeyArray, task: Array, shots: Array, queries: Array
    ) -> tuple[Array, Array, Array, Array]:
        cut_key, targets_key = jax.random.split(key)
        cut = self.start[task] + jax.random.randint(cut_key, (), 0, self.size[task])
        row, past, future = (part[cut] for part in self.cuts)
        back = jnp.arange(self.shots.high)
        return (
            jnp.maximum(row - 1 - back, 0),
            row + draw_distinct(targets_key, future, self.queries.high),
            back < jnp.minimum(shots, past),
            jnp.arange(self.queries.high) < jnp.minimum(queries, future),
        )


def task_picker(
    task: Int[np.ndarray, " rows"], y: np.ndarray, shots: Range, queries: Range
) -> TaskPicker:
    _, start, size = np.unique(task, return_index=True, return_counts=True)
    shots = shots.at_most(size.max() - 1)
    queries = queries.at_most(size.max() - shots.low)
    return TaskPicker(y, start, size, shots, queries, gaps=bool(np.isnan(y).any()))


def forecast_picker(
    task: Int[np.ndarray, " rows"], y: np.ndarray, cuts: Cuts, shots: Range, queries: Range
) -> ForecastPicker:
    # A cut needs `shots.low` rows before it. In a shorter task, only the last cut is kept.
    longest, owner = np.zeros(task.max() + 1, int), task[cuts.row]
    np.maximum.at(longest, owner, cuts.past)
    longest_here = longest[owner]  # Named, as mypy takes minutes over the nested overloads.
    enough = cuts.past >= np.minimum(shots.low, longest_here)
    cuts = Cuts(*(part[enough] for part in cuts))
    _, start, size = np.unique(owner[enough], return_index=True, return_counts=True)
    sizes = shots.at_most(cuts.past.max()), queries.at_most(cuts.future.max())
    return ForecastPicker(y, start, size, *sizes, gaps=False, cuts=cuts)


def find_cuts(
    task: Int[np.ndarray, " rows"], time: Float[np.ndarray, " rows"], horizon: float
) -> Cuts:
    """Rows that share a time stay on one side of a cut."""
    row = 1 + np.flatnonzero((np.diff(task) == 0) & (np.diff(time) > 0))
    # Complex numbers sort by their real part and then the other: by task and then by time.
    limit = task[row] + 1j * (time[row - 1] + horizon * SLACK)
    future = np.searchsorted(task + 1j * time, limit, side="right") - row
    past = row - np.searchsorted(task, task[row])
    return Cuts(*(part[future > 0] for part in (row, past, future)))
