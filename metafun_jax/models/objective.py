"""The anytime objective, which trains every iteration and not only the last."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from metafun_jax.core.checks import valid_labels
from metafun_jax.core.episode import Episode
from metafun_jax.errors import MetaFunError
from metafun_jax.layers.learner import Iterative, Learner, map_tasks
from metafun_jax.layers.mlp import split_key

PointLoss = Callable[..., Float[Array, " points"]]


def own_loss(prediction: Any, *labels: Array) -> Float[Array, " points"]:
    return prediction.loss(*labels)


@dataclasses.dataclass(frozen=True)
class Objective:
    """The loss sum_t w_t loss(prediction after t iterations), for MetaFun or its encoder.

    Attributes:
      anytime: whether w is 3/4 on the last iteration and the rest in proportion to t, or all on
        the last.
      warm_starts: with `anytime`, the share of steps that begin after 1 to 2T extra iterations.
      context_loss: whether to add the loss on the context to that on the targets.
    """

    anytime: bool = True
    warm_starts: float = 0.0
    context_loss: bool = False

    def __call__(
        self,
        learner: Iterative,
        episodes: Episode,
        loss: PointLoss = own_loss,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, ""]:
        """Returns the mean loss of a batch of episodes.

        Args:
          learner: a `FunctionalEncoder`, a `MetaFunRegressor` or a `MetaFunClassifier`.
          episodes: with any batch axes.
          loss: from one task's prediction and its y to a loss at each point. With masks for each
            output, it also gets a (points, outputs) mask of the cells to count.
          key: turns on training noise and warm starts. Only two iterations are then decoded.
        """
        return mean_loss(lambda each: self.losses(learner, each, loss, key), learner, episodes)

    def losses(
        self, learner: Iterative, episodes: Episode, loss: PointLoss, key: PRNGKeyArray | None
    ) -> Float[Array, "*batch"]:
        """The loss of each of some episodes whose padding is zero."""
        if type(learner).adapt_task is not Iterative.adapt_task:
            raise MetaFunError("the objective would skip your adapt_task; override prepare instead")
        # The whole batch shares its warm start and its iterations, which makes both cheap.
        count, (noise_key, _, iteration_key) = learner.num_iters, _keys(key)
        loop = learner.loop(count, inline=True)._replace(warm_start=self.warm_start(count, key))

        def task_loss(episode: Episode, key: PRNGKeyArray | None) -> Array:
            adapt_key, predict_key = split_key(key, 2)
            memory, iterate = learner.prepare(episode.context, adapt_key)
            totals = iterate(count, history=self.anytime, loop=loop)
            x, y, shares = self._scored_points(episode)

            def loss_after(total: Array) -> Array:
                prediction = learner.predict_task(memory, total, x, predict_key)
                losses = loss(prediction, *episode.labels(y, shares > 0))
                if losses.shape != shares.shape:
                    raise MetaFunError(f"loss gave {losses.shape}, not one number for each point")
                return jnp.sum(shares * losses)

            if not self.anytime:
                return loss_after(totals)
            iterations, weights = sample_iterations(count, iteration_key)
            return jnp.sum(weights * jax.vmap(loss_after)(totals[iterations]))

        return map_tasks(task_loss, episodes.batch, episodes, noise_key)

    def warm_start(self, num_iters: int, key: PRNGKeyArray | None) -> Int[Array, ""] | None:
        """The extra iterations that the loss with this key begins with, if it ever has any."""
        _, key, _ = _keys(key)
        if key is None or not self.warm_starts or not self.anytime:
            return None
        draw = jax.random.uniform(key) / self.warm_starts
        return jnp.where(draw < 1, 1 + (2 * num_iters * draw).astype(int), 0)

    def _scored_points(self, episode: Episode) -> tuple[Array, Array, Float[Array, " points"]]:
        """Returns x, y and each point's share of the loss, so that one pass decodes them all."""
        sets = [(episode.x_target, episode.y_target, episode.target_mask)]
        if self.context_loss:
            sets.append((episode.x_context, episode.y_context, episode.context_mask))
        weighted = [(x, y, mask / jnp.maximum(mask.sum(), 1)) for x, y, mask in sets]
        x, y, shares = map(jnp.concatenate, zip(*weighted, strict=True))
        if episode.max_points is None or episode.max_points >= len(x):
            return x, y, shares
        shares, real = jax.lax.top_k(shares, int(episode.max_points))  # This skips the padding.
        return x[real], y[real], shares


def _keys(key: PRNGKeyArray | None) -> list[PRNGKeyArray | None]:
    """Keys for the noise, the warm start and the choice of iterations."""
    noise_key, shared_key = split_key(key, 2)
    return [noise_key, *split_key(shared_key, 2)]


def anytime_weights(num_iters: int) -> Float[np.ndarray, " iterations"]:
    """Weights of the losses after iterations 1..T."""
    earlier = np.arange(1, num_iters)
    return np.append(0.25 * earlier / earlier.sum(), 0.75) if num_iters > 1 else np.ones(1)


def sample_iterations(
    num_iters: int, key: PRNGKeyArray | None
) -> tuple[Int[Array, " chosen"], Float[Array, " chosen"]]:
    """Iterations to decode, and their weights. With a key, the last and one other, with no bias."""
    weights = anytime_weights(num_iters)
    if key is None or num_iters <= 2:
        return jnp.arange(1, num_iters + 1), jnp.asarray(weights)
    earlier = 1 + jax.random.categorical(key, jnp.log(weights[:-1]))
    return jnp.array([earlier, num_iters]), jnp.array([1 - weights[-1], weights[-1]])


def mean_loss(
    losses: Callable[[Episode], Array],
    learner: Learner,
    episodes: Episode,
    episode_mask: Bool[Array, "*batch"] | None = None,
) -> Float[Array, ""]:
    """Checks and cleans a user's episodes, and returns the mean of their `losses`."""
    episodes = episodes.completed()
    sides = {"context": episodes.context, "target": episodes.targets}
    for side, points in sides.items():
        points.check(side, learner.input_width, learner.output_width)
    by_output = episodes.has_output_mask and not learner.reads_gaps
    episodes = (episodes.by_output() if by_output else episodes.by_point()).cleaned()
    valid: Any = True
    if episodes.class_mask is not None:
        for name, y in (("y_context", episodes.y_context), ("y_target", episodes.y_target)):
            valid &= valid_labels(y, episodes.class_mask.shape[-1], name).all(-1)
    values = losses(episodes)
    if values.shape != episodes.batch:
        raise MetaFunError("task_loss must return one number for an episode")
    values = values.mean(-1) if by_output else jnp.where(valid, values, jnp.nan)
    return values.mean(where=episode_mask)
