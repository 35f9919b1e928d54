"""Penalties, and the weighting of iterations in the anytime loss."""

from collections.abc import Iterable

import jax.numpy as jnp
from jaxtyping import Array, Float


def l2_penalty(matrices: Iterable[Array]) -> Float[Array, ""]:
    """Half the sum of squares."""
    return 0.5 * sum((jnp.sum(matrix**2) for matrix in matrices), jnp.zeros(()))


def orthogonality_penalty(matrix: Float[Array, "rows columns"]) -> Float[Array, ""]:
    """mean((N N^T - I)^2), where N is `matrix` with unit rows."""
    gram = matrix @ matrix.T
    norms = jnp.sqrt(jnp.diag(gram))
    return jnp.mean((gram / jnp.outer(norms, norms) - jnp.eye(len(gram))) ** 2)


def anytime_loss(losses: Float[Array, " iterations"]) -> Float[Array, ""]:
    """A mean of the losses after iterations 1..T, with weights t^2 that favour the late ones."""
    weights = jnp.arange(1, len(losses) + 1) ** 2
    return jnp.sum(weights * losses) / weights.sum()
