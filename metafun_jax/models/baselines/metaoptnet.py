"""Lee et al., "Meta-Learning with Differentiable Convex Optimization" (2019)."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from metafun_jax.config.baselines import MetaOptNetConfig
from metafun_jax.core import Categorical, Context, zero_padding
from metafun_jax.models.baselines.classifier import FeatureClassifier
from metafun_jax.models.baselines.parts import identity_layer
from metafun_jax.models.baselines.svm import fit_svm

_INITIAL_SCALE = 8.0


class MetaOptNet(FeatureClassifier):
    """A linear SVM, fitted to each context in an embedding that is learned through the fit."""

    config: MetaOptNetConfig

    def __init__(self, x_dim: int, config: MetaOptNetConfig, *, rngs: nnx.Rngs):
        super().__init__(x_dim, config)
        self.num_iters = config.num_iters
        self.embedding = identity_layer(self.width, rngs)
        self.log_scale = nnx.Param(jnp.log(jnp.float32(_INITIAL_SCALE)))

    def adapt_task(
        self, context: Context, num_iters: int, history: bool, key: PRNGKeyArray | None
    ) -> tuple[Array, Array]:
        x, one_hot, class_mask = self.read(context, key)
        embedded = zero_padding(self.embedding(x), context.mask)
        weights = fit_svm(embedded, one_hot, class_mask, self.config.svm_c, num_iters, history)
        return class_mask, jnp.exp(self.log_scale[...]) * weights

    def predict_task(
        self, memory: Array, adapted: Float[Array, "width ways"], x: Array, key: PRNGKeyArray | None
    ) -> Categorical:
        return Categorical.masked(self.embedding(self.features(x, key)) @ adapted, memory)
