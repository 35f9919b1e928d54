"""Simple rules to score beside a model, so that users see whether meta-learning helped."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from metafun_jax.core import Categorical, Gaussian, Prediction, masked_mean, squared_distances
from metafun_jax.core.context import class_means, zero_padding
from metafun_jax.core.episode import Episode
from metafun_jax.core.latest import last_point
from metafun_jax.data.dataset import Dataset
from metafun_jax.data.tables.forecast import Forecast
from metafun_jax.evaluation.mixed_model import MixedModelRule

Rule = Callable[[Episode], Prediction]  # Masks are of whole points, and a gap in `y` is NaN.


class Ranking(Categorical):
    """Scores that order the classes, but that stand for no probabilities."""


_RIDGE_PENALTY = 1.0  # For classes, it is in units of the context's mean squared norm.
_MEAN_ROWS = 20_000  # Enough to estimate the training mean.


def rules_for(dataset: Dataset, example: Episode) -> dict[str, Rule]:
    """The rules that suit the data, by name. Those that learn do so from its training rows."""
    spec = dataset.spec
    if dataset.rows is None:
        return {} if example.posterior is None else {"exact_posterior": exact_posterior}
    x, y, group, _ = dataset.rows.training()
    if spec.task == "classification":
        rules = for_classes(x, unit=spec.x_scaling is None)
        return rules if spec.shared_classes is None else {"base_rate": base_rate, **rules}
    y = spec.scaled_outputs(y)
    rules = for_regression(x, y, group)
    rules["mixed_model"] = MixedModelRule(x, y, group, density=not spec.raw_likelihood)
    forecast = Forecast.of(spec)
    return rules | for_forecasts(forecast.feature) if forecast else rules


def for_classes(x_train: Shaped[np.ndarray, "rows ..."], unit: bool) -> dict[str, Rule]:
    """Nearest centroid and ridge, on features centred on the training mean.

    With `unit`, as suits embeddings, features get length 1 before and after they are centred,
    and so do the centroids.
    """

    def normalized(x: Any) -> Any:
        return x / (((x**2).sum(-1, keepdims=True)) ** 0.5 + 1e-12) if unit else x

    def rows(x: Any) -> Any:
        return normalized(x.reshape(len(x), -1).astype(np.float32))

    mean = rows(x_train[:: len(x_train) // _MEAN_ROWS + 1]).mean(0, keepdims=True)

    def features(x: Array) -> Float[Array, "points width"]:
        return normalized(rows(x) - mean)

    def on_features(rule: Callable[[Array, Array, Array], Array]) -> Rule:
        def predict(episode: Episode) -> Categorical:
            y = episode.context.one_hot()
            context = zero_padding(features(episode.x_context), episode.context_mask)
            scores = rule(context, y, features(episode.x_target))
            return Ranking.masked(scores, y.any(0))

        return predict

    def nearest_centroid(x: Array, y: Array, targets: Array) -> Array:
        return -squared_distances(targets, normalized(class_means(x, y)))

    return {"nearest_centroid": on_features(nearest_centroid), "ridge": on_features(_ridge)}


def base_rate(episode: Episode) -> Categorical:
    """The context's class frequencies, with half a row added to each so that none is 0."""
    assert episode.class_mask is not None
    logits = jnp.log(episode.context.one_hot().sum(0) + 0.5)
    return Categorical.masked(jnp.tile(logits, (len(episode.y_target), 1)), episode.class_mask)


def exact_posterior(episode: Episode) -> Prediction:
    assert episode.posterior is not None
    return episode.posterior


def for_regression(
    x: Float[np.ndarray, "rows features"],
    y: Float[np.ndarray, "rows outputs"],
    task: Int[np.ndarray, " rows"],
) -> dict[str, Rule]:
    """The context's mean, and a ridge fit to these rows: as it is, and with a task's offset."""
    if (known := ~np.isnan(y)).all():
        fits = [_pooled_fit(x, y, task)]
    else:  # Each output is fitted to the rows that have it.
        fits = [_pooled_fit(x[own], y[own, i, None], task[own]) for i, own in enumerate(known.T)]
    prior_rows = np.concatenate([rows for _, rows in fits])

    def linear(inputs: Array) -> Array:
        return jnp.concatenate([predict(inputs) for predict, _ in fits], -1)

    def context_mean(episode: Episode) -> Gaussian:
        mean, _ = _known_mean(episode.y_context, episode)
        return Gaussian(jnp.broadcast_to(mean, episode.y_target.shape))

    def with_offset(episode: Episode) -> Gaussian:
        offset, count = _known_mean(episode.y_context - linear(episode.x_context), episode)
        return Gaussian(linear(episode.x_target) + (offset * count / (count + prior_rows))[None])

    return {
        "context_mean": context_mean,
        "pooled_linear": lambda episode: Gaussian(linear(episode.x_target)),
        "linear_offset": with_offset,
    }


def for_forecasts(feature: int) -> dict[str, Rule]:
    """The last value, and the same continued at the context's least-squares slope."""

    def latest(episode: Episode) -> tuple[Array, Array]:
        return last_point(episode.x_context[:, feature], episode.y_context, episode.context_mask)

    def last_value(episode: Episode) -> Gaussian:
        return Gaussian(jnp.broadcast_to(latest(episode)[1], episode.y_target.shape))

    def linear_trend(episode: Episode) -> Gaussian:
        (now, level), mask = latest(episode), episode.context_mask
        time = episode.x_context[:, feature] - now
        time = (time - masked_mean(time, mask))[:, None]
        rise = masked_mean(time * (episode.y_context - level[None]), mask)
        slope = rise / jnp.maximum(masked_mean(time**2, mask), 1e-12)
        return Gaussian(level[None] + (episode.x_target[:, feature, None] - now) * slope[None])

    return {"last_value": last_value, "linear_trend": linear_trend}


def _pooled_fit(
    x: Float[np.ndarray, "rows features"],
    y: Float[np.ndarray, "rows outputs"],
    task: Int[np.ndarray, " rows"],
) -> tuple[Callable[[Array], Array], Float[np.ndarray, " outputs"]]:
    """A ridge regression on all tasks together, and the `_prior_rows` of what it leaves."""
    x_mean, y_mean = x.mean(0, np.float64, keepdims=True), y.mean(0, np.float64, keepdims=True)
    centred = x - x_mean
    gram = centred.T @ centred + _RIDGE_PENALTY * np.eye(x.shape[1])
    weights = np.linalg.lstsq(gram, centred.T @ (y - y_mean), rcond=None)[0]
    prior_rows = _prior_rows(y - y_mean - centred @ weights, task)
    return lambda inputs: (inputs - x_mean) @ weights + y_mean, prior_rows


def _known_mean(
    values: Float[Array, "context outputs"], episode: Episode
) -> tuple[Float[Array, " outputs"], Int[Array, " outputs"]]:
    """Each column's mean over the context points that have that output, and their number."""
    known = episode.context_mask[:, None] & ~jnp.isnan(episode.y_context)
    return zero_padding(values, known).sum(0) / jnp.maximum(known.sum(0), 1), known.sum(0)


def _prior_rows(residuals: np.ndarray, task: Int[np.ndarray, " rows"]) -> np.ndarray:
    """The variance within tasks over that between them: how many rows the prior is worth."""
    _, task, size = np.unique(task, return_inverse=True, return_counts=True)
    means = np.stack([np.bincount(task, column) / size for column in residuals.T], 1)
    within = ((residuals - means[task]) ** 2).sum(0) / max(len(task) - len(size), 1) + 1e-12
    return within / np.maximum(means.var(0) - within * np.mean(1 / size), 1e-12)


def _ridge(
    x: Float[Array, "context d"], y: Float[Array, "context ways"], targets: Float[Array, "n d"]
) -> Float[Array, "n ways"]:
    penalty = _RIDGE_PENALTY * jnp.sum(x**2) / y.sum() + 1e-12
    return targets @ (x.T @ jnp.linalg.solve(x @ x.T + penalty * jnp.eye(len(x)), y))
