"""The interface of everything that learns from a context: `adapt`, then `predict`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray, PyTree, Shaped

from metafun_jax.core import Context, zero_padding
from metafun_jax.core.checks import nan_unless, points_of, valid_labels
from metafun_jax.core.precision import careful_products
from metafun_jax.errors import MetaFunError
from metafun_jax.layers.mlp import split_key
from metafun_jax.layers.module import Composite


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """What `adapt` learned from a context. A pytree, with the context's batch axes.

    `memory` is what all iterations share. `adapted` is what they change; with `history` it has
    an axis, after the batch axes, for its value after 0, 1, ..., T iterations.
    """

    memory: PyTree
    adapted: PyTree
    mask: Bool[Array, "*batch points"]
    history: bool = dataclasses.field(metadata={"static": True})


class Learner(Composite):
    """A subclass writes `adapt_task` and `predict_task`, for one task whose padding is zero.

    It gets leading batch axes, safety from whatever the padding held, and the prediction after
    every iteration.
    """

    num_iters: int = 0  # The default T. A learner that does not iterate leaves it at 0.

    def adapt_task(
        self, context: Context, num_iters: int, history: bool, key: PRNGKeyArray | None
    ) -> tuple[PyTree, PyTree]:
        """Returns the `memory` and the `adapted` of a `State`."""
        raise NotImplementedError

    def predict_task(
        self, memory: PyTree, adapted: PyTree, x: Array, key: PRNGKeyArray | None
    ) -> Any:
        """Predicts at `x` from one iteration's `adapted`."""
        raise NotImplementedError

    def adapt(
        self,
        context: Context,
        *,
        num_iters: int | None = None,
        history: bool = False,
        key: PRNGKeyArray | None = None,
    ) -> State:
        """Learns from a context. A `key` turns on training noise, such as dropout."""
        count = self.num_iters if num_iters is None else num_iters
        if count < 0 or (count and not self.num_iters):
            allowed = "0 or more" if self.num_iters else "left out: this model does not iterate"
            raise MetaFunError(f"num_iters={count} must be {allowed}")
        x, y, mask, class_mask = context
        context = Context(zero_padding(x, mask), zero_padding(y, mask), mask, class_mask)
        memory, adapted = map_tasks(
            lambda task, key: self.adapt_task(task, count, history, key),
            mask.shape[:-1],
            context,
            key,
        )
        if class_mask is not None:
            valid = valid_labels(context.y, class_mask.shape[-1], "y_context").all(-1)
            memory, adapted = nan_unless(valid, (memory, adapted))
        return State(memory, adapted, mask, history)

    def predict(
        self,
        state: State,
        x: Shaped[Array, "*batch targets inputs"],
        *,
        key: PRNGKeyArray | None = None,
    ) -> Any:
        """Predicts at `x`. With a history, results are (*batch, T + 1, targets, ...)."""

        def predict_task(task: tuple[PyTree, PyTree, Array], key: PRNGKeyArray | None) -> Any:
            memory, adapted, x = task
            if not state.history:
                return self.predict_task(memory, adapted, x, key)
            # Under vmap, work that does not depend on the iteration is still done once.
            each = jax.vmap(lambda one: self.predict_task(memory, one, x, key))
            return each(adapted)

        return map_tasks(predict_task, state.mask.shape[:-1], (state.memory, state.adapted, x), key)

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
        """`adapt` and `predict` in one call. Classification needs `ways` or a `class_mask`."""
        x, y, x_target = jnp.asarray(x_context), jnp.asarray(y_context), jnp.asarray(x_target)
        points = points_of(x, y, "context", ways is not None or class_mask is not None)
        mask = jnp.ones(points, bool) if context_mask is None else jnp.asarray(context_mask, bool)
        if class_mask is not None:
            class_mask = jnp.asarray(class_mask, bool)
        elif ways is not None:
            class_mask = jnp.ones((*points[:-1], ways), bool)
        if target_mask is not None:
            x_target = zero_padding(x_target, jnp.asarray(target_mask, bool))
        adapt_key, predict_key = split_key(key, 2)
        context = Context(x, y, mask, class_mask)
        state = self.adapt(context, num_iters=num_iters, history=history, key=adapt_key)
        return self.predict(state, x_target, key=predict_key)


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
