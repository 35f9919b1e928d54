"""The interface of everything that learns from a context: `adapt`, then `predict`."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray, PyTree, Shaped

from metafun_jax.core import Context, Loop, zero_padding
from metafun_jax.core.checks import nan_unless, points_of, shared_targets, valid_labels
from metafun_jax.core.precision import careful_products
from metafun_jax.errors import MetaFunError
from metafun_jax.layers.mlp import split_key
from metafun_jax.layers.module import Composite

_MOST_INLINED = 6  # Past this many iterations a loop is compiled, so compile time stays flat.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """What `adapt` learned from a context. It is a pytree with the context's batch axes.

    Attributes:
      memory: what all iterations share.
      adapted: what they change. With `history`, its next axis is for 0, 1, ..., T iterations.
      mask: which points of the context were real.
      input_ndim: the axes of one input: 1 for features, 3 for images.
      by_output: whether the last batch axis holds one adaptation for each output.
    """

    memory: PyTree
    adapted: PyTree
    mask: Bool[Array, "*batch points"]
    history: bool = dataclasses.field(metadata={"static": True})
    input_ndim: int = dataclasses.field(metadata={"static": True})
    by_output: bool = dataclasses.field(metadata={"static": True})


class Learner(Composite):
    """A subclass writes `adapt_task` and `predict_task`, for one task whose padding is zero.

    It gets leading batch axes, masks, checks of shapes, and the prediction after every iteration.
    """

    num_iters: int = 0  # The default T. A learner that does not iterate leaves it at 0.
    # The widths that callers are held to, where they are known.
    input_width: int | None = None
    output_width: int | None = None
    # Given a mask for each output, a learner adapts once for each. One that reads gaps adapts once
    # in all, to a context with a mask of whole points and with NaN in the gaps of `y`.
    reads_gaps: bool = False

    @abc.abstractmethod
    def adapt_task(
        self, context: Context, num_iters: int, history: bool, key: PRNGKeyArray | None
    ) -> tuple[PyTree, PyTree]:
        """Returns the `memory` and the `adapted` of a `State`."""

    @abc.abstractmethod
    def predict_task(
        self, memory: PyTree, adapted: PyTree, x: Array, key: PRNGKeyArray | None
    ) -> Any:
        """Predicts at `x` from one iteration's `adapted`."""

    def join_outputs(self, predictions: Array, axis: int) -> Array:
        """Makes one prediction of those along `axis`, which were adapted to one output each."""
        return predictions.mean(axis)

    def adapt(
        self,
        context: Context,
        *,
        num_iters: int | None = None,
        history: bool = False,
        key: PRNGKeyArray | None = None,
    ) -> State:
        """Learns from a context, and returns the state for `predict`. Keywords are as in a call."""
        count = self.num_iters if num_iters is None else num_iters
        if count < 0 or (count and not self.num_iters):
            allowed = "0 or more" if self.num_iters else "left out: this model does not iterate"
            raise MetaFunError(f"num_iters={count} must be {allowed}")
        context.check("context", self.input_width, self.output_width)
        by_output = context.has_output_mask and not self.reads_gaps
        context = (context.by_output() if by_output else context.by_point()).cleaned()
        batch, valid = context.mask.shape[:-1], None
        if context.class_mask is not None:
            valid = valid_labels(context.y, context.class_mask.shape[-1], "y_context").all(-1)

        def adapt_task(task: Context, key: PRNGKeyArray | None) -> tuple[PyTree, PyTree]:
            return self.adapt_task(task, count, history, key)

        learned = map_tasks(adapt_task, batch, context, key)
        memory, adapted = learned if valid is None else nan_unless(valid, learned)
        input_ndim = context.x.ndim - context.mask.ndim
        return State(memory, adapted, context.mask, history, input_ndim, by_output)

    def predict(
        self, state: State, x: Shaped[ArrayLike, "..."], *, key: PRNGKeyArray | None = None
    ) -> Any:
        """Predicts at `x`, which is (..., targets, inputs), from what `adapt` returned."""

        def predict_task(task: tuple[PyTree, PyTree, Array], key: PRNGKeyArray | None) -> Any:
            memory, adapted, x = task
            predict = functools.partial(self.predict_task, memory)
            # Under vmap, work that does not depend on the iteration is still done once.
            return (jax.vmap(predict, (0, None, None)) if state.history else predict)(
                adapted, x, key
            )

        tasks = state.mask.shape[:-1]
        axes = len(tasks) - state.by_output
        x = shared_targets(x, tasks[:axes], state.input_ndim, self.input_width)
        if state.by_output:
            x = jnp.stack([x] * tasks[-1], axes)
        prediction = map_tasks(predict_task, tasks, (state.memory, state.adapted, x), key)
        if state.by_output:
            return jax.tree.map(lambda leaf: self.join_outputs(leaf, axes), prediction)
        return prediction

    def __call__(
        self,
        x_context: ArrayLike,
        y_context: ArrayLike,
        x_target: ArrayLike,
        *,
        ways: int | None = None,
        context_mask: ArrayLike | None = None,
        target_mask: ArrayLike | None = None,
        class_mask: ArrayLike | None = None,
        num_iters: int | None = None,
        history: bool = False,
        key: PRNGKeyArray | None = None,
    ) -> Any:
        """Adapts to a context and predicts at the targets, over any leading batch axes.

        Args:
          x_context: (..., points, inputs).
          y_context: (..., points, outputs), or (..., points) labels from 0.
          x_target: (..., targets, inputs). Without the batch axes, all tasks share the targets.
          ways: the number of classes. Classification needs this or a `class_mask`.
          context_mask: (..., points), or (..., points, outputs). It is true for what is real.
          target_mask: the same for the targets.
          class_mask: (..., ways), true for the classes that a task has.
          num_iters: T, in place of the default.
          history: whether to predict after each of 0, 1, ..., T iterations.
          key: turns on training noise, such as dropout.

        Returns:
          A prediction with axes (..., targets), or with `history`, (..., T + 1, targets).
        """
        x, y = jnp.asarray(x_context), jnp.asarray(y_context)
        points = points_of(x, y, "context", ways is not None or class_mask is not None)
        mask = jnp.ones(points, bool) if context_mask is None else jnp.asarray(context_mask, bool)
        if class_mask is not None:
            class_mask = jnp.asarray(class_mask, bool)
        elif ways is not None:
            class_mask = jnp.ones((*points[:-1], ways), bool)
        adapt_key, predict_key = split_key(key, 2)
        context = Context(x, y, mask, class_mask)
        state = self.adapt(context, num_iters=num_iters, history=history, key=adapt_key)
        if target_mask is not None:
            x_target = shared_targets(x_target, points[:-1], state.input_ndim, self.input_width)
            x_target = zero_padding(x_target, _real_targets(target_mask, x_target, len(points)))
        return self.predict(state, x_target, key=predict_key)


class Iterative(Learner):
    """A learner that adapts by `core.iterate`, so that an `Objective` can train it."""

    remat: bool = False
    inline_iterations: bool = False  # A trainer sets it, for any `adapt` that it differentiates.

    def loop(self, num_iters: int, inline: bool) -> Loop:
        return Loop(self.remat, inline and num_iters <= _MOST_INLINED and not self.remat)

    @abc.abstractmethod
    def prepare(self, context: Context, key: PRNGKeyArray | None) -> tuple[PyTree, Callable]:
        """Returns the `memory`, and `iterate` with every argument given but T and the loop's."""

    def adapt_task(
        self, context: Context, num_iters: int, history: bool, key: PRNGKeyArray | None
    ) -> tuple[PyTree, Array]:
        memory, iterate = self.prepare(context, key)
        loop = self.loop(num_iters, self.inline_iterations)
        return memory, iterate(num_iters, history=history, loop=loop)


def _real_targets(mask: ArrayLike, x: Array, axes: int) -> Bool[Array, "*batch targets"]:
    mask = jnp.asarray(mask, bool)
    real, targets = mask.any(-1) if mask.ndim > axes else mask, x.shape[:axes]
    if real.shape not in (targets, targets[-1:]):
        raise MetaFunError(f"target_mask has shape {mask.shape}, but the targets are {targets}")
    return jnp.broadcast_to(real, targets)


@careful_products()
def map_tasks(
    function: Callable[[PyTree, PRNGKeyArray | None], PyTree],
    batch: tuple[int, ...],
    tasks: PyTree,
    key: PRNGKeyArray | None,
) -> PyTree:
    """Maps `function` over the `batch` axes of `tasks`, giving each task a key of its own."""
    for _ in batch:
        function = jax.vmap(function)
    arguments = tasks, jax.random.split(key, batch) if batch and key is not None else key
    # Under an explicit mesh, vmap wants the masks and keys made here sharded as the data is.
    for leaf in jax.tree.leaves(tasks):
        sharding = jax.typeof(leaf).sharding
        if any(axes := sharding.spec[: len(batch)]):
            spread = sharding.update(spec=jax.sharding.PartitionSpec(*axes))
            return function(*jax.sharding.reshard(arguments, spread))
    return function(*arguments)
