"""Predicting many tasks at once. Tasks of like size share a batch and a compilation."""

import collections
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from metafun_jax.core import Context, Prediction
from metafun_jax.predictor.inputs import bucket, padded

if TYPE_CHECKING:
    from metafun_jax.predictor.predictor import Predictor

_BATCH_POINTS = 8192  # Of context or of targets in one call, times any classes.
_LARGEST_BLOCK = 1024


def predict_tasks(
    predictor: "Predictor",
    contexts: Sequence[Context],
    x: np.ndarray,
    targets: Sequence[np.ndarray],
    num_iters: int | None,
) -> Iterator[tuple[int, np.ndarray, Prediction]]:
    """Yields a task's index, some of its `targets`, which are rows of `x`, and their prediction.

    Contexts are padded, and all is in standardised units.
    """
    alike = collections.defaultdict(list)
    for task, context in enumerate(contexts):
        ways = 1 if context.class_mask is None else len(context.class_mask)
        alike[len(context.mask), ways].append(task)

    for (points, ways), tasks in alike.items():
        block = min(bucket(sum(len(targets[task]) for task in tasks) // len(tasks)), _LARGEST_BLOCK)
        size = min(max(_BATCH_POINTS // (max(points, block) * ways), 1), bucket(len(tasks), 1))
        for batch in _chunks(tasks, size):
            context = _stack([contexts[task] for task in batch], size)
            state = jax.device_get(predictor.compiled_adapt(predictor.weights, context, num_iters))
            # A task with many targets takes several places, so that no other waits for it.
            blocks = [
                (place, rows)
                for place, task in enumerate(batch)
                for rows in _chunks(targets[task], block)
            ]
            for chunk in _chunks(blocks, size):
                states = _take(state, padded(np.array([place for place, _ in chunk]), size))
                inputs = _stack([padded(x[rows], block) for _, rows in chunk], size)
                output = jax.device_get(
                    predictor.compiled_predict(predictor.weights, states, inputs)
                )
                for index, (place, rows) in enumerate(chunk):
                    yield batch[place], rows, _take(output, np.s_[index, : len(rows)])


def _chunks(items: Any, size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _stack(trees: list[Any], size: int) -> Any:
    """A batch of `size`, which the first of `trees` fills up."""
    return jax.tree.map(lambda *parts: np.stack(parts), *trees, *trees[:1] * (size - len(trees)))


def _take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda array: array[index], tree)
