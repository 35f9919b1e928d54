"""A regressor that reads a table's skewed columns on a logarithmic scale."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from metafun_jax.core import Context
from metafun_jax.core.warping import Warp
from metafun_jax.layers.metric import Statistic
from metafun_jax.models.base import Model
from metafun_jax.models.wrappers import Transform, Units


class Profiled(Transform):
    """Warps inputs and outputs. In training, it moves a task's inputs by noise of std `blur`."""

    def __init__(
        self, inner: Model, x: Warp | None, y: Warp | None, blur: Float[ArrayLike, " inputs"]
    ):
        super().__init__(inner)
        self.x_warp = None if x is None else Statistic(jnp.array(x))
        self.y_warp = None if y is None else Statistic(jnp.array(y))
        self.blur = Statistic(jnp.array(blur))

    def measure(self, context: Context) -> tuple[Context, Units]:
        return context, Units(y=None if self.y_warp is None else Warp(*self.y_warp[...]))

    def features(self, x: Array, key: PRNGKeyArray | None) -> Array:
        if self.x_warp is not None:
            x = Warp(*self.x_warp[...]).apply(x)
        if key is None:
            return x
        return x + self.blur[...][None] * jax.random.normal(key, (1, x.shape[-1]))
