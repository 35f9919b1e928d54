"""What the trainer and the predictor ask of a model."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from metafun_jax.core import Distribution, masked_mean
from metafun_jax.core.checks import valid_labels
from metafun_jax.core.episode import Episode
from metafun_jax.errors import MetaFunError
from metafun_jax.layers.learner import Learner, map_tasks
from metafun_jax.layers.mlp import split_key


class Model(Learner):
    """A `Learner` that predicts a `Gaussian` or a `Categorical`, and has a training loss."""

    likelihood: type[Distribution] | None = None

    def task_loss(self, episode: Episode, key: PRNGKeyArray | None) -> Float[Array, ""]:
        """The loss of one episode whose padding is zero. By default, the mean over its targets."""
        adapt_key, predict_key = split_key(key, 2)
        state = self.adapt(episode.context, key=adapt_key)
        prediction = self.predict(state, episode.x_target, key=predict_key)
        return masked_mean(prediction.loss(episode.y_target), episode.target_mask)

    def starts_warm(self, key: PRNGKeyArray) -> Bool[Array, ""] | None:
        """Whether `loss` with this key begins with extra iterations, or None if it never does.

        A GPU trainer asks this on the host, and runs a shorter program for the other steps.
        """
        return None

    def penalty(self) -> Float[Array, ""] | float:
        """The part of the loss that depends on the weights alone."""
        return 0.0

    def fit_statistics(
        self, x: Float[np.ndarray, "rows inputs"], labels: Int[np.ndarray, " rows"]
    ) -> None:
        """Called once before a classifier is trained on features, with the training split."""

    def loss(
        self,
        episodes: Episode,
        key: PRNGKeyArray | None = None,
        episode_mask: Bool[Array, "*batch"] | None = None,
    ) -> Float[Array, ""]:
        """The mean loss over any batch axes, plus the penalty. A `key` turns on training noise."""
        key, batch_key = split_loss_key(key)
        episodes = episodes.completed().cleaned()
        valid = _has_valid_labels(episodes)
        losses = map_tasks(
            lambda episode, key: self.task_loss(episode._replace(batch_key=batch_key), key),
            episodes.context_mask.shape[:-1],
            episodes,
            key,
        )
        if losses.shape != episodes.context_mask.shape[:-1]:
            raise MetaFunError("task_loss must return one number for an episode")
        return jnp.where(valid, losses, jnp.nan).mean(where=episode_mask) + self.penalty()


def split_loss_key(key: PRNGKeyArray | None) -> list[PRNGKeyArray | None]:
    """One key to share out among the episodes, and the `batch_key` that all of them get."""
    return split_key(key, 2)


def _has_valid_labels(episodes: Episode) -> Bool[Array, "*batch"] | bool:
    if episodes.class_mask is None:
        return True
    ways = episodes.class_mask.shape[-1]
    context = valid_labels(episodes.y_context, ways, "y_context").all(-1)
    return context & valid_labels(episodes.y_target, ways, "y_target").all(-1)
