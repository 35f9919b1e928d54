"""Scores of each of a fixed sequence of episodes."""

import math
import statistics
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from metafun_jax.core import Categorical, Prediction, masked_mean
from metafun_jax.data.baselines import Baseline
from metafun_jax.data.episode import Episode
from metafun_jax.data.samplers import HostSampler, Sampler
from metafun_jax.models.weights import Structure, Weights
from metafun_jax.training import sharding
from metafun_jax.training.feed import Feed, episode_keys, episode_shapes

# Metric -> its value in each episode, in standardised units. "task" says whose episode it was.
Scores = dict[str, np.ndarray]
MODEL = "model"

# The same for every run, whatever its seed, so that all are scored on the same episodes.
_SPLIT_SEEDS = {"train": 9001, "val": 9002, "test": 9003, "all": 9004}
_Z90 = statistics.NormalDist().inv_cdf(0.95)


class Scorer:
    """Scores a model, under the name MODEL, and any baselines on the first `episodes` of a split.

    With `history`, the model's scores have a second axis, for 0, 1, ..., T iterations.
    """

    def __init__(
        self,
        structure: Structure,
        sampler: Sampler | HostSampler,
        split: str,
        episodes: int,
        *,
        baselines: Mapping[str, Baseline] | None = None,
        num_iters: int | None = None,
        history: bool = False,
    ):
        self.episodes = episodes
        self.batch_size = size = _batch_size(episode_shapes(sampler), episodes)
        seed = _SPLIT_SEEDS[split]
        self.feed = Feed(sampler, lambda i: episode_keys(jax.random.key(seed), i * size, size))

        def score_one(weights: Weights, episode: Episode) -> dict[str, dict[str, Array]]:
            model, episode = structure(weights), episode.cleaned()
            state = model.adapt(episode.context, num_iters=num_iters, history=history)
            score: Callable = _score
            if history:
                score = jax.vmap(_score, (0, None))
            scores = {
                name: _score(rule(episode), episode) for name, rule in (baselines or {}).items()
            }
            scores[MODEL] = score(model.predict(state, episode.x_target), episode)
            task = {} if episode.task is None else {"task": episode.task}
            return {name: metrics | task for name, metrics in scores.items()}

        def score_batch(weights: Weights, item: Sampler | Episode, index: Array) -> dict:
            return jax.vmap(score_one, (None, 0))(weights, self.feed.episodes(item, index))

        self.score_batch = jax.jit(score_batch, out_shardings=sharding.replicated())

    def __call__(self, weights: Weights) -> dict[str, Scores]:
        """`weights` are replicated on the devices."""
        indices = range(math.ceil(self.episodes / self.batch_size))
        batches = [
            self.score_batch(weights, item, np.int32(index))
            for index, item in zip(indices, self.feed.inputs(indices), strict=True)
        ]
        return jax.tree.map(
            lambda *parts: np.concatenate(parts)[: self.episodes].astype(np.float64),
            *jax.device_get(batches),
        )


def _score(prediction: Prediction, episode: Episode) -> dict[str, Array]:
    y = episode.y_target
    if isinstance(prediction, Categorical):
        # argmax would turn a NaN into a guess.
        valid = jnp.isfinite(prediction.logits.sum(-1))
        scores = {"accuracy": jnp.where(valid, prediction.labels == y, jnp.nan)}
    else:
        scores = {"squared_error": (prediction.mean - y) ** 2}
        if prediction.std is not None:
            scores["log_likelihood"] = prediction.log_prob(y)
            scores["coverage_90"] = jnp.mean(
                jnp.abs(prediction.mean - y) <= _Z90 * prediction.std, -1
            )
    return {name: masked_mean(values, episode.target_mask) for name, values in scores.items()}


def _batch_size(shapes: Episode, episodes: int) -> int:
    """Enough points to keep each device busy: on a CPU, few enough to stay near its cache."""
    points = shapes.context_mask.size + shapes.target_mask.size
    budget = 4096 if jax.default_backend() == "cpu" else 65_536
    if shapes.x_context.ndim > 3:  # Images.
        budget //= 16
    per_device = max(budget // points, 1)
    return sharding.padded_size(min(per_device * jax.device_count(), episodes))
