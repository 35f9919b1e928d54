"""What a decoder reads: r at some points, and cheaper ways to its linear functions."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from metafun_jax.core import Pool
from metafun_jax.core.pooling import MatrixPool
from metafun_jax.core.products import project


@dataclasses.dataclass(frozen=True, eq=False)
class Representation:
    """r = initial + pool(change) at the points `x`. With no `pool`, `initial` is all of it."""

    x: Float[Array, "points inputs"]
    density: Float[Array, "points features"]
    initial: Float[Array, "#points ... channels"]
    pool: Pool | None = None
    change: Float[Array, "context ... channels"] | None = None

    def value(self) -> Float[Array, "points ... channels"]:
        if self.pool is None or self.change is None:
            return self.initial
        return self.initial + self.pool(self.change)

    def times(self, matrix: Float[Array, "channels width"]) -> Float[Array, "points ... width"]:
        """r @ matrix. Where it can, this multiplies the context's few rows and pools the result."""
        if not isinstance(self.pool, MatrixPool) or self.change is None:
            return project(self.value(), matrix)
        return self.initial @ matrix + self.pool(project(self.change, matrix))

    def dot(
        self, matrix: Float[Array, "channels width"], vectors: Float[Array, "points width"]
    ) -> Float[Array, "points ways"]:
        """(r @ matrix) . vector, for each class at each point, without forming r @ matrix."""
        if isinstance(self.pool, MatrixPool) and self.change is not None:
            rows, points = math.prod(self.change.shape[:-1]), vectors.shape[0]
            extra_work = rows * (len(matrix) + points) - len(matrix) * points
            if not jax.export.is_symbolic_dim(extra_work) and extra_work < 0:
                scores = jnp.einsum("pd,icd->pic", vectors, project(self.change, matrix))
                pooled = jnp.sum(self.pool.matrix[..., None] * scores, 1)
                return pooled + jnp.sum(vectors[:, None] * (self.initial @ matrix), -1)
        return jnp.sum(project(vectors, matrix.T)[:, None] * self.value(), -1)
