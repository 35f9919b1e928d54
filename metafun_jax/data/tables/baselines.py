"""Simple rules for regression on a table, to score beside the model."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from metafun_jax.core import Gaussian, masked_mean
from metafun_jax.core.episode import Episode
from metafun_jax.core.latest import last_point
from metafun_jax.data.baselines import Baseline, context_mean

_RIDGE_PENALTY = 1.0


def for_regression(
    x: Float[np.ndarray, "rows features"],
    y: Float[np.ndarray, "rows outputs"],
    task: Int[np.ndarray, " rows"],
) -> dict[str, Baseline]:
    """The context's mean, and a ridge fit to these rows: as it is, and with a task's offset."""
    x_mean, y_mean = x.mean(0, np.float64, keepdims=True), y.mean(0, np.float64, keepdims=True)
    centred = x - x_mean
    gram = centred.T @ centred + _RIDGE_PENALTY * np.eye(x.shape[1])
    weights = np.linalg.lstsq(gram, centred.T @ (y - y_mean), rcond=None)[0]
    prior_rows = _prior_rows(y - y_mean - centred @ weights, task)

    def linear(inputs: Array) -> Array:
        return (inputs - x_mean) @ weights + y_mean

    def with_offset(episode: Episode) -> Gaussian:
        count = episode.context_mask.sum()
        offset = masked_mean(episode.y_context - linear(episode.x_context), episode.context_mask)
        return Gaussian(linear(episode.x_target) + (offset * count / (count + prior_rows))[None])

    return {
        "context_mean": context_mean,
        "pooled_linear": lambda episode: Gaussian(linear(episode.x_target)),
        "linear_offset": with_offset,
    }


def for_forecasts(feature: int) -> dict[str, Baseline]:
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


def _prior_rows(residuals: np.ndarray, task: Int[np.ndarray, " rows"]) -> np.ndarray:
    """The variance within tasks over that between them: how many rows the prior is worth."""
    _, task, size = np.unique(task, return_inverse=True, return_counts=True)
    means = np.stack([np.bincount(task, column) / size for column in residuals.T], 1)
    within = ((residuals - means[task]) ** 2).sum(0) / max(len(task) - len(size), 1) + 1e-12
    return within / np.maximum(means.var(0) - within * np.mean(1 / size), 1e-12)
