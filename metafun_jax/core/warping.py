"""A change of units that is logarithmic far from an origin, for skewed values."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from metafun_jax.core.distributions import Distribution, Outputs

LINEAR = 1e9  # The width of a column that is not warped: no standardised value comes near it.
_WIDEST = 3.0  # A lognormal's moments soon overflow, so they take no greater spread than this.
_NORMAL_RANGE = 3.2897  # Between the 5% and 95% quantiles of a standard normal.


class Warp(NamedTuple):
    """(asinh((value - origin) / width) - shift) / scale, with these four for each column.

    It is linear within `width` of the origin, so zeros and negative values are welcome.
    """

    origin: Any
    width: Any
    shift: Any
    scale: Any

    def apply(self, values: Float[Array, "points columns"]) -> Float[Array, "points columns"]:
        origin, width, shift, scale = (part[None] for part in self)
        return (jnp.arcsinh((values - origin) / width) - shift) / scale

    def restore(self, prediction: Distribution) -> "Warped":
        """A prediction of warped (points, columns), in the original units."""
        origin, width, shift, scale = (jnp.broadcast_to(p, prediction.mean.shape) for p in self)
        return Warped.of(prediction.rescaled(shift, scale), origin, width)


class Warped(Distribution):
    """The distribution of origin + width sinh(z), where z has the distribution `inner`.

    Densities and quantiles are exact. If z has heavy tails, sinh(z) has no moments, so `mean` and
    `std` are those for a normal z with the same 90% interval.
    """

    inner: Any = None
    origin: Any = None
    width: Any = None

    @classmethod
    def of(cls, inner: Distribution, origin: Outputs, width: Outputs) -> Self:
        spread = 2 * (inner.quantile(0.95) - inner.mean) / _NORMAL_RANGE
        growth = jnp.expm1(jnp.minimum(spread, _WIDEST) ** 2)
        centre = jnp.sinh(inner.mean) * jnp.sqrt(1 + growth)
        std = jnp.sqrt(growth) * jnp.hypot(centre, jnp.sqrt(1 + growth / 2))
        return cls(origin + width * centre, width * std, inner, origin, width)

    def log_density(self, y: Outputs) -> Outputs:
        offset = y - self.origin
        inner = self.inner.log_density(jnp.arcsinh(offset / self.width))
        return inner - jnp.log(jnp.hypot(offset, self.width))

    def quantile(self, q: ArrayLike) -> Outputs:
        return self.origin + self.width * jnp.sinh(self.inner.quantile(q))

    def rescaled(self, shift: Any, scale: Any) -> Self:
        mean, origin = shift + scale * self.mean, shift + scale * self.origin
        return type(self)(mean, scale * self.std, self.inner, origin, scale * self.width)
