"""Penalties on weights."""

from collections.abc import Iterable

import jax.numpy as jnp
from jaxtyping import Array, Float

from metafun_jax.core.precision import chosen_precision


def l2_penalty(matrices: Iterable[Array]) -> Float[Array, ""]:
    """Half the sum of squares."""
    return 0.5 * sum((jnp.sum(matrix**2) for matrix in matrices), jnp.zeros(()))


def orthogonality_penalty(matrix: Float[Array, "rows columns"]) -> Float[Array, ""]:
    """mean((N N^T - I)^2), where N is `matrix` with unit rows."""
    gram = jnp.matmul(matrix, matrix.T, precision=chosen_precision())
    norms = jnp.sqrt(jnp.diag(gram))
    return jnp.mean((gram / jnp.outer(norms, norms) - jnp.eye(len(gram))) ** 2)
