"""r at some points, and cheaper ways to its linear functions."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from metafun_jax.core import Pool
from metafun_jax.core.pooling import MatrixPool


@dataclasses.dataclass(frozen=True, eq=False)
class Representation:
    """What a decoder reads. `value()` gives r, which is initial + pool(change).

    Attributes:
      x: the points at which r is taken.
      density: the pooling's features of how much data is near each.
      class_mask: the task's classes, or None in regression.
    """

    x: Float[Array, "points inputs"]
    density: Float[Array, "points features"]
    class_mask: Bool[Array, " ways"] | None
    initial: Float[Array, "#points ... channels"]
    pool: Pool | None = None
    change: Float[Array, "context ... channels"] | None = None

    def value(self) -> Float[Array, "points ... channels"]:
        """Returns r: (points, channels), or (points, ways, channels) for classes."""
        if self.pool is None or self.change is None:
            return self.initial
        return self.initial + self.pool(self.change)

    def times(self, matrix: Float[Array, "channels width"]) -> Float[Array, "points ... width"]:
        """r @ matrix. Where it can, this multiplies the context's few rows and pools the result."""
        if not isinstance(self.pool, MatrixPool) or self.change is None:
            return self.value() @ matrix
        return self.initial @ matrix + self.pool(self.change @ matrix)

    def dot(
        self, matrix: Float[Array, "channels width"], vectors: Float[Array, "points width"]
    ) -> Float[Array, "points ways"]:
        """(r @ matrix) . vector, for each class at each point, without forming r @ matrix."""
        if isinstance(self.pool, MatrixPool) and self.change is not None:
            rows, points = math.prod(self.change.shape[:-1]), vectors.shape[0]
            extra_work = rows * (len(matrix) + points) - len(matrix) * points
            if not jax.export.is_symbolic_dim(extra_work) and extra_work < 0:
                scores = jnp.einsum("pd,icd->pic", vectors, self.change @ matrix)
                pooled = jnp.sum(self.pool.matrix[..., None] * scores, 1)
                return pooled + jnp.sum(vectors[:, None] * (self.initial @ matrix), -1)
        return jnp.sum((vectors @ matrix.T)[:, None] * self.value(), -1)
