"""The metric under which the default classifier compares features."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from metafun_jax.core.whitening import fit_metric, sample_classes
from metafun_jax.errors import MetaFunError

MAX_WIDTH = 8192
_EMBEDDING_WIDTH = 32  # Wider inputs are taken for embeddings, whose length means little.
_PENALTY = 0.02


class Statistic(nnx.Variable):
    """A value that is stored with a model but not trained."""


def unit[Points: (Array, np.ndarray)](x: Points) -> Points:
    """Rows of length 1. A row of zeros stays one."""
    return x * ((x**2).sum(-1, keepdims=True) + 1e-12) ** -0.5


class Metric(nnx.Module):
    """A fitted linear map, a small learned correction, and a projection onto the unit sphere.

    A constant joins the coordinates before the projection, so that their length is not lost.
    """

    def __init__(self, x_dim: int):
        if x_dim > MAX_WIDTH:
            raise MetaFunError(f"the metric takes up to {MAX_WIDTH:,} features; use --nometric")
        self.x_dim = x_dim
        self.mean = Statistic(jnp.zeros(x_dim))
        self.matrix = Statistic(jnp.eye(x_dim))
        self.correction = nnx.Param(jnp.zeros((x_dim, x_dim)))
        self.shift = nnx.Param(jnp.zeros(x_dim))
        self.log_lift = nnx.Param(jnp.log(jnp.float32(self._lift)))

    def __call__(self, x: Float[Array, "points inputs"]) -> Float[Array, "points inputs+1"]:
        z = (self._prepare(x) - self.mean[None]) @ self.matrix[...]
        z += self._rate * (z @ self.correction[...] + self.shift[None])
        return unit(jnp.concatenate([z, jnp.full_like(z[:, :1], jnp.exp(self.log_lift[...]))], -1))

    def fit(self, x: Float[np.ndarray, "rows inputs"], labels: Int[np.ndarray, " rows"]) -> None:
        """Sets the linear map from labelled training features. Until then it is the identity."""
        mean, matrix = fit_metric(
            [self._prepare(rows) for rows in sample_classes(x, labels)],
            lambda z: unit(np.pad(z, ((0, 0), (0, 1)), constant_values=self._lift)),
        )
        self.mean.set_value(jnp.asarray(mean))
        self.matrix.set_value(jnp.asarray(matrix))

    def penalty(self) -> Float[Array, ""]:
        """Holds the correction near 0, against overfitting to few training classes."""
        return _PENALTY * self._rate**2 * jnp.sum(self.correction[...] ** 2)

    def _prepare[Points: (Array, np.ndarray)](self, x: Points) -> Points:
        return unit(x) if self.x_dim > _EMBEDDING_WIDTH else x

    @property
    def _lift(self) -> float:
        return 2 / self.x_dim**0.5

    @property
    def _rate(self) -> float:
        """Scales the correction so that one learning rate serves every width."""
        return 4 / self.x_dim
