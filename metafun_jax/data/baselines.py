"""Simple rules to score beside a model, so that users see whether meta-learning helped."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from metafun_jax.core import Categorical, Gaussian, Prediction, masked_mean, squared_distances
from metafun_jax.core.context import class_means, zero_padding
from metafun_jax.core.episode import Episode

Baseline = Callable[[Episode], Prediction]


class Ranking(Categorical):
    """Scores that order the classes, but that stand for no probabilities."""


_RIDGE_PENALTY = 1.0  # In units of the context's mean squared norm.
_MEAN_ROWS = 20_000  # Enough to estimate the training mean.


def for_classes(x_train: Shaped[np.ndarray, "rows ..."], unit: bool) -> dict[str, Baseline]:
    """Nearest centroid and ridge, on features centred on the training mean.

    With `unit`, features before and after, and centroids, have length 1, as suits embeddings.
    """

    def normalized(x: Any) -> Any:
        return x / (((x**2).sum(-1, keepdims=True)) ** 0.5 + 1e-12) if unit else x

    def rows(x: Any) -> Any:
        return normalized(x.reshape(len(x), -1).astype(np.float32))

    mean = rows(x_train[:: len(x_train) // _MEAN_ROWS + 1]).mean(0, keepdims=True)

    def features(x: Array) -> Float[Array, "points width"]:
        return normalized(rows(x) - mean)

    def on_features(rule: Callable[[Array, Array, Array], Array]) -> Baseline:
        def baseline(episode: Episode) -> Categorical:
            y = episode.context.one_hot()
            context = zero_padding(features(episode.x_context), episode.context_mask)
            scores = rule(context, y, features(episode.x_target))
            return Ranking.masked(scores, y.any(0))

        return baseline

    def nearest_centroid(x: Array, y: Array, targets: Array) -> Array:
        return -squared_distances(targets, normalized(class_means(x, y)))

    return {"nearest_centroid": on_features(nearest_centroid), "ridge": on_features(_ridge)}


def base_rate(episode: Episode) -> Categorical:
    """The context's class frequencies, with half a row added to each so that none is 0."""
    assert episode.class_mask is not None
    logits = jnp.log(episode.context.one_hot().sum(0) + 0.5)
    return Categorical.masked(jnp.tile(logits, (len(episode.y_target), 1)), episode.class_mask)


def context_mean(episode: Episode) -> Gaussian:
    mean = masked_mean(episode.y_context, episode.context_mask)
    return Gaussian(jnp.broadcast_to(mean, episode.y_target.shape))


def exact_posterior(episode: Episode) -> Gaussian:
    assert episode.posterior is not None
    return episode.posterior


def _ridge(
    x: Float[Array, "context d"], y: Float[Array, "context ways"], targets: Float[Array, "n d"]
) -> Float[Array, "n ways"]:
    penalty = _RIDGE_PENALTY * jnp.sum(x**2) / y.sum() + 1e-12
    return targets @ (x.T @ jnp.linalg.solve(x @ x.T + penalty * jnp.eye(len(x)), y))
