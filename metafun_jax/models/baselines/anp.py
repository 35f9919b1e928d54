"""Kim et al., "Attentive Neural Processes" (2019): the deterministic path."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from metafun_jax.config.baselines import ANPConfig
from metafun_jax.core import Context, Gaussian, attention
from metafun_jax.core.pooling import Weights, operator
from metafun_jax.layers.encoder import Memory
from metafun_jax.layers.mlp import MLP, dense
from metafun_jax.models.base import Model
from metafun_jax.models.baselines.parts import input_mlp

_FREQUENCY = 3.0  # The spread of the embedding's first weights, for one standardised input.


class MultiheadAttention(nnx.Module):
    """Scaled dot-product attention, in blocks when the sets are large."""

    def __init__(self, width: int, heads: int, *, rngs: nnx.Rngs):
        self.heads = heads
        self.query, self.value, self.output = (dense(width, width, rngs) for _ in range(3))
        # With equal projections, a point starts by attending to those most like it.
        self.key = nnx.clone(self.query)

    def __call__(
        self,
        queries: Float[Array, "queries width"],
        keys: Float[Array, "context width"],
        values: Float[Array, "context width"],
        mask: Bool[Array, " context"],
    ) -> Float[Array, "queries width"]:
        size = keys.shape[-1] // self.heads
        keys = self.key(keys).reshape(-1, self.heads, size) / math.sqrt(size)

        def weigh(block: Array) -> Weights:
            scores = jnp.einsum("qhd,chd->hqc", block.reshape(-1, self.heads, size), keys)
            return Weights(jax.vmap(attention, (0, None))(scores, mask), block[:, :0])

        pool, _ = operator(weigh, self.query(queries), self.heads * mask.shape[0])
        return self.output(pool(self.value(values)))


class SelfAttention(nnx.Module):
    def __init__(self, width: int, heads: int, *, rngs: nnx.Rngs):
        self.attend = MultiheadAttention(width, heads, rngs=rngs)
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.mlp = MLP(width, [width, width], activation=jax.nn.silu, rngs=rngs)

    def __call__(self, r: Array, embedded: Array, mask: Array) -> Float[Array, "context width"]:
        r = self.norm(r + self.attend(r + embedded, r + embedded, r, mask))
        return r + self.mlp(r)


class ANP(Model):
    """Encodes each (x, y), lets the context attend to itself, and each target to the context."""

    def __init__(self, x_dim: int, y_dim: int, config: ANPConfig, *, rngs: nnx.Rngs):
        self.config = config
        width, heads = config.hidden_dim, config.heads
        hidden = [width] * config.num_layers
        self.embedding = nnx.Linear(
            x_dim,
            width,
            kernel_init=nnx.initializers.normal(1 / x_dim),
            bias_init=nnx.initializers.uniform(2 * math.pi / _FREQUENCY),
            rngs=rngs,
        )
        self.encoder = input_mlp(x_dim + y_dim, [*hidden, width], rngs)
        self.self_attention = nnx.List(
            [SelfAttention(width, heads, rngs=rngs) for _ in range(config.self_attention_layers)]
        )
        self.cross_attention = MultiheadAttention(width, heads, rngs=rngs)
        self.decoder = MLP(
            2 * width + x_dim, [*hidden, 2 * y_dim], activation=jax.nn.silu, rngs=rngs
        )

    def embed(self, x: Float[Array, "points inputs"]) -> Float[Array, "points width"]:
        """Learned Fourier features, whose dot product falls with the distance between points."""
        return math.sqrt(2) * jnp.sin(_FREQUENCY * self.embedding(x))

    def adapt_task(
        self, context: Context, num_iters: int, history: bool, key: PRNGKeyArray | None
    ) -> tuple[Memory, Array]:
        embedded = self.embed(context.x)
        r = self.encoder(jnp.concatenate([context.x, context.y], -1))
        for layer in self.self_attention:
            r = layer(r, embedded, context.mask)
        return Memory(embedded, context.mask, None), r[None] if history else r

    def predict_task(
        self, memory: Memory, adapted: Array, x: Array, key: PRNGKeyArray | None
    ) -> Gaussian:
        embedded = self.embed(x)
        r = self.cross_attention(embedded, memory.keys, adapted, memory.mask)
        raw = self.decoder(jnp.concatenate([r, embedded, x], -1))
        return Gaussian.from_raw(raw, self.config.min_std)
