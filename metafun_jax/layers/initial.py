"""Initial representations r0. One that ignores x returns a single row."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from metafun_jax.layers.mlp import MLP, dropout

Initial = Callable[[Array, PRNGKeyArray | None], Array]


class ZeroInitial(nnx.Module):
    def __init__(self, repr_dim: int):
        self.repr_dim = repr_dim

    def __call__(self, x: Array, key: PRNGKeyArray | None) -> Float[Array, "1 channels"]:
        return jnp.zeros((1, self.repr_dim))


class ConstantInitial(nnx.Module):
    """A learned vector."""

    def __init__(self, repr_dim: int, *, rngs: nnx.Rngs):
        self.vector = nnx.Param(nnx.initializers.glorot_uniform()(rngs.params(), (1, repr_dim))[0])

    def __call__(self, x: Array, key: PRNGKeyArray | None) -> Float[Array, "1 channels"]:
        return self.vector[None]


class ParametricInitial(nnx.Module):
    """An MLP of x."""

    def __init__(self, mlp: MLP, dropout: float = 0.0):
        self.mlp = mlp
        self.dropout = dropout

    def __call__(
        self, x: Float[Array, "points inputs"], key: PRNGKeyArray | None
    ) -> Float[Array, "points channels"]:
        return self.mlp(dropout(x, self.dropout, key))
