"""Garnelo et al., "Conditional Neural Processes" (2018)."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from metafun_jax.config.baselines import CNPConfig
from metafun_jax.core import Context, Gaussian, masked_mean
from metafun_jax.layers.mlp import MLP
from metafun_jax.models.base import Model
from metafun_jax.models.baselines.parts import input_mlp


class CNP(Model):
    """Summarises the context as the mean of an MLP of (x, y), and decodes that with a target."""

    def __init__(self, x_dim: int, y_dim: int, config: CNPConfig, *, rngs: nnx.Rngs):
        self.config = config
        width, hidden = config.hidden_dim, [config.hidden_dim] * config.num_layers
        self.encoder = input_mlp(x_dim + y_dim, [*hidden, width], rngs)
        self.target = input_mlp(x_dim, [width], rngs)
        self.decoder = MLP(width, [*hidden, 2 * y_dim], activation=jax.nn.silu, rngs=rngs)

    def adapt_task(
        self, context: Context, num_iters: int, history: bool, key: PRNGKeyArray | None
    ) -> tuple[None, Array]:
        encoded = self.encoder(jnp.concatenate([context.x, context.y], -1))
        summary = masked_mean(encoded, context.mask)
        return None, summary[None] if history else summary

    def predict_task(
        self, memory: None, adapted: Float[Array, " width"], x: Array, key: PRNGKeyArray | None
    ) -> Gaussian:
        # The first layer, of concat(summary, x), in halves: the summary's is needed only once.
        hidden = self.decoder.layers[0](adapted)[None] + self.target(x)
        return Gaussian.from_raw(self.decoder.after_first(hidden), self.config.min_std)
