"""The likelihoods that `--loss` names."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.scipy.special import logit, ndtri
from jaxtyping import Array, ArrayLike, Float

from metafun_jax.core import special
from metafun_jax.core.distributions import Distribution, Outputs


class Gaussian(Distribution):
    """Normal distributions.

    Args:
      mean: the mean of each output, (..., outputs).
      std: its standard deviation.

    >>> round(Gaussian(jnp.zeros(1), jnp.ones(1)).quantile(0.975).item(), 2)
    1.96
    """

    def log_density(self, y: Outputs) -> Outputs:
        error = (y - self.mean) / self.std
        return -0.5 * error**2 - jnp.log(self.std) - special.LOG_ROOT_TWO_PI

    def quantile(self, q: ArrayLike) -> Outputs:
        return self.mean + self.std * ndtri(jnp.broadcast_to(q, self.mean.shape))


class MeanOnly(Gaussian):
    """The paper's squared error. Its decoders still give a std, which is dropped."""

    @classmethod
    def from_raw(cls, raw: Float[Array, "*points raw"], min_std: float) -> Self:
        return cls(jnp.split(raw, 2, axis=-1)[0])


class StudentT(Distribution):
    """Student's t distributions, for outputs with outliers.

    A model learns `df` at each point, from 2.08 to 1000. Its `min_std` bounds `scale`.

    Args:
      mean: the mean of each output, (..., outputs).
      std: its standard deviation, which is `scale` times sqrt(df / (df - 2)).
      df: the degrees of freedom, above 2.

    >>> t = StudentT(mean=jnp.zeros(1), std=jnp.ones(1), df=jnp.full(1, 3.0))
    >>> round(t.quantile(0.975).item(), 2)
    1.84
    """

    df: Any = None

    num_raw = 3

    @classmethod
    def from_raw(cls, raw: Float[Array, "*points raw"], min_std: float) -> Self:
        mean, spread, tails = jnp.split(raw, 3, axis=-1)
        scale = min_std + (1 - min_std) * jax.nn.softplus(spread)
        df = 1 / (0.001 + 0.479 * jax.nn.sigmoid(tails))
        return cls.of_scale(mean, scale, df)

    @classmethod
    def standard_raw(cls, df: Outputs) -> Float[Array, "*points raw"]:
        tails = logit((1 / jnp.clip(df, 2.1, 500) - 0.001) / 0.479)
        return jnp.concatenate([Gaussian.standard_raw(df), tails], -1)

    @classmethod
    def of_scale(cls, mean: Outputs, scale: Outputs, df: Outputs) -> Self:
        """The distribution of mean + scale t."""
        return cls(mean, scale * jnp.sqrt(df / (df - 2)), df)

    @property
    def scale(self) -> Outputs:
        """The factor on a standard t variable."""
        return self.std * ((self.df - 2) / self.df) ** 0.5

    def log_density(self, y: Outputs) -> Outputs:
        half, error = self.df / 2, (y - self.mean) / self.scale
        # This is log(gamma(half + 1/2) / gamma(half) / sqrt(half)), which tends to 0.
        constant = special.stirling_error(half + 0.5) - special.stirling_error(half)
        constant += half * jnp.log1p(1 / self.df) - 0.5
        tail = (half + 0.5) * jnp.log1p(error**2 / self.df)
        return constant - tail - jnp.log(self.scale) - special.LOG_ROOT_TWO_PI

    def quantile(self, q: ArrayLike) -> Outputs:
        q = jnp.broadcast_to(q, self.mean.shape)
        return self.mean + self.scale * special.student_t_quantile(q, self.df)

    def rescaled(self, shift: Any, scale: Any) -> Self:
        return type(self)(shift + scale * self.mean, scale * self.std, self.df)


class Bernoulli(Distribution):
    """Outputs that are 0 or 1.

    A value in between, such as a pixel's intensity, gets the cross-entropy. That trains `mean`
    to be the expected value, but is not a density, and quantiles and samples remain 0 or 1.

    Args:
      mean: the probability of a 1, (..., outputs).
      std: sqrt(mean (1 - mean)).
      logits: the log-odds of a 1. `from_raw(logits)` works out the other two.

    >>> Bernoulli.from_raw(jnp.array([-4.0, 0.0])).quantile(0.9).tolist()
    [0.0, 1.0]
    """

    logits: Any = None

    num_raw = 1
    may_standardize = False

    @classmethod
    def from_raw(cls, raw: Float[Array, "*points raw"], min_std: float = 0.0) -> Self:
        log_variance = jax.nn.log_sigmoid(raw) + jax.nn.log_sigmoid(-raw)
        return cls(jax.nn.sigmoid(raw), jnp.exp(log_variance / 2), raw)

    @staticmethod
    def link(y: Outputs) -> Outputs:
        return jnp.log((y + 0.5) / (1.5 - y))

    @staticmethod
    def supports(y: Any) -> Any:
        return (y >= 0) & (y <= 1)

    def log_density(self, y: Outputs) -> Outputs:
        one, zero = jax.nn.log_sigmoid(self.logits), jax.nn.log_sigmoid(-self.logits)
        return jnp.where(self.supports(y), y * one + (1 - y) * zero, -jnp.inf)

    def quantile(self, q: ArrayLike) -> Outputs:
        zero = jax.nn.sigmoid(-self.logits)
        return (jnp.broadcast_to(q, zero.shape) > zero).astype(zero.dtype)


class NegativeBinomial(Distribution):
    """Counts: 0, 1, 2 and so on, at least as variable as a Poisson distribution's.

    A model gives log(mean) and s, for a variance of 1.001 mean + (softplus(s) mean)^2.

    Args:
      mean: the mean of each output, above 0, (..., outputs).
      std: its standard deviation. One below sqrt(mean) is read as sqrt(mean).

    >>> NegativeBinomial(mean=jnp.array([0.1, 50]), std=jnp.array([0.4, 20])).quantile(0.9).tolist()
    [0.0, 77.0]
    """

    may_standardize = False

    @classmethod
    def from_raw(cls, raw: Float[Array, "*points raw"], min_std: float = 0.0) -> Self:
        # The bounds keep squares finite. Gradients pass them, so that a model can come back.
        bounded = jax.lax.stop_gradient(jnp.clip(raw, -20, 25)) + (raw - jax.lax.stop_gradient(raw))
        location, spread = jnp.split(bounded, 2, axis=-1)
        mean = jnp.exp(location)
        return cls(mean, jnp.sqrt(1.001 * mean + (jax.nn.softplus(spread) * mean) ** 2))

    @staticmethod
    def link(y: Outputs) -> Outputs:
        return jnp.log(y + 0.5)

    @staticmethod
    def supports(y: Any) -> Any:
        return (y >= 0) & (y % 1 == 0)

    @property
    def total_count(self) -> Outputs:
        """The r of variance = mean + mean^2 / r, which SciPy's `nbinom` calls n."""
        return self.mean / jnp.maximum(self.std / self.mean * self.std - 1, 1e-6)

    def log_density(self, y: Outputs) -> Outputs:
        log_pmf = special.negative_binomial_log_pmf(y, self.mean, self.total_count)
        return jnp.where(self.supports(y), log_pmf, -jnp.inf)

    @jax.jit
    def quantile(self, q: ArrayLike) -> Outputs:
        mean, r = jax.lax.stop_gradient((self.mean, self.total_count))
        q, std = jnp.broadcast_to(q, mean.shape), jnp.sqrt(mean + mean**2 / r)

        def middle(low: Array, high: Array) -> Array:
            return jnp.floor((low + high + 1) / 2)

        def unsettled(bounds: tuple[Array, Array]) -> Array:
            return jnp.any((bounds[0] < middle(*bounds)) & (middle(*bounds) < bounds[1]))

        def bisect(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            (low, high), k = bounds, middle(*bounds)
            reached = special.negative_binomial_cdf(k, mean, r) >= q
            return jnp.where(reached, low, k), jnp.where(reached, k, high)

        # By Cantelli's inequality, the quantile is above `low` and no more than `high`.
        odds = jnp.sqrt(q / (1 - q))
        low = jnp.maximum(jnp.floor(mean - std / odds), 0) - 1
        high = jnp.where(q == 0, 0, jnp.ceil(mean + std * odds))
        return jax.lax.while_loop(unsettled, bisect, (low, high))[1]


LIKELIHOODS: dict[str, type[Distribution]] = {
    "gaussian": Gaussian,
    "student_t": StudentT,
    "bernoulli": Bernoulli,
    "negative_binomial": NegativeBinomial,
    "mse": MeanOnly,
}
