"""Functional poolings: how much the update at each context point moves r at each query."""

import abc
import math

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, PyTree

from metafun_jax.core import Context, Pool, attention, se_kernel
from metafun_jax.core.pooling import Weights, operator
from metafun_jax.errors import MetaFunError
from metafun_jax.layers.mlp import MLP
from metafun_jax.layers.module import Composite


class Pooling(Composite):
    """A subclass writes `weigh`, and may move work that is needed once into `embed` and `keys`.

    Attributes:
      heads: how many slices of the channels are pooled with weights of their own.
      density_dim: the number of density features in its `Weights`.
      tasks: what it can be used for. A model for any other task refuses it.
    """

    heads: int = 1
    density_dim: int = 0
    tasks: tuple[str, ...] = ("regression", "classification")

    def embed(self, x: Float[Array, "points inputs"]) -> Float[Array, "points width"]:
        """Returns the queries for some points."""
        return x

    def keys(self, embedded: Float[Array, "context width"]) -> PyTree:
        """Returns what `weigh` needs of the context."""
        return embedded

    @abc.abstractmethod
    def weigh(
        self, queries: Float[Array, "queries width"], keys: PyTree, mask: Bool[Array, " context"]
    ) -> Float[Array, "queries context"] | Weights:
        """Returns k(x, x_i), as a matrix or as `Weights`. Masked context points must get 0."""

    def check_serves(self, context: Context, channels: int) -> None:
        task = "regression" if context.class_mask is None else "classification"
        name = type(self).__name__
        if task not in self.tasks:
            raise MetaFunError(f"pooling={name} is for {self.tasks[0]}, not {task}")
        if channels % self.heads:
            raise MetaFunError(
                f"pooling={name} has {self.heads} heads, which cannot share the "
                f"{channels} channels of this model"
            )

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

    def weigh(self, queries: Array, keys: tuple[Array, Array], mask: Array) -> Array:
        directions, offsets = keys
        return attention(queries @ directions.T + offsets[None], mask)


class KernelPooling(Pooling):
    """sigma^2 exp(-|e(x) - e(x_i)|^2 / (2 lengthscale^2)). With no embedding, e(x) = x."""

    def __init__(self, embedding: MLP | None = None):
        self.embedding = embedding
        self.sigma = nnx.Param(jnp.ones(()))
        self.lengthscale = nnx.Param(jnp.ones(()))

    def embed(self, x: Array) -> Array:
        return x if self.embedding is None else self.embedding(x)

    def weigh(self, queries: Array, keys: Array, mask: Array) -> Array:
        return self.sigma[...] ** 2 * se_kernel(queries, keys, mask, self.lengthscale[...])
