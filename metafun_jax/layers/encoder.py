"""The functional encoder: from a context to a function r(x)."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PRNGKeyArray, PyTree

from metafun_jax.core import Context, Prediction, iterate, masked_mean
from metafun_jax.core.pooling import MatrixPool
from metafun_jax.errors import MetaFunError
from metafun_jax.layers.initial import ZeroInitial
from metafun_jax.layers.learner import Learner
from metafun_jax.layers.multiscale import RotaryPooling
from metafun_jax.layers.pooling import Pooling
from metafun_jax.layers.representation import Representation
from metafun_jax.layers.residual import ResidualNetwork
from metafun_jax.layers.updates import Local, RegressionUpdate, ResidualUpdate, Update

Initial = Callable[[Array, PRNGKeyArray | None], Array]

_MOST_INLINED = 6  # In training. Past this many iterations, compile time stays flat.


class FunctionalEncoder(Learner):
    """Iterates a local `update` and a functional `pooling` from an `initial` representation.

    It predicts r(x): (..., targets, channels), or (..., targets, ways, channels) for classes.

    >>> encoder = FunctionalEncoder.create(x_dim=2, y_dim=1, repr_dim=32, rngs=nnx.Rngs(0))
    >>> encoder(jnp.ones((8, 5, 2)), jnp.ones((8, 5, 1)), jnp.ones((8, 7, 2))).shape
    (8, 7, 32)
    """

    def __init__(
        self,
        initial: Initial,
        update: Update,
        pooling: Pooling,
        *,
        num_iters: int,
        step_size: float = 1.0,
        damped_channels: int = 0,
        remat: bool = False,
    ):
        self.initial = initial
        self.update = update
        self.pooling = pooling
        self.step_size = nnx.Param(jnp.asarray(step_size, jnp.float32))
        # Damping: each iteration keeps a learned share of every channel's total.
        self.retention = nnx.Param(jnp.ones(damped_channels)) if damped_channels else None
        self.num_iters = num_iters
        self.remat = remat

    @classmethod
    def create(
        cls, x_dim: int, y_dim: int, repr_dim: int = 64, *, num_iters: int = 4, rngs: nnx.Rngs
    ) -> "FunctionalEncoder":
        """An encoder for real-valued outputs, with the default regressor's parts."""
        pooling = RotaryPooling(x_dim, repr_dim, rngs=rngs)
        side_dim = y_dim + pooling.density_dim
        network = ResidualNetwork(repr_dim, x_dim, side_dim, [repr_dim] * 2, repr_dim, rngs=rngs)
        initial, update = ZeroInitial(repr_dim), ResidualUpdate(network)
        return cls(initial, update, pooling, num_iters=num_iters, damped_channels=repr_dim)

    def adapt_task(
        self,
        context: Context,
        num_iters: int,
        history: bool,
        key: PRNGKeyArray | None,
        decode: Callable[[Representation], Prediction] | None = None,
        loss: Callable[[Any, Array], Array] = lambda prediction, y: prediction.loss(y),
        warm_start: Array | None = None,
    ) -> tuple[PyTree, Array]:
        """`decode` and the pointwise `loss` serve updates that look at the current prediction.

        `warm_start` is at most twice `num_iters`.
        """
        embedded = self.pooling.embed(context.x)
        keys = self.pooling.keys(embedded)
        pool, density = self.pooling.context_operator(embedded, keys, context)

        def decode_context(r: Array) -> Prediction:
            if decode is None:
                raise MetaFunError("this update needs a decoder: use it in a complete model")
            return decode(Representation(context.x, density, local.expand(r)))

        def context_loss(r: Array) -> Array:
            return masked_mean(loss(decode_context(r), context.y), context.mask)

        def effect(update: Array) -> Array:
            return -self.step_size[...] * pool(update)

        local = Local(context, density, effect, decode_context, context_loss)
        initial = self._initial(context.x, context.class_mask is not None, key)
        run = functools.partial(
            iterate,
            step_size=self.step_size[...],
            num_iters=num_iters,
            retention=1.0 if self.retention is None else jax.nn.sigmoid(self.retention[...]),
            warm_start=warm_start,
            longest_warm_start=2 * num_iters,
            history=history,
            remat=self.remat,
            inline=key is not None and num_iters <= _MOST_INLINED and not self.remat,
        )
        may_fold = isinstance(pool, MatrixPool) and self.retention is None and not history
        if may_fold and type(self.update) is RegressionUpdate and self.update.worth_folding:
            total = self.update.iterate_folded(run, pool, initial, local)
        else:
            total = run(lambda r: self.update(r, local), pool, initial)
        return (keys, context.mask), total

    def representation(
        self, memory: PyTree, total: Array, x: Array, key: PRNGKeyArray | None
    ) -> Representation:
        keys, mask = memory
        pool, density = self.pooling.operator(self.pooling.embed(x), keys, mask)
        initial = self._initial(x, total.ndim == 3, key)
        return Representation(x, density, initial, pool, -self.step_size[...] * total)

    def predict_task(
        self, memory: PyTree, adapted: Array, x: Array, key: PRNGKeyArray | None
    ) -> Array:
        return self.representation(memory, adapted, x, key).value()

    def _initial(self, x: Array, per_class: bool, key: PRNGKeyArray | None) -> Array:
        initial = self.initial(x, key)
        return initial[:, None] if per_class else initial
