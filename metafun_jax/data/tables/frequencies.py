"""Classification episodes that are samples of a task's rows, so classes keep their frequencies."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int, PRNGKeyArray, Shaped

from metafun_jax.config import DataConfig, Range
from metafun_jax.console import counted, say
from metafun_jax.core.episode import Episode
from metafun_jax.data.dataset import Rows, Spec
from metafun_jax.data.names import class_numbers
from metafun_jax.data.samplers import RowSampler, Sampler, draw_size, split_rows
from metafun_jax.data.splits import in_split
from metafun_jax.errors import MetaFunError

_PRESENT = 0.9  # Of the tasks that would hold a class by chance.


def shared_classes(
    task: Int[np.ndarray, " rows"], label: Int[np.ndarray, " rows"], names: np.ndarray
) -> dict[str, float]:
    """The classes that any task can have, whether or not its sample does, and their shares."""
    pairs = np.unique(task * len(names) + label)
    shares, sizes = np.bincount(label, minlength=len(names)) / len(label), np.bincount(task)
    shared = shares > 0
    if np.bincount(pairs // len(names)).max() < shared.sum():  # No task holds every class.
        size, tasks = np.unique(sizes, return_counts=True)
        by_chance = (1 - (1 - shares[:, None]) ** size[None]) @ tasks
        shared &= np.bincount(pairs % len(names), minlength=len(names)) >= _PRESENT * by_chance
    return dict(zip(map(str, names[shared]), shares[shared].tolist(), strict=True))


class SamplePicker(Sampler):
    """Picks a task, and rows of it whatever their class. Rows are sorted by task and class."""

    start: Int[Any, "tasks classes"]
    size: Int[Any, "tasks classes"]
    possible: Bool[Any, "tasks classes"]
    ways: int = struct.field(pytree_node=False)
    shots: Range = struct.field(pytree_node=False)
    queries: Range = struct.field(pytree_node=False)

    def sample(self, key: PRNGKeyArray) -> Episode:
        task_key, class_key, shots_key, queries_key, rows_key = jax.random.split(key, 5)
        task = draw_size(task_key, Range(0, len(self.start) - 1))
        size, class_mask = self.size[task], self.possible[task]
        if self.ways < len(size):
            priority = jax.random.uniform(class_key, size.shape) + (size > 0) + class_mask
            class_mask &= jnp.argsort(jnp.argsort(-priority)) < self.ways
            size = jnp.where(class_mask, size, 0)
        context, targets, context_mask, target_mask = split_rows(
            rows_key,
            size.sum(),
            draw_size(shots_key, self.shots),
            draw_size(queries_key, self.queries),
            self.shots.high,
            self.queries.high,
        )
        ends = jnp.cumsum(size)

        def rows_and_labels(places: Array) -> tuple[Array, Array]:
            labels = jnp.searchsorted(ends, places, side="right", method="compare_all")
            return self.start[task, labels] + places - (ends - size)[labels], labels

        pairs = *rows_and_labels(context), *rows_and_labels(targets)
        return Episode(*pairs, context_mask, target_mask, class_mask, task)

    def facts(self) -> dict[str, int]:
        return {"ways": self.ways, "tasks": len(self.start)}


def natural_sampler(
    rows: Rows,
    label: Int[np.ndarray, " rows"],
    names: Shaped[np.ndarray, " classes"],
    spec: Spec,
    split: str,
    sizes: DataConfig,
) -> RowSampler:
    """Samples of the tasks in `rows`. Shared classes are numbered first, then each task's own."""
    chosen, shared = in_split(rows.split, split, sizes), list(spec.shared_classes or ())
    x, task, label = rows.x[chosen], rows.group[chosen], label[chosen]
    pairs, pair, count = np.unique(
        task * len(names) + label, return_inverse=True, return_counts=True
    )
    owner = np.unique(pairs // len(names), return_inverse=True)[1]
    number = class_numbers(names, shared)[pairs % len(names)]
    own = number >= len(shared)
    number[own] = len(shared) + np.arange(own.sum()) - np.searchsorted(owner[own], owner[own])
    start, size = np.zeros((2, owner.max() + 1, max(number.max() + 1, len(shared))), int)
    start[owner, number], size[owner, number] = np.cumsum(count) - count, count
    possible = (size > 0) | (np.arange(size.shape[1]) < len(shared))[None]
    if not (usable := possible.sum(1) > 1).any():
        raise MetaFunError(f"no task of {sizes.data} has two classes; check --label_column")
    if not usable.all():
        say(f"Left out {counted(np.sum(~usable), 'task')} with only one class.")
    largest = int(size.sum(1).max())
    shots = sizes.shots.at_most(largest - 1)
    picker = SamplePicker(
        start[usable],
        size[usable],
        possible[usable],
        min(sizes.ways, int(possible.sum(1).max())),
        shots,
        sizes.queries.at_most(largest - shots.low),
    )
    return RowSampler(picker, x[np.argsort(pair, kind="stable")])
