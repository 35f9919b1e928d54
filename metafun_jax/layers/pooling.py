"""Functional poolings: how much the update at each context point moves r at each query."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, PyTree

from metafun_jax.core import Context, Pool, attention, se_kernel
from metafun_jax.core.pooling import Weights, operator
from metafun_jax.layers.mlp import MLP


class Pooling(nnx.Module):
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


class SpherePooling(Pooling):
    """For unit vectors: a learned mix of the cosine and of SE kernels at three scales."""

    self_discount = 0.75

    def __init__(self) -> None:
        self.mix = nnx.Param(jnp.log(jnp.array([1, 0.1, 0.1, 0.1])))
        self.log_sharpness = nnx.Param(jnp.log(jnp.array([2.0, 8.0, 32.0])))

    def weigh(self, queries: Array, keys: Array, mask: Array) -> Weights:
        cosine = jnp.einsum("qd,cd->qc", queries, keys, precision="highest")
        linear, *shares = jax.nn.softmax(self.mix[...])
        kernel = linear * cosine
        for share, sharpness in zip(shares, jnp.exp(self.log_sharpness[...]), strict=True):
            kernel += share * jnp.exp(sharpness * (cosine - 1))
        return one_head(jnp.where(mask[None], kernel, 0))

    def context_operator(
        self, embedded: Array, keys: Array, context: Context
    ) -> tuple[Pool, Array]:
        """Keeps large classes from swamping small ones.

        A point of a small class mostly fits itself, and then stops pulling. So its similarity to
        itself is lowered towards that to its nearest neighbour. Even classes see no change.
        """

        def weigh(block: Array) -> Weights:
            matrix = self.weigh(block, keys, context.mask).matrix
            itself = jax.nn.one_hot(matrix[0].argmax(-1), matrix.shape[-1], dtype=bool)
            return Weights(matrix, jnp.where(itself, 0, matrix[0]).max(-1, keepdims=True))

        pool, nearest = operator(weigh, embedded, context.mask.shape[0])
        y = context.one_hot()
        sizes = y.sum(0)
        rarity = 1 - y @ sizes[:, None] / jnp.maximum(sizes.max(), 1)
        discount = (self.self_discount * rarity * (1 - nearest))[..., None]
        return lambda values: pool(values) - discount * values, nearest[:, :0]
