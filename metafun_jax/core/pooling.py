"""Kernels, and the linear operators that pool with them."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from metafun_jax.core.context import masked_mean
from metafun_jax.core.distributions import MASKED_LOGIT
from metafun_jax.core.iteration import Pool

# A pooling matrix with more entries than this (64 MiB) is never held whole.
MAX_MATRIX_SIZE = 2**24
BLOCK_SIZE = 2**20
MIN_BLOCK_ROWS = 64
# Up to this width, subtracting is both faster and more exact than a matrix product.
_NARROW = 4


# Complex factors, as real and imaginary parts, that multiply each pair of channels: one for the
# context points before pooling, and one for the queries after.
_Factor = tuple[Float[Array, "heads _ pairs"], Float[Array, "heads _ pairs"]]
Turns = tuple[_Factor, _Factor]


class Weights(NamedTuple):
    """What a pooling with several heads, or with density features, returns from `weigh`.

    Attributes:
      matrix: each head's weights. A head pools its own slice of the channels.
      density: features that tell the update and the decoder how much data is near each query.
      turns: any rotations of pairs of channels, before and after the matrix.
    """

    matrix: Float[Array, "heads queries context"]
    density: Float[Array, "queries features"]
    turns: Turns | None = None


def one_head(matrix: Float[Array, "queries context"]) -> Weights:
    return Weights(matrix[None], matrix[:, :0])


def squared_distances(
    queries: Float[Array, "queries width"],
    keys: Float[Array, "context width"],
    mask: Bool[Array, " context"] | None = None,
) -> Float[Array, "queries context"]:
    """|q - k|^2 for every pair, accurate also where products default to TF32 or bfloat16."""
    if keys.shape[-1] <= _NARROW:
        return jnp.sum((queries[:, None] - keys[None]) ** 2, -1)
    # Expanding the square cancels badly far from the origin, so move the origin to the keys.
    centre = jax.lax.stop_gradient(keys.mean(0) if mask is None else masked_mean(keys, mask))
    queries, keys = queries - centre[None], keys - centre[None]
    products = jnp.einsum("qd,cd->qc", queries, keys, precision="highest")
    return jnp.maximum(
        jnp.sum(queries**2, -1)[:, None] + jnp.sum(keys**2, -1)[None] - 2 * products, 0
    )


def se_kernel(
    queries: Float[Array, "queries width"],
    keys: Float[Array, "context width"],
    mask: Bool[Array, " context"] | None = None,
    lengthscale: Float[Array, ""] | float = 1.0,
) -> Float[Array, "queries context"]:
    """exp(-|q - k|^2 / (2 lengthscale^2)), and 0 for masked keys."""
    kernel = jnp.exp(squared_distances(queries, keys, mask) * (-0.5 / lengthscale**2))
    return kernel if mask is None else jnp.where(mask[None], kernel, 0)


def attention(
    scores: Float[Array, "queries context"], mask: Bool[Array, " context"]
) -> Float[Array, "queries context"]:
    """Softmax over the real context points. With none, every weight is 0."""
    return jnp.where(mask[None], jax.nn.softmax(jnp.where(mask[None], scores, MASKED_LOGIT)), 0)


@dataclasses.dataclass(frozen=True)
class MatrixPool:
    """Pools every channel with one matrix, so it commutes with any linear map of the channels."""

    matrix: Float[Array, "queries context"]

    def __call__(self, values: Float[Array, "context ..."]) -> Float[Array, "queries ..."]:
        flat = values.reshape(values.shape[0], math.prod(values.shape[1:]))
        return (self.matrix @ flat).reshape(self.matrix.shape[0], *values.shape[1:])


def pool_with(matrix: Float[Array, "*heads queries context"], turns: Turns | None = None) -> Pool:
    """The operator of a matrix. With several heads, each pools its own slice of the last axis."""
    heads, rows = math.prod(matrix.shape[:-2]), matrix.shape[-2]
    if heads == 1 and turns is None:
        return MatrixPool(matrix.reshape(matrix.shape[-2:]))

    def pool(values: Array) -> Array:
        sliced = values.reshape(*values.shape[:-1], heads, values.shape[-1] // heads)
        sliced = jnp.moveaxis(sliced, -2, 0)
        if turns is None:
            pooled = jnp.einsum("hqc,hc...->hq...", matrix, sliced)
        else:
            pooled = _turn(matrix @ _turn(sliced, *turns[0]), *turns[1])
        return jnp.moveaxis(pooled, 0, -2).reshape(rows, *values.shape[1:])

    return pool


def _turn(values: Float[Array, "heads points channels"], cos: Array, sin: Array) -> Array:
    real, imaginary = jnp.split(values, 2, -1)
    return jnp.concatenate([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)


def operator(
    weigh: Callable[[Float[Array, "queries width"]], Weights | Array],
    queries: Float[Array, "queries width"],
    row_size: int,
) -> tuple[Pool, Float[Array, "queries features"]]:
    """The pooling operator to `queries`, and the density there.

    A small matrix is built once and reused by every call. A large one, at `row_size` entries a
    query, is rebuilt in blocks of rows by each call, so memory stays linear in the set sizes.
    """

    def weights_at(block: Array) -> Weights:
        weights = weigh(block)
        return weights if isinstance(weights, Weights) else one_head(weights)

    size = queries.shape[0] * row_size
    if jax.export.is_symbolic_dim(size) or size <= MAX_MATRIX_SIZE:
        matrix, density, turns = weights_at(queries)
        return pool_with(matrix, turns), density

    def in_blocks(use: Callable[[Weights], Array]) -> Array:
        rows = max(BLOCK_SIZE // row_size, MIN_BLOCK_ROWS)
        padded = jnp.pad(queries, ((0, -len(queries) % rows), (0, 0)))
        blocks = padded.reshape(-1, rows, queries.shape[-1])
        results = jax.lax.map(jax.checkpoint(lambda block: use(weights_at(block))), blocks)
        return results.reshape(len(padded), *results.shape[2:])[: len(queries)]

    def pool(values: Array) -> Array:
        return in_blocks(lambda weights: pool_with(weights.matrix, weights.turns)(values))

    return pool, in_blocks(lambda weights: weights.density)
