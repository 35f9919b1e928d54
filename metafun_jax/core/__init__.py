"""MetaFun as pure functions of one task. Use `jax.vmap` for a batch. No Flax, no I/O."""

from metafun_jax.core.context import Context, masked_mean, zero_padding
from metafun_jax.core.distributions import Categorical, Distribution, Prediction
from metafun_jax.core.iteration import Pool, iterate, represent
from metafun_jax.core.likelihoods import Bernoulli, Gaussian, NegativeBinomial, StudentT
from metafun_jax.core.loops import Loop, unroll
from metafun_jax.core.pooling import attention, pool_with, se_kernel, squared_distances

__all__ = [
    "Bernoulli",
    "Categorical",
    "Context",
    "Distribution",
    "Gaussian",
    "Loop",
    "NegativeBinomial",
    "Pool",
    "Prediction",
    "StudentT",
    "attention",
    "iterate",
    "masked_mean",
    "pool_with",
    "represent",
    "se_kernel",
    "squared_distances",
    "unroll",
    "zero_padding",
]
