"""Starting MetaFun from a process, so that the iterations learn only what that misses."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from metafun_jax.core import Context, zero_padding
from metafun_jax.core.committee import Committee
from metafun_jax.core.process import Estimate
from metafun_jax.layers.module import Composite, Dial
from metafun_jax.layers.process import Process

_LEVEL_NOISE = 0.5


class Guess(NamedTuple):
    """What a regressor starts from at some points. It predicts (y - mean) / scale.

    Attributes:
      x: the points, as the encoder and the decoder see them.
      mean: the starting prediction.
      scale: its scale, or None for 1.
      df: its degrees of freedom, if it has a scale.
      r: what is added to r0, if anything.
    """

    x: Float[Array, "points inputs"]
    mean: Float[Array, "points outputs"] | float
    scale: Float[Array, "points outputs"] | None = None
    df: Float[Array, "points outputs"] | None = None
    r: Float[Array, "points channels"] | None = None


class Started(NamedTuple):
    """What the targets need of a context."""

    committees: Committee
    level: Float[Array, "1 outputs"]  # In training, noise on the level that r0 is told.


class ProcessStart(Composite):
    """r0 describes the process's prediction, and the updates read its leave-one-out residuals.

    A context point is thus treated as a target is: by a prediction that has not seen it.
    """

    def __init__(self, process: Process, y_dim: int, repr_dim: int, *, rngs: nnx.Rngs):
        self.process = process
        self.describe = nnx.Linear(3 * y_dim, repr_dim, use_bias=False, rngs=rngs)
        # The share of the network's correction to use. On little data the network soon overfits.
        self.correction = Dial(jnp.ones(()), others=(0.5, 0.0))

    def at_context(
        self, context: Context, key: PRNGKeyArray | None
    ) -> tuple[Started, Guess, Float[Array, "points outputs"]]:
        """Also returns the residuals, in units of the scale and with their extremes drawn in."""
        committees = self.process.condition(context)
        residual, scale = jax.vmap(Committee.left_out, out_axes=1)(committees)
        y, gap = context.y, jnp.isnan(context.y)
        if y.shape[-1] > 1:  # A gap reads as a value that the process foresaw.
            filled = self.process.predict(committees, context.x)
            y, scale = jnp.where(gap, filled.mean, y), jnp.where(gap, filled.scale, scale)
        residual = jnp.where(gap, 0, residual)
        # With few tasks, their exact levels would tell the network which task it is shown.
        level = jnp.zeros_like(y[:1])
        if key is not None:
            level = _LEVEL_NOISE * jax.random.normal(key, level.shape)
        df = jnp.broadcast_to(committees.members.df[None, :, 0], y.shape)
        guess = self._guess(context.x, Estimate(y - residual, scale, df), y, level)
        errors = zero_padding(jnp.arcsinh(residual / scale) / 2, context.mask)
        return Started(committees, level), guess, errors

    def at_targets(self, started: Started, x: Float[Array, "points inputs"]) -> Guess:
        estimate = self.process.predict(started.committees, x)
        return self._guess(x, estimate, estimate.mean, started.level)

    def _guess(self, x: Array, estimate: Estimate, y: Array, level: Array) -> Guess:
        mean, scale, _ = estimate
        parts = [jnp.arcsinh(mean + level), jnp.log(scale) / 2 + 0.5, 2 * jnp.arcsinh(y + level)]
        return Guess(self.process.weighted(x), *estimate, self.describe(jnp.concatenate(parts, -1)))
