"""The end of a history."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from metafun_jax.core.context import masked_mean


def last_point(
    time: Float[Array, " points"], y: Float[Array, "points outputs"], mask: Bool[Array, " points"]
) -> tuple[Float[Array, ""], Float[Array, " outputs"]]:
    """The latest real time, and the mean of `y` at it. Both are 0 if no point is real."""
    now = jnp.where(mask.any(), jnp.max(time, where=mask, initial=-jnp.inf), 0)
    return now, masked_mean(y, mask & (time == now))
