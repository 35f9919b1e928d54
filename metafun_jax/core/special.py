"""Special functions that the likelihoods need, accurate in float32.

The textbook formulas subtract terms that grow like n log n, which leaves no correct digit at a
count of a million. These cancel those terms on paper, as in Loader's "Fast and accurate
computation of binomial probabilities" (2000).
"""

import math

import jax.numpy as jnp
from jax.scipy.special import gammaln, ndtr, ndtri
from jaxtyping import Array

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


def stirling_error(n: Array) -> Array:
    """log(n!) less Stirling's approximation of it, for n > 0."""
    small, inverse = jnp.minimum(n, 5), 1 / jnp.maximum(n, 4)
    direct = gammaln(small + 1) - (small + 0.5) * jnp.log(small) + small - LOG_ROOT_TWO_PI
    return jnp.where(n < 4.5, direct, inverse * (1 / 12 - inverse**2 / 360 + inverse**4 / 1260))


def student_t_quantile(q: Array, df: Array) -> Array:
    """Hill's Algorithm 396 (1970), which needs no iteration. For df > 2."""
    tails = 2 * jnp.minimum(q, 1 - q)
    a = 1 / (df - 0.5)
    b = 48 / a**2
    c = ((20700 * a / b - 98) * a - 16) * a + 96.36
    d = ((94.5 / (b + c) - 3) / b + 1) * jnp.sqrt(a * math.pi / 2) * df
    y = (d * tails) ** (2 / df)
    # Far out in a tail, t^2 / df is a series in y.
    far = 1 / (((df + 6) / (df * y) - 0.089 * d - 0.822) * (df + 2) * 3) + 0.5 / (df + 4)
    far = (far * y - 1) * (df + 1) / (df + 2) + 1 / y
    # Elsewhere it is a series in the normal quantile x.
    x = ndtri(tails / 2)
    c += jnp.where(df < 5, 0.3 * (df - 4.5) * (x + 0.6), 0)
    c += (((0.05 * d * x - 5) * x - 7) * x - 2) * x + b
    near = (((((0.4 * x**2 + 6.3) * x**2 + 36) * x**2 + 94.5) / c - x**2 - 3) / b + 1) * x
    near = jnp.expm1(a * near**2)
    return jnp.sign(q - 0.5) * jnp.sqrt(df * jnp.where(y > 0.05 + a, near, far))


def negative_binomial_log_pmf(k: Array, mean: Array, r: Array) -> Array:
    """The log-probability of the count k, where the variance is mean + mean^2 / r."""
    zero, k = k == 0, jnp.maximum(k, 1)
    errors = stirling_error(r + k) - stirling_error(r) - stirling_error(k)
    deviance, _ = _deviance(r, k, mean / r)
    positive = errors - deviance - 0.5 * (jnp.log1p(k / r) + jnp.log(k)) - LOG_ROOT_TWO_PI
    return jnp.where(zero, -r * jnp.log1p(mean / r), positive)


def negative_binomial_cdf(k: Array, mean: Array, r: Array) -> Array:
    """The probability of a count of k or less, which is the incomplete beta I_p(r, k + 1).

    JAX's `betainc` takes hundreds of steps, and loses its digits at large counts.
    """
    odds = mean / r
    p, a, b = 1 / (1 + odds), r, k + 1
    # An exact recurrence first raises a and b to where the approximation below is good.
    term, total = jnp.exp(negative_binomial_log_pmf(k, mean, r)) * odds * p * (k + r), 0 * p
    for _ in range(12):
        term /= a * b
        total += term * p * (b * odds - a)
        term *= odds * (p * (a + b)) * (p * (a + b + 1))
        a, b = a + 1, b + 1
    # This is the saddlepoint approximation of Lugannani and Rice, and its limit at the centre.
    deviance, excess = _deviance(a, b, odds)
    root = jnp.sign(-excess) * jnp.sqrt(2 * deviance)
    spread = jnp.sqrt(a / (a + b) * b)
    limit = (b - a) / (a + b) / (3 * spread)
    correction = jnp.where(jnp.abs(root) < 0.01, limit, 1 / root + spread / excess)
    return total + ndtr(root) + jnp.exp(-deviance - LOG_ROOT_TWO_PI) * correction


def _deviance(a: Array, b: Array, odds: Array) -> tuple[Array, Array]:
    """Half the deviance of a successes and b failures, and the failures expected less b."""
    each = (a + b) / (1 + odds)
    excess = (a * odds - b) / (1 + odds)
    deviance = a * _log_gap(-excess / a, each / a) + b * _log_gap(excess / b, each * odds / b)
    return deviance, excess


def _log_gap(u: Array, one_plus_u: Array) -> Array:
    """u - log(1 + u). The caller gives 1 + u too, as adding 1 would round it off near 0."""
    v = u / (1 + one_plus_u)
    series = u * v - 2 * v**3 * (1 / 3 + v**2 / 5 + v**4 / 7 + v**6 / 9)
    return jnp.where(jnp.abs(v) < 0.15, series, u - jnp.log(one_plus_u))
