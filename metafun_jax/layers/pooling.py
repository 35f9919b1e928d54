"""Functional poolings: how much the update at each context point moves r at each query."""

import math

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, PyTree

from metafun_jax.core import Context, Pool, attention, se_kernel
from metafun_jax.core.pooling import Weights, operator
from metafun_jax.layers.mlp import MLP
from metafun_jax.layers.module import Composite


class Pooling(Composite):
    """A subclass writes `weigh`, and may move work that is needed once into `embed` and `keys`."""

    heads: int = 1
    density_dim: int = 0

    def embed(self, x: Float[Array, "points inputs"]) -> Float[Array, "points width"]:
        return x

    def keys(self, embedded: Float[Array, "context width"]) -> PyTree:
        return embedded

    def weigh(
        self, queries: Float[Array, "queries width"], keys: PyTree, mask: Bool[Array, " context"]
    ) -> Weights:
        """Masked context points must get weight 0."""
        raise NotImplementedError

    def operator(
        self, queries: Float[Array, "queries width"], keys: PyTree, mask: Bool[Array, " context"]
    ) -> tuple[Pool, Float[Array, "queries features"]]:
        row_size = self.heads * mask.shape[0]
        return operator(lambda block: self.weigh(block, keys, mask), queries, row_size)

    def context_operator(
        self, embedded: Float[Array, "context width"], keys: PyTree, context: Context
    ) -> tuple[Pool, Float[Array, "context features"]]:
        """Pooling from the context to itself, as the iterations use it."""
        return self.operator(embedded, keys, context.mask)


def one_head(matrix: Float[Array, "queries context"]) -> Weights:
    """The weights of a pooling with one head and no density features."""
    return Weights(matrix[None], matrix[:, :0])


class AttentionPooling(Pooling):
    """Softmax over the context of e(x) . e(x_i) / sqrt(width)."""

    def __init__(self, embedding: MLP):
        self.embedding = embedding
        # (x W + b) . e = x . (W e) + b . e, so one layer folds into the keys.
        self.folded = len(embedding.layers) == 1

    def embed(self, x: Array) -> Array:
        return x if self.folded else self.embedding(x)

    def keys(self, embedded: Array) -> tuple[Array, Array]:
        layer = self.embedding.layers[-1]
        scale = 1 / math.sqrt(layer.out_features)
        if not self.folded:
            return scale * embedded, jnp.zeros_like(embedded[:, 0])
        assert layer.bias is not None
        keys = scale * layer(embedded)
        return keys @ layer.kernel[...].T, keys @ layer.bias[...]

    def weigh(self, queries: Array, keys: tuple[Array, Array], mask: Array) -> Weights:
        directions, offsets = keys
        return one_head(attention(queries @ directions.T + offsets[None], mask))


class KernelPooling(Pooling):
    """sigma^2 exp(-|e(x) - e(x_i)|^2 / (2 lengthscale^2)). With no embedding, e(x) = x."""

    def __init__(self, embedding: MLP | None = None):
        self.embedding = embedding
        self.sigma = nnx.Param(jnp.ones(()))
        self.lengthscale = nnx.Param(jnp.ones(()))

    def embed(self, x: Array) -> Array:
        return x if self.embedding is None else self.embedding(x)

    def weigh(self, queries: Array, keys: Array, mask: Array) -> Weights:
        return one_head(
            self.sigma[...] ** 2 * se_kernel(queries, keys, mask, self.lengthscale[...])
        )
