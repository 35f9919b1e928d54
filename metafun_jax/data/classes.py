"""Classification episodes from labelled rows."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Int, PRNGKeyArray, Shaped

from metafun_jax.config import DataConfig, Range
from metafun_jax.console import counted, say, some
from metafun_jax.core.episode import Episode
from metafun_jax.data.dataset import Dataset, Rows, Spec, fingerprint
from metafun_jax.data.samplers import RowSampler, Sampler, draw_distinct, draw_size, split_rows
from metafun_jax.data.splits import SPLITS, Groups, in_split, remember, split_groups
from metafun_jax.errors import MetaFunError


class ClassPicker(Sampler):
    """Picks a task, classes within it, and rows of each. A plain pool of classes is one task.

    Rows are sorted by class and classes by task, so each is a start and a size.
    """

    class_start: Int[Any, " classes"]
    class_size: Int[Any, " classes"]
    task_start: Int[Any, " tasks"]
    task_size: Int[Any, " tasks"]
    ways: int = struct.field(pytree_node=False)
    shots: Range = struct.field(pytree_node=False)
    queries: Range = struct.field(pytree_node=False)

    def sample(self, key: PRNGKeyArray) -> Episode:
        task_key, class_key, shots_key, queries_key, rows_key = jax.random.split(key, 5)
        task = draw_size(task_key, Range(0, len(self.task_start) - 1))
        classes = self.task_start[task] + draw_distinct(class_key, self.task_size[task], self.ways)
        class_mask = jnp.arange(self.ways) < self.task_size[task]
        pick = functools.partial(
            split_rows,
            shots=draw_size(shots_key, self.shots),
            queries=draw_size(queries_key, self.queries),
            max_shots=self.shots.high,
            max_queries=self.queries.high,
        )
        sizes = jnp.where(class_mask, self.class_size[classes], 0)
        context, targets, context_mask, target_mask = jax.vmap(pick)(
            jax.random.split(rows_key, self.ways), sizes
        )
        start = self.class_start[classes][:, None]
        return Episode(
            (start + context).ravel(),
            jnp.repeat(jnp.arange(self.ways), self.shots.high),
            (start + targets).ravel(),
            jnp.repeat(jnp.arange(self.ways), self.queries.high),
            context_mask.ravel(),
            target_mask.ravel(),
            class_mask,
            task if len(self.task_start) > 1 else None,
        )

    def facts(self) -> dict[str, int]:
        pool = {"tasks": len(self.task_start)} if len(self.task_start) > 1 else {}
        return {"ways": self.ways} | (pool or {"classes": len(self.class_start)})


def class_dataset(
    x: Shaped[np.ndarray, "rows ..."],
    labels: Shaped[np.ndarray, " rows"],
    given_split: Int[np.ndarray, " rows"] | None,
    config: DataConfig,
    spec: Spec,
) -> Dataset:
    """A pool of classes, split by class: as given for each row, or else from the seed."""
    names, label = np.unique(labels, return_inverse=True)
    classes = Groups("class", names, label)
    split = split_groups(classes, given_split, config, spec.seen, config.ways)[label]
    dataset = labelled_dataset(x, label, names, split, config, spec)
    return dataclasses.replace(dataset, memory=remember(classes, split, spec.seen, x))


def labelled_dataset(
    x: Shaped[np.ndarray, "rows ..."],
    label: Int[np.ndarray, " rows"],
    names: Shaped[np.ndarray, " classes"],
    split: Int[np.ndarray, " rows"],
    config: DataConfig,
    spec: Spec,
    task: Int[np.ndarray, " rows"] | None = None,
) -> Dataset:
    """Rows that are already split. With `task`, an episode's classes come from a single task."""
    tasks = np.zeros_like(label) if task is None else task
    # A class within a task is a group of its own.
    groups, group = np.unique(tasks * len(names) + label, return_inverse=True)
    group_task, group_label = np.divmod(groups, len(names))

    def sampler(_: Spec, name: str, sizes: DataConfig) -> RowSampler:
        rows = np.flatnonzero(in_split(split, name, config))
        counts = np.bincount(group[rows], minlength=len(groups))
        usable = counts > sizes.shots.low
        too_small = names[np.unique(group_label[(counts > 0) & ~usable])]
        task_size = np.bincount(group_task[usable], minlength=group_task.max() + 1)
        ways = _ways(name, sizes, int(task_size.max()), too_small, strict=task is None)
        if lone := np.sum(task_size == 1):
            say(f"Left out of {name}: {counted(lone, 'task')} with only one usable class.")
        usable &= task_size[group_task] >= 2
        task_size = task_size[task_size >= 2]
        rows = rows[usable[group[rows]]]
        class_size = counts[usable]
        largest = int(class_size.max())
        picker = ClassPicker(
            np.cumsum(class_size) - class_size,
            class_size,
            np.cumsum(task_size) - task_size,
            task_size,
            ways,
            sizes.shots.at_most(largest - 1),
            sizes.queries.at_most(largest - sizes.shots.low),
        )
        return RowSampler(picker, x[rows[np.argsort(group[rows], kind="stable")]])

    summary = tuple(
        f"{name}: {np.sum(rows):,} rows, {len(np.unique(label[rows])):,} classes"
        + ("" if task is None else f", {len(np.unique(task[rows])):,} tasks")
        for index, name in enumerate(SPLITS)
        if (rows := split == index).any()
    )
    every_row = Rows(x, np.zeros((len(x), 0)), group, split)
    return Dataset(spec, sampler, fingerprint(x, group, split), summary, every_row)


def _ways(
    split: str, sizes: DataConfig, available: int, too_small: np.ndarray, strict: bool
) -> int:
    """How many ways the episodes of a split can have. Says what is left out, and why."""
    reason = f"too few rows for --shots={sizes.shots} and a target: {some(too_small)}"
    if available < (sizes.ways if strict and split == "train" else 2):
        remedy = f"--shots, as these have {reason}" if len(too_small) else "--ways or add classes"
        raise MetaFunError(
            f"the {split} split of {sizes.data} has {available} usable classes, too few for "
            f"--ways={sizes.ways}; lower {remedy}"
        )
    if len(too_small):
        say(f"Left out of {split}, with {reason}")
    if available < sizes.ways:
        say(f"Episodes of {split} are {available}-way: it has no more classes to draw from.")
    return min(available, sizes.ways)
