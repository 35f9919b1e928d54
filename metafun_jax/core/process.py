"""A Student-t process, whose mean is where functional gradient descent with its kernel ends.

With K the kernel plus the noise at the n context points, and e their residuals from the prior mean,

    mean(x)    = m(x) + k(x)' K^-1 e
    scale(x)^2 = (k(x, x) + noise(x) - k(x)' K^-1 k(x)) (df + e' K^-1 e) / (df + n).

The last factor widens the prediction of a task that fits badly, which a Gaussian process cannot do.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln
from jaxtyping import Array, Bool, Float, Int

from metafun_jax.core.context import masked_mean
from metafun_jax.core.pooling import squared_distances

_ROUNDING = 1.2e-7  # Of float32.
_FARTHEST = 30.0  # Distances are capped, as denormal kernel values are slow.


class Prior(NamedTuple):
    """A process at some points, for one output. Its kernel is linear plus Matern 3/2.

    Attributes:
      mean: m(x).
      features: each is multiplied by a weight of the task's own, from a standard normal.
      position: x in units of the Matern kernel's lengthscales.
      amplitude: that kernel's standard deviation.
      noise: the variance of the noise.
      smooth: if given, where a squared exponential takes the Matern kernel's place.
    """

    mean: Float[Array, "*points"]
    features: Float[Array, "*points features"]
    position: Float[Array, "*points inputs"]
    amplitude: Float[Array, "*points"]
    noise: Float[Array, "*points"]
    smooth: Bool[Array, "*points"] | None = None

    def kernel(self, other: "Prior", mask: Bool[Array, " others"]) -> Float[Array, "points others"]:
        squared = squared_distances(self.position, other.position, mask)
        factor = 1 + (exponent := jnp.minimum(jnp.sqrt(3 * squared + 1e-10), _FARTHEST))
        if self.smooth is not None:
            factor = jnp.where(self.smooth[:, None], 1, factor)
            exponent = jnp.where(
                self.smooth[:, None], jnp.minimum(squared / 2, _FARTHEST), exponent
            )
        local = factor * jnp.exp(-exponent) * jnp.outer(self.amplitude, other.amplitude)
        linear = jnp.matmul(self.features, other.features.T, precision="highest")
        return jnp.where(mask[None], linear + local, 0)

    def variance(self) -> Float[Array, " points"]:
        """That of the function, without the noise."""
        return jnp.sum(self.features**2, -1) + self.amplitude**2


class Estimate(NamedTuple):
    """Student's t distributions, by their location, scale and degrees of freedom."""

    mean: Float[Array, "*points"]
    scale: Float[Array, "*points"]
    df: Float[Array, "*points"]


class Posterior(NamedTuple):
    """A process that has seen some points. `condition` makes one."""

    prior: Prior
    mask: Bool[Array, "*batch points"]
    residuals: Float[Array, "*batch points"]  # e.
    inverse_root: Float[Array, "*batch points points"]  # R, where K^-1 = R' R.
    whitened: Float[Array, "*batch points"]  # R e.
    log_det: Float[Array, "*batch"]  # Of K.
    prior_df: Float[Array, "*batch"]

    @property
    def df(self) -> Float[Array, "*batch"]:
        return self.prior_df + self.mask.sum(-1)

    @property
    def scale(self) -> Float[Array, "*batch"]:
        """The task's own factor on every standard deviation."""
        return jnp.sqrt((self.prior_df + jnp.sum(self.whitened**2, -1)) / self.df)

    @property
    def evidence(self) -> Float[Array, "*batch"]:
        """The log-probability of the points seen."""
        before, after = self.prior_df, self.df
        constant = gammaln(after / 2) - gammaln(before / 2)
        constant -= self.mask.sum(-1) / 2 * jnp.log(before * math.pi)
        misfit = after * jnp.log1p(jnp.sum(self.whitened**2, -1) / before)
        return constant - (self.log_det + misfit) / 2

    def predict(self, prior: Prior) -> Estimate:
        """At the points of `prior`."""
        kernel = prior.kernel(self.prior, self.mask)
        reach = jnp.matmul(kernel, self.inverse_root.T, precision="highest")
        signal = prior.variance()
        variance = jnp.maximum(signal - jnp.sum(reach**2, -1), 0) + _ROUNDING * signal + prior.noise
        mean = prior.mean + jnp.sum(reach * self.whitened[None], -1)
        return Estimate(mean, self.scale * jnp.sqrt(variance), jnp.full_like(mean, self.df))

    def left_out(self) -> tuple[Float[Array, " points"], Float[Array, " points"]]:
        """Each point's residual from what the others predict, and the scale of that prediction."""
        precision = jnp.sum(self.inverse_root**2, 0)
        residual = jnp.sum(self.inverse_root * self.whitened[:, None], 0) / precision
        return residual, self.scale / jnp.sqrt(precision)

    def without(self, point: Int[Array, ""]) -> "Posterior":
        """As if it had not seen a point. Projecting that out of R costs less than a new solve."""
        gone = jnp.arange(len(self.mask)) == point
        column = self.inverse_root[:, point, None]
        precision = jnp.sum(column**2)
        root = self.inverse_root - column * jnp.sum(column * self.inverse_root, 0)[None] / precision
        residuals = jnp.where(gone, 0, self.residuals)
        return self._replace(
            mask=self.mask & ~gone,
            residuals=residuals,
            inverse_root=root,
            whitened=jnp.sum(root * residuals[None], 1),
            log_det=self.log_det + jnp.log(precision),
        )


def condition(
    prior: Prior, y: Float[Array, " points"], mask: Bool[Array, " points"], df: Float[Array, ""]
) -> Posterior:
    """The process, with `df` degrees of freedom, once it has seen `y` where `mask` is true."""
    kernel = jnp.where(mask[:, None], prior.kernel(prior, mask), 0)
    noise = prior.noise + _jitter(prior, mask)
    root = jnp.linalg.cholesky(kernel + jnp.diag(jnp.where(mask, noise, 1)))
    residuals = jnp.where(mask, y - prior.mean, 0)
    whitened = solve_triangular(root, residuals, lower=True)
    inverse_root = solve_triangular(root, jnp.eye(len(mask), dtype=root.dtype), lower=True)
    log_det = 2 * jnp.log(jnp.diag(root)).sum()
    return Posterior(prior, mask, residuals, inverse_root, whitened, log_det, df)


def _jitter(prior: Prior, mask: Bool[Array, " points"]) -> Float[Array, " points"]:
    """Enough extra noise to outweigh the kernel's rounding errors, so that it can be factored."""
    offsets = prior.position - masked_mean(prior.position, mask)[None]
    size = prior.variance() + 3 * prior.amplitude**2 * jnp.sum(offsets**2, -1)
    return _ROUNDING * (4 + 0.75 * mask.sum()) * size
