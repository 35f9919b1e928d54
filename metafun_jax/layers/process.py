"""The learned process from which a regressor can start."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from metafun_jax.core import Context
from metafun_jax.core.committee import Committee
from metafun_jax.core.precision import at_least_float32
from metafun_jax.core.process import Estimate, Prior
from metafun_jax.layers.module import Composite

_WIDTH = 32
_BASIS = 8
# The classical parameters are multiplied by these, so that Adam fits them before the network.
_SCALE_SPEED = 25.0
_TREND_SPEED = 3.0


class Process(Composite):
    """A Student-t process for each output, shared by all tasks.

    Its mean is linear plus a small network. A task departs from that by a level, a slope for each
    input, a few learned basis functions and a Matern 3/2 function. The noise depends on x.

    Args:
      x_dim: the number of inputs.
      y_dim: the number of outputs.
      min_std: ten times the least noise. A task that fits badly gets several times the noise.
      linear_trend: whether the mean has a linear part.
      rngs: draws the starting weights.
    """

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        min_std: float = 0.002,
        linear_trend: bool = True,
        *,
        rngs: nnx.Rngs,
    ):
        self.min_std = min_std
        self.trend = nnx.Param(jnp.zeros((y_dim, x_dim))) if linear_trend else None
        self.intercept = nnx.Param(jnp.zeros(y_dim))
        self.relevance, self.slopes = (nnx.Param(jnp.zeros((y_dim, x_dim))) for _ in range(2))
        self.gates = nnx.Param(jnp.zeros(x_dim))  # They let the mean shut an input out altogether.
        # They set the level, slopes, lengthscales, amplitude, noise and degrees of freedom.
        self.scales = nnx.Param(jnp.zeros((6, y_dim)))
        first = rngs.params.normal((x_dim, _WIDTH)) / math.sqrt(x_dim)
        self.first = nnx.Param(first, decay=1.0)
        self.bias = nnx.Param(rngs.params.uniform((_WIDTH,), minval=-1, maxval=1))
        self.hidden = nnx.Linear(_WIDTH, _WIDTH, rngs=rngs)
        self.last = nnx.Param(0.01 * rngs.params.normal((y_dim, _WIDTH, 2 + _BASIS)), decay=5.0)

    def __call__(self, x: Float[Array, "points inputs"]) -> Prior:
        """The prior at `x`. Its arrays begin with the axes (outputs, points)."""
        gated = jax.nn.sigmoid(2 + _SCALE_SPEED * self.gates[...])[None] * x
        hidden = jax.nn.silu(gated @ self.first[...] + self.bias[...][None])
        hidden += jax.nn.silu(self.hidden(hidden))
        learned = jnp.einsum("ph,ohf->opf", hidden, self.last[...])
        level, slope, reach, amplitude, noise, _ = _positive(self.scales)[..., None, None]
        mean = _TREND_SPEED * self.intercept[...][:, None] + learned[..., 0]
        if self.trend is not None:
            mean += _TREND_SPEED * jnp.matmul(self.trend[...], gated.T, precision="highest")
        x, ones = x[None] / math.sqrt(x.shape[-1]), jnp.ones_like(learned[..., :1])
        slopes = 0.2 * slope * _positive(self.slopes)[:, None]
        return Prior(
            mean,
            features=jnp.concatenate([0.5 * level * ones, slopes * x, learned[..., 2:]], -1),
            position=reach * _positive(self.relevance)[:, None] * x,
            amplitude=(0.3 * amplitude * ones)[..., 0],
            noise=(0.4 * noise[..., 0] * jnp.exp(learned[..., 1])) ** 2 + (self.min_std / 10) ** 2,
        )

    def df(self) -> Float[Array, " outputs"]:
        """The fewer the degrees of freedom, the more the tasks differ in scale."""
        return 2.1 + 6 * _positive(self.scales)[-1]

    def weighted(self, x: Float[Array, "points inputs"]) -> Float[Array, "points inputs"]:
        """`x` with the inputs that matter to some output stretched, and the others shrunk."""
        relevance = _positive(self.relevance) ** 2
        return x * jnp.sqrt((relevance / relevance.mean(-1, keepdims=True)).mean(0))[None]

    def condition(self, context: Context) -> Committee:
        """One for each output, along a first axis. A NaN in `context.y` is a gap."""
        return jax.vmap(Committee.of)(self(context.x), *known_outputs(context), self.df())

    def predict(self, committees: Committee, x: Float[Array, "points inputs"]) -> Estimate:
        """Its arrays are (points, outputs)."""
        return jax.vmap(Committee.predict, out_axes=1)(committees, self(x))


def known_outputs(
    context: Context,
) -> tuple[Float[Array, "outputs points"], Bool[Array, "outputs points"]]:
    """Each output's values, with zeros in its gaps and padding, and its mask."""
    known = context.mask[None] & ~jnp.isnan(context.y.T)
    return jnp.where(known, context.y.T, 0), known


def _positive(parameter: nnx.Param) -> Array:
    return jnp.exp(jnp.clip(_SCALE_SPEED * at_least_float32(parameter[...]), -15, 15))
