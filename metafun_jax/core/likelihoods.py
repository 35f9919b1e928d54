"""The likelihoods that `--loss` names."""

import math
from typing import Self

import jax.numpy as jnp
from jax.scipy.special import ndtri
from jaxtyping import Array, ArrayLike, Float

from metafun_jax.core.distributions import Distribution, Outputs


class Gaussian(Distribution):
    """Normal distributions, from `mean` and `std`."""

    def log_density(self, y: Outputs) -> Outputs:
        error = (y - self.mean) / self.std
        return -0.5 * error**2 - jnp.log(self.std) - 0.5 * math.log(2 * math.pi)

    def quantile(self, q: ArrayLike) -> Outputs:
        return self.mean + self.std * ndtri(q)


class MeanOnly(Gaussian):
    """The paper's squared error. Its decoders still give a std, which is dropped."""

    @classmethod
    def from_raw(cls, raw: Float[Array, "*points raw"], min_std: float) -> Self:
        return cls(jnp.split(raw, 2, axis=-1)[0])


LIKELIHOODS: dict[str, type[Distribution]] = {"gaussian": Gaussian, "mse": MeanOnly}
