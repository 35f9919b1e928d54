"""What the baseline classifiers share: their view of the inputs, and their loss."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from metafun_jax.config.baselines import FeatureClassifierConfig
from metafun_jax.core import Categorical, Context, masked_mean, zero_padding
from metafun_jax.errors import MetaFunError
from metafun_jax.layers.metric import Statistic, unit
from metafun_jax.layers.mlp import dropout
from metafun_jax.models.base import Model

_STATISTICS_ROWS = 20_000  # Enough to estimate a mean and a spread.


class FeatureClassifier(Model):
    """A classifier of `features`, which are `width` wide and about 1 long."""

    def __init__(self, x_dim: int, config: FeatureClassifierConfig):
        self.config, self.input_width = config, x_dim
        self.width = x_dim if config.normalize else x_dim + 1
        self.centre = Statistic(jnp.zeros(x_dim))
        self.spread = Statistic(jnp.asarray(1.0 if config.normalize else x_dim**0.5, jnp.float32))

    def fit_statistics(
        self, x: Float[np.ndarray, "rows inputs"], labels: Int[np.ndarray, " rows"]
    ) -> None:
        rows = self.normalized(x[:: len(x) // _STATISTICS_ROWS + 1].astype(np.float64))
        self.centre[...] = jnp.asarray(rows.mean(0), jnp.float32)
        self.spread[...] = jnp.asarray(np.sqrt(rows.var(0).sum()) or 1.0, jnp.float32)

    def features(
        self, x: Float[Array, "points inputs"], key: PRNGKeyArray | None
    ) -> Float[Array, "points width"]:
        x = (self.normalized(x) - self.centre[...][None]) / self.spread[...]
        x = dropout(x, self.config.dropout, key)
        # Classes of plain columns differ in place, not direction: linear heads need an intercept.
        return x if self.config.normalize else jnp.pad(x, ((0, 0), (0, 1)), constant_values=1)

    def read(
        self, context: Context, key: PRNGKeyArray | None
    ) -> tuple[Float[Array, "points width"], Float[Array, "points ways"], Bool[Array, " ways"]]:
        """A context's features and one-hot labels, both zero in the padding, and its class mask."""
        x, _, mask, class_mask = context
        if class_mask is None:
            raise MetaFunError("a classifier's context needs a class_mask, or pass ways=")
        return zero_padding(self.features(x, key), mask), context.one_hot(), class_mask

    def point_losses(self, prediction: Categorical, *labels: Array) -> Float[Array, " points"]:
        return prediction.loss(labels[0], self.config.label_smoothing)

    def normalized[Points: (Array, np.ndarray)](self, x: Points) -> Points:
        return unit(x) if self.config.normalize else x


def context_loss(logits: Float[Array, "points ways"], context: Context) -> Float[Array, ""]:
    """The mean cross-entropy that inner steps descend."""
    assert context.class_mask is not None
    return masked_mean(Categorical.masked(logits, context.class_mask).loss(context.y), context.mask)
