"""Rusu et al., "Meta-Learning with Latent Embedding Optimization" (2019)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from metafun_jax.config.baselines import LEOConfig
from metafun_jax.core import Categorical, Context, masked_mean
from metafun_jax.core.context import class_means
from metafun_jax.core.penalties import orthogonality_penalty
from metafun_jax.errors import MetaFunError
from metafun_jax.layers import State
from metafun_jax.layers.mlp import MLP, dense, split_key
from metafun_jax.models.baselines.classifier import FeatureClassifier, context_loss
from metafun_jax.models.baselines.parts import descend

MAX_CONTEXT = 4096  # The relation network reads every pair of points.
_BLOCK_PAIRS = 2**16  # Pairs held at once.
_INITIAL_STD = 0.05  # Of the codes and of the weights.

Codes = Float[Array, "ways latent"]
ClassWeights = Float[Array, "*history ways width"]


class _Memory(NamedTuple):
    class_mask: Bool[Array, " ways"]
    penalty: Float[Array, ""]


class RelationNetwork(nnx.Module):
    """For each point, the mean over all points of a three-layer MLP of the pair."""

    def __init__(self, width: int, *, rngs: nnx.Rngs):
        self.mlp = MLP(2 * width, [2 * width] * 3, rngs=rngs)

    def __call__(
        self, x: Float[Array, "points width"], mask: Bool[Array, " points"]
    ) -> Float[Array, "points 2*width"]:
        # The first and last layers are linear, so only the middle one needs to see each pair.
        first, middle, last = self.mlp.layers
        own, others = first(jnp.pad(x, ((0, 0), (0, x.shape[1])))), x @ first.kernel[x.shape[1] :]

        def relate(point: Array) -> Array:
            return masked_mean(jax.nn.relu(middle(jax.nn.relu(point[None] + others))), mask)

        points = x.shape[0]
        if jax.export.is_symbolic_dim(points) or points**2 <= _BLOCK_PAIRS:
            return last(jax.vmap(relate)(own))
        if points > MAX_CONTEXT:
            raise MetaFunError(
                f"--model=leo takes at most {MAX_CONTEXT:,} context points; pass a sample of them"
            )
        return last(jax.lax.map(jax.checkpoint(relate), own, batch_size=_BLOCK_PAIRS // points))


class LEO(FeatureClassifier):
    """Encodes each class as a code, adapts the codes, decodes them to weights, and adapts those.

    `num_iters` counts the steps on the codes. Fine-tuning follows however many there were.
    """

    config: LEOConfig

    def __init__(self, x_dim: int, config: LEOConfig, *, rngs: nnx.Rngs):
        super().__init__(x_dim, config)
        self.num_iters = config.num_iters
        self.encoder = dense(self.width, config.latent_dim, rngs)
        self.relation = RelationNetwork(config.latent_dim, rngs=rngs)
        self.decoder = dense(config.latent_dim, 2 * self.width, rngs)
        self.log_code_steps = nnx.Param(
            jnp.full(config.latent_dim, math.log(config.step_size), "f")
        )
        self.log_weight_steps = nnx.Param(
            jnp.full(self.width, math.log(config.finetune_step_size), "f")
        )

    def adapt_task(
        self, context: Context, num_iters: int, history: bool, key: PRNGKeyArray | None
    ) -> tuple[_Memory, ClassWeights]:
        config = self.config
        dropout_key, code_key, weight_key = split_key(key, 3)
        x, one_hot, class_mask = self.read(context, dropout_key)
        raw = class_means(self.relation(self.encoder(x), context.mask), one_hot)
        start = _sample(raw, code_key)

        def decode(codes: Codes) -> ClassWeights:
            return _sample(self.decoder(codes), weight_key)

        def loss(weights: ClassWeights) -> Array:
            return context_loss(x @ weights.T, context)

        def fine_tuned(codes: Codes) -> ClassWeights:
            steps = jnp.exp(self.log_weight_steps[...])[None]
            return descend(loss, decode(codes), steps, config.finetune_steps)

        steps = jnp.exp(self.log_code_steps[...])[None]
        codes = descend(lambda codes: loss(decode(codes)), start, steps, num_iters, history)
        moved = jax.lax.stop_gradient(codes[-1] if history else codes) - start
        penalties = config.kl_weight * _divergence(raw) + config.encoder_weight * moved**2
        memory = _Memory(class_mask, masked_mean(penalties, class_mask).mean())
        return memory, jax.vmap(fine_tuned)(codes) if history else fine_tuned(codes)

    def predict_task(
        self, memory: _Memory, adapted: ClassWeights, x: Array, key: PRNGKeyArray | None
    ) -> Categorical:
        return Categorical.masked(self.features(x, key) @ adapted.T, memory.class_mask)

    def state_penalty(self, state: State) -> Float[Array, ""]:
        return state.memory.penalty

    def penalty(self) -> Float[Array, ""]:
        return self.config.orthogonality_weight * orthogonality_penalty(self.decoder.kernel[...])


def _moments(raw: Float[Array, "ways raw"]) -> tuple[Array, Array]:
    mean, spread = jnp.split(raw, 2, axis=-1)
    return mean, _INITIAL_STD / math.log(2) * jax.nn.softplus(spread) + 1e-6


def _sample(raw: Float[Array, "ways raw"], key: PRNGKeyArray | None) -> Array:
    """A draw from the Gaussian that `raw` describes. With no key, its mean."""
    mean, std = _moments(raw)
    return mean if key is None else mean + std * jax.random.normal(key, mean.shape)


def _divergence(raw: Float[Array, "ways raw"]) -> Float[Array, "ways raw//2"]:
    """KL of each coordinate from N(0, 1)."""
    mean, std = _moments(raw)
    return 0.5 * (mean**2 + std**2 - 1) - jnp.log(std)
