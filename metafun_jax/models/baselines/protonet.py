"""Snell, Swersky and Zemel, "Prototypical Networks for Few-shot Learning" (2017)."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from metafun_jax.config.baselines import ProtoNetConfig
from metafun_jax.core import Categorical, Context, squared_distances
from metafun_jax.core.context import class_means
from metafun_jax.models.baselines.classifier import FeatureClassifier
from metafun_jax.models.baselines.parts import identity_layer

_INITIAL_SCALE = 5.0


class ProtoNet(FeatureClassifier):
    """Logits are minus the squared distances to the class means, in a learned embedding."""

    def __init__(self, x_dim: int, config: ProtoNetConfig, *, rngs: nnx.Rngs):
        super().__init__(x_dim, config)
        self.embedding = identity_layer(self.width, rngs)
        self.log_scale = nnx.Param(jnp.log(jnp.float32(_INITIAL_SCALE)))

    def embed(self, features: Float[Array, "points width"]) -> Float[Array, "points width"]:
        # With one shot, a prototype's length is mostly noise that would bias its class's logit.
        return self.normalized(self.embedding(features))

    def adapt_task(
        self, context: Context, num_iters: int, history: bool, key: PRNGKeyArray | None
    ) -> tuple[Array, Array]:
        x, one_hot, class_mask = self.read(context, key)
        prototypes = class_means(self.embed(x), one_hot)
        return class_mask, prototypes[None] if history else prototypes

    def predict_task(
        self, memory: Array, adapted: Float[Array, "ways width"], x: Array, key: PRNGKeyArray | None
    ) -> Categorical:
        distances = squared_distances(self.embed(self.features(x, key)), adapted, memory)
        return Categorical.masked(-jnp.exp(self.log_scale[...]) * distances, memory)
