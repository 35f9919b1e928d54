"""What the trainer and the predictor ask of a model."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from metafun_jax.core import Distribution, masked_mean
from metafun_jax.core.episode import Episode
from metafun_jax.layers.learner import Learner, State, map_tasks
from metafun_jax.layers.mlp import split_key
from metafun_jax.models.objective import Objective, mean_loss

Front = list[Callable[[Array], Array]]


class Model(Learner):
    """A `Learner` that predicts a `Distribution` or a `Categorical`, and has a training loss.

    A subclass writes `adapt_task` and `predict_task`. The other methods have defaults.

    Attributes:
      likelihood: the class of a regressor's predictions, which says what outputs it can take.
      objective: what `losses` uses in place of `task_loss`, if anything.
    """

    likelihood: type[Distribution] | None = None
    objective: Objective | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "split_front" not in vars(cls):  # A subclass may read the raw inputs, so none inherits.
            cls.split_front = Model.split_front  # type: ignore[method-assign]

    def loss(
        self,
        episodes: Episode,
        key: PRNGKeyArray | None = None,
        episode_mask: Bool[Array, "*batch"] | None = None,
    ) -> Float[Array, ""]:
        """Returns what the trainer minimises: the mean loss of some episodes, plus the penalty.

        Args:
          episodes: with any batch axes.
          key: turns on training noise.
          episode_mask: true for the episodes that count.
        """
        mean = mean_loss(lambda each: self.losses(each, key), self, episodes, episode_mask)
        return mean + self.penalty()

    def losses(self, episodes: Episode, key: PRNGKeyArray | None) -> Float[Array, "*batch"]:
        """The loss of each of some episodes whose padding is zero."""
        return map_tasks(self.task_loss, episodes.batch, episodes, key)

    def task_loss(self, episode: Episode, key: PRNGKeyArray | None) -> Float[Array, ""]:
        """The loss of one episode. By default it is the mean over the targets."""
        adapt_key, predict_key = split_key(key, 2)
        state = self.adapt(episode.context, key=adapt_key)
        prediction = self.predict(state, episode.x_target, key=predict_key)
        labels = episode.labels(episode.y_target, episode.target_mask)
        losses = self.point_losses(prediction, *labels)
        return masked_mean(losses, episode.target_mask) + self.state_penalty(state)

    def point_losses(self, prediction: Any, *labels: Array) -> Float[Array, " points"]:
        return prediction.loss(*labels)

    def state_penalty(self, state: State) -> Float[Array, ""] | float:
        """The part of `task_loss` that depends on the adaptation alone."""
        return 0.0

    def penalty(self) -> Float[Array, ""] | float:
        """The part of the loss that depends on the weights alone."""
        return 0.0

    def fit_statistics(
        self, x: Float[np.ndarray, "rows inputs"], labels: Int[np.ndarray, " rows"]
    ) -> None:
        """Called once before a classifier is trained on features, with the training split."""

    def split_front(self) -> tuple[Front, "Model"]:
        """Returns any first layers that read each input alone, and a model of their results.

        Evaluation runs those layers once for each row, however many episodes hold it.
        """
        return [], self

    def join_outputs(self, predictions: Array, axis: int) -> Array:
        return jnp.diagonal(predictions, axis1=axis, axis2=-1)  # Each gives its own output.
