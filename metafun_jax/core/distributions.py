"""What models predict. Each distribution gives its own loss at every point."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from metafun_jax.core.checks import check_targets, nan_unless, valid_labels

# Finite, so that a masked class has probability 0 and still makes no NaN when multiplied by 0.
MASKED_LOGIT = -1e30


class Gaussian(NamedTuple):
    """Independent Gaussians. `std` is None for a model with no uncertainty."""

    mean: Float[Array, "*points outputs"]
    std: Float[Array, "*points outputs"] | None = None

    @classmethod
    def from_raw(cls, raw: Float[Array, "*points 2*outputs"], min_std: float) -> "Gaussian":
        """Means, then raw stds: std = min_std + (1 - min_std) softplus(raw)."""
        mean, spread = jnp.split(raw, 2, axis=-1)
        return cls(mean, min_std + (1 - min_std) * jax.nn.softplus(spread))

    def log_prob(self, y: Float[Array, "*points outputs"]) -> Float[Array, "*points"]:
        if self.std is None:
            raise ValueError("a prediction with no std has no likelihood")
        error = self._error(y) / self.std
        return -jnp.sum(0.5 * error**2 + jnp.log(self.std) + 0.5 * math.log(2 * math.pi), -1)

    def loss(self, y: Float[Array, "*points outputs"]) -> Float[Array, "*points"]:
        """Negative log-likelihood, or squared error if there is no std; a mean over outputs."""
        if self.std is None:
            return jnp.mean(self._error(y) ** 2, -1)
        return -self.log_prob(y) / self.mean.shape[-1]

    def _error(self, y: Float[Array, "*points outputs"]) -> Float[Array, "*points outputs"]:
        check_targets(y, self.mean.shape, ("points", "outputs"))
        return y - self.mean


class Categorical(NamedTuple):
    """A distribution over a task's classes."""

    logits: Float[Array, "*points ways"]

    @classmethod
    def masked(
        cls, logits: Float[Array, "points ways"], class_mask: Bool[Array, " ways"]
    ) -> "Categorical":
        return cls(jnp.where(class_mask[None], logits, MASKED_LOGIT))

    @property
    def probs(self) -> Float[Array, "*points ways"]:
        return jax.nn.softmax(self.logits)

    @property
    def labels(self) -> Int[Array, "*points"]:
        return jnp.argmax(self.logits, -1)

    def log_prob(self, y: Int[Array, "*points"]) -> Float[Array, "*points"]:
        return -self.loss(y)

    def loss(self, y: Int[Array, "*points"], smoothing: float = 0.0) -> Float[Array, "*points"]:
        """Cross-entropy, with `smoothing` of the label spread evenly over the real classes."""
        check_targets(y, self.logits.shape[:-1], ("points",))
        valid = valid_labels(y, self.logits.shape[-1], "y")
        real = self.logits > MASKED_LOGIT
        wanted = (1 - smoothing) * jax.nn.one_hot(y, self.logits.shape[-1])
        wanted += smoothing * real / jnp.maximum(real.sum(-1, keepdims=True), 1)
        loss = -jnp.sum(wanted * jax.nn.log_softmax(self.logits), -1)
        return nan_unless(jnp.broadcast_to(valid, loss.shape), loss)


Prediction = Gaussian | Categorical
