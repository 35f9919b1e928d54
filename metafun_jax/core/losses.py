"""Penalties, and the weighting of iterations in the anytime loss."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from metafun_jax.core.precision import chosen_precision


def l2_penalty(matrices: Iterable[Array]) -> Float[Array, ""]:
    """Half the sum of squares."""
    return 0.5 * sum((jnp.sum(matrix**2) for matrix in matrices), jnp.zeros(()))


def orthogonality_penalty(matrix: Float[Array, "rows columns"]) -> Float[Array, ""]:
    """mean((N N^T - I)^2), where N is `matrix` with unit rows."""
    gram = jnp.matmul(matrix, matrix.T, precision=chosen_precision())
    norms = jnp.sqrt(jnp.diag(gram))
    return jnp.mean((gram / jnp.outer(norms, norms) - jnp.eye(len(gram))) ** 2)


def anytime_weights(num_iters: int) -> Float[np.ndarray, " iterations"]:
    """Weights of the losses after iterations 1..T: 3/4 on the last, the rest in proportion to t."""
    earlier = np.arange(1, num_iters)
    return np.append(0.25 * earlier / earlier.sum(), 0.75) if num_iters > 1 else np.ones(1)


def sample_iterations(
    num_iters: int, key: PRNGKeyArray | None
) -> tuple[Int[Array, " chosen"], Float[Array, " chosen"]]:
    """Iterations to decode, and their weights.

    With a key, the last and one other: an unbiased estimate whose cost does not grow with T.
    """
    weights = anytime_weights(num_iters)
    if key is None or num_iters <= 2:
        return jnp.arange(1, num_iters + 1), jnp.asarray(weights)
    earlier = 1 + jax.random.categorical(key, jnp.log(weights[:-1]))
    return jnp.array([earlier, num_iters]), jnp.array([1 - weights[-1], weights[-1]])
