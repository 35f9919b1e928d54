"""A run's model, compiled for padded arrays in standardised units."""

import collections
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from metafun_jax.console import warn
from metafun_jax.core import Context, Prediction
from metafun_jax.errors import MetaFunError
from metafun_jax.layers import State
from metafun_jax.models.guard import trusted
from metafun_jax.models.structure import Variables
from metafun_jax.predictor.inputs import bucket, padded
from metafun_jax.runs.build import unfamiliar_policy
from metafun_jax.runs.trained import TrainedRun

MAX_ITERS = 100_000
_BATCH_POINTS = 8192  # The most context points or targets in one call, times any classes.
_LARGEST_BLOCK = 1024
UNFAMILIAR = (
    "a task is unlike those of training, in its level, units or noise or by a wild value, so its "
    "predictions are unreliable; train a new run, which adapts to such tasks"
)


class CompiledModel:
    """The part of a `Predictor` that runs on the device. Its programs take any batch axes."""

    def __init__(self, run: TrainedRun):
        self.config, self.spec, self.step = run.record.config, run.record.spec, run.step
        self._structure = structure = run.guarded
        self.unfamiliar = unfamiliar_policy(run.record)
        self.weights = jax.device_put(run.weights)
        self.likelihood = structure(self.weights).likelihood

        def adapt(weights: Variables, context: Context, num_iters: int | None) -> State:
            return structure(weights).adapt(context, num_iters=num_iters)

        def predict(weights: Variables, state: State, x: Array) -> Prediction:
            return structure(weights).predict(state, x)

        self.compiled_adapt = jax.jit(adapt, static_argnums=2)
        self.compiled_predict = jax.jit(predict)

    def any_unfamiliar(self, state: State) -> bool:
        """Whether there is a task to warn of, as the model will not adapt to it."""
        return self.unfamiliar == "warn" and not np.all(trusted(state.memory))


def checked_iters(num_iters: int | None) -> int | None:
    if num_iters is not None and not (
        isinstance(num_iters, numbers.Integral) and 0 <= num_iters <= MAX_ITERS
    ):
        raise MetaFunError(f"num_iters={num_iters} must be a whole number from 0 to {MAX_ITERS:,}")
    return num_iters


def predict_tasks(
    model: CompiledModel,
    contexts: Sequence[Context],
    x: np.ndarray,
    targets: Sequence[np.ndarray],
    num_iters: int | None,
) -> Iterator[tuple[int, np.ndarray, Any]]:
    """Yields a task's index, some of its `targets`, which are rows of `x`, and their prediction.

    Tasks of like size share a batch and a compilation.
    """
    alike, warned = collections.defaultdict(list), False
    for task, context in enumerate(contexts):
        ways = 1 if context.class_mask is None else len(context.class_mask)
        alike[context.mask.shape, ways].append(task)

    for ((points, *outputs), ways), tasks in alike.items():
        block = min(bucket(sum(len(targets[task]) for task in tasks) // len(tasks)), _LARGEST_BLOCK)
        cost = max(points, block) * ways * math.prod(outputs)  # With gaps, each output may adapt.
        size = min(max(_BATCH_POINTS // cost, 1), bucket(len(tasks), 1))
        for batch in chunks(tasks, size):
            context = _stack([contexts[task] for task in batch], size)
            state = jax.device_get(model.compiled_adapt(model.weights, context, num_iters))
            if not warned and (warned := model.any_unfamiliar(state)):
                warn("context", [UNFAMILIAR])
            # A task with many targets takes several places, so the others need not be padded to it.
            blocks = [
                (place, rows)
                for place, task in enumerate(batch)
                for rows in chunks(targets[task], block)
            ]
            for chunk in chunks(blocks, size):
                states = _take(state, padded(np.array([place for place, _ in chunk]), size))
                inputs = _stack([padded(x[rows], block) for _, rows in chunk], size)
                output = jax.device_get(model.compiled_predict(model.weights, states, inputs))
                for index, (place, rows) in enumerate(chunk):
                    yield batch[place], rows, _take(output, np.s_[index, : len(rows)])


def chunks(items: Any, size: int) -> list[Any]:
    """Slices of at most `size` items. There is always one, even if it is empty."""
    return [items[start : start + size] for start in range(0, max(len(items), 1), size)]


def joined(trees: Sequence[PyTree], rows: Any) -> PyTree:
    """The `rows` of the trees' arrays laid end to end, on the host."""
    return jax.tree.map(lambda *parts: np.concatenate(parts)[rows], *trees)


def _take(tree: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda array: array[index], tree)


def _stack(trees: list[PyTree], size: int) -> PyTree:
    """A batch of `size`, filled up with copies of the first tree."""
    return jax.tree.map(lambda *parts: np.stack(parts), *trees, *trees[:1] * (size - len(trees)))
