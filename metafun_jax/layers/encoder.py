"""The functional encoder: from a context to a function r(x)."""

import functools
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from metafun_jax.core import Context, Prediction, iterate, masked_mean
from metafun_jax.core.pooling import MatrixPool
from metafun_jax.errors import MetaFunError
from metafun_jax.layers.initial import Initial, ZeroInitial
from metafun_jax.layers.learner import Iterative
from metafun_jax.layers.module import set_dtypes
from metafun_jax.layers.multiscale import RotaryPooling
from metafun_jax.layers.pooling import Pooling
from metafun_jax.layers.representation import Representation
from metafun_jax.layers.residual import ResidualNetwork
from metafun_jax.layers.updates import Local, ResidualUpdate, Update


class Memory(NamedTuple):
    """What the targets need of a context, besides the total of its updates."""

    keys: PyTree
    mask: Bool[Array, " context"]
    class_mask: Bool[Array, " ways"] | None


def _no_decoder(representation: Representation) -> NoReturn:
    raise MetaFunError("this update needs a decoder: use it in a complete model")


class FunctionalEncoder(Iterative):
    """Iterates a local update and a functional pooling, and predicts r(x) for a head of your own.

    r(x) is (..., targets, channels), or (..., targets, ways, channels) for classes.

    Args:
      initial: `(x, key) -> r0`.
      update: `(r, local) -> u`.
      pooling: spreads the updates from the context to any points.
      num_iters: T.
      step_size: the starting value of the learned alpha.
      damped_channels: if given, each of so many channels keeps a learned share of its total.
      remat: whether to recompute the iterations in the backward pass, to save memory.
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
        self.initial, self.update, self.pooling = initial, update, pooling
        self.step_size = nnx.Param(jnp.asarray(step_size, jnp.float32))
        self.retention = nnx.Param(jnp.ones(damped_channels)) if damped_channels else None
        self.num_iters, self.remat = num_iters, remat
        self.dtype: DTypeLike | None = None

    @classmethod
    def create(
        cls,
        x_dim: int,
        y_dim: int,
        repr_dim: int = 64,
        *,
        num_iters: int = 4,
        pooling: Pooling | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> "FunctionalEncoder":
        """Returns an encoder for real-valued outputs, with the default regressor's parts.

        The keywords are those of `MetaFunRegressor`. r(x) has `repr_dim` channels of `dtype`.

        >>> encoder = FunctionalEncoder.create(x_dim=2, y_dim=1, repr_dim=32, rngs=nnx.Rngs(0))
        >>> encoder(jnp.ones((8, 5, 2)), jnp.ones((8, 5, 1)), jnp.ones((8, 7, 2))).shape
        (8, 7, 32)
        """
        pooling = pooling or RotaryPooling(x_dim, repr_dim, rngs=rngs)
        side_dim = y_dim + pooling.density_dim
        network = ResidualNetwork(repr_dim, x_dim, side_dim, [repr_dim] * 2, repr_dim, rngs=rngs)
        initial, update = ZeroInitial(repr_dim), ResidualUpdate(network)
        encoder = cls(initial, update, pooling, num_iters=num_iters, damped_channels=repr_dim)
        encoder.input_width, encoder.output_width, encoder.dtype = x_dim, y_dim, dtype
        set_dtypes(encoder, dtype, param_dtype)
        return encoder

    def prepare(
        self,
        context: Context,
        key: PRNGKeyArray | None,
        decode: Callable[[Representation], Prediction] = _no_decoder,
        losses: Callable[[Representation], Float[Array, " context"]] = _no_decoder,
        start: Float[Array, "context channels"] | None = None,
    ) -> tuple[Memory, Callable]:
        """A model passes `decode` and `losses`, for updates that look at the current prediction.

        Any `start` is added to r0, here and in `representation`.
        """
        x, _, mask, class_mask = context
        initial, step_size = self._initial(x, class_mask, key, start), self.step_size[...]
        self.pooling.check_serves(context, initial.shape[-1])
        embedded = self.pooling.embed(x)
        keys = self.pooling.keys(embedded)
        pool, density = self.pooling.context_operator(embedded, keys, context)

        def at_context(r: Array) -> Representation:
            return Representation(x, density, class_mask, local.expand(r))

        local = Local(
            context,
            density,
            effect=lambda u: -step_size * pool(u),
            decode=lambda r: decode(at_context(r)),
            loss=lambda r: masked_mean(losses(at_context(r)), mask),
        )
        retention = 1.0 if self.retention is None else jax.nn.sigmoid(self.retention[...])
        memory = Memory(keys, mask, class_mask)
        # An update may know a cheaper way to the same total, if all channels are treated alike.
        shortcut = getattr(self.update, "shortcut", None)
        if shortcut and isinstance(pool, MatrixPool) and self.retention is None:
            run = functools.partial(iterate, step_size=step_size)
            if cheaper := shortcut(run, local, pool, initial):
                return memory, cheaper
        return memory, functools.partial(
            iterate, lambda r: self.update(r, local), pool, initial, step_size, retention=retention
        )

    def representation(
        self,
        memory: Memory,
        total: Array,
        x: Array,
        key: PRNGKeyArray | None,
        start: Float[Array, "points channels"] | None = None,
    ) -> Representation:
        """Returns r at `x`, in the form that a decoder reads."""
        pool, density = self.pooling.operator(self.pooling.embed(x), memory.keys, memory.mask)
        initial = self._initial(x, memory.class_mask, key, start)
        change = -self.step_size[...] * total
        return Representation(x, density, memory.class_mask, initial, pool, change)

    def predict_task(
        self, memory: Memory, adapted: Array, x: Array, key: PRNGKeyArray | None
    ) -> Array:
        return jnp.asarray(self.representation(memory, adapted, x, key).value(), self.dtype)

    def _initial(
        self, x: Array, class_mask: Array | None, key: PRNGKeyArray | None, start: Array | None
    ) -> Array:
        initial = self.initial(x, key) if start is None else self.initial(x, key) + start
        return initial if class_mask is None else initial[:, None]  # All classes start equal.
