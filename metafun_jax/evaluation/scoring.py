"""Scores of each of a fixed sequence of episodes."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from metafun_jax.core import Categorical, Prediction, masked_mean
from metafun_jax.core.episode import Episode
from metafun_jax.data.dataset import Dataset
from metafun_jax.data.feed import Feed, episode_shapes
from metafun_jax.data.samplers import HostSampler, RowSampler, Sampler
from metafun_jax.evaluation.rules import Ranking, rules_for
from metafun_jax.evaluation.sweep import EpisodeSweep, RowSweep
from metafun_jax.models.structure import Structure, Variables

# Each metric's value in each episode, in the model's units. "task" holds each episode's task.
# Where outputs have gaps, "known" holds the share of an episode's targets that have each output.
Scores = dict[str, np.ndarray]


class Scorer:
    """Scores a model on the first `episodes` of a split.

    With `history`, the scores have a second axis, for 0, 1, ..., T iterations. If the episodes hold
    more points than their pool has rows, the model's front reads each row once, for all of them.
    """

    def __init__(
        self,
        structure: Structure,
        sampler: Sampler | HostSampler,
        split: str,
        episodes: int,
        *,
        num_iters: int | None = None,
        history: bool = False,
    ):
        def encode(weights: Variables, x: Array) -> Array:
            for layer in structure(weights).split_front()[0]:
                x = layer(x)
            return x

        def score(weights: Variables, episode: Episode) -> dict[str, Array]:
            model, episode = structure(weights), episode.cleaned()
            if self._encoded is not None:
                _, model = model.split_front()
            state = model.adapt(episode.context, num_iters=num_iters, history=history)
            prediction = model.predict(state, episode.x_target)
            scores = jax.vmap(_score, (0, None)) if history else _score
            return scores(prediction, episode) | _task(episode)

        self.sweep = EpisodeSweep(score, sampler, split, episodes)
        self._encoded = None
        if (
            isinstance(sampler, RowSampler)
            and len(sampler.x) < episodes * self.sweep.points
            and structure(structure.shapes).split_front()[0]
        ):
            self._picker, self._encoded = sampler.picker, RowSweep(encode, sampler.x)
        else:
            self._feed = Feed(sampler, self.sweep.keys)

    def feed(self, weights: Variables) -> Feed:
        if self._encoded is None:
            return self._feed
        return Feed(RowSampler(self._picker, self._encoded(weights)), self.sweep.keys)

    def __call__(self, weights: Variables) -> Scores:
        """`weights` are replicated on the devices."""
        return _doubles(self.sweep(weights, self.feed(weights)))


def score_baselines(
    dataset: Dataset, sampler: Sampler | HostSampler, split: str, episodes: int
) -> dict[str, Scores]:
    """Scores each simple rule on the same episodes as a `Scorer`."""
    if not (rules := rules_for(dataset, episode_shapes(sampler))):
        return {}

    def score(_: Variables, episode: Episode) -> dict[str, dict[str, Array]]:
        episode, shown = episode.cleaned(), episode.by_point().cleaned()
        return {name: _score(rule(shown), episode) | _task(episode) for name, rule in rules.items()}

    sweep = EpisodeSweep(score, sampler, split, episodes)
    return _doubles(sweep({}, Feed(sampler, sweep.keys)))


def _score(prediction: Prediction, episode: Episode) -> dict[str, Array]:
    y, real = episode.y_target, episode.targets.point_mask
    known = episode.target_mask if episode.targets.has_output_mask else None
    if isinstance(prediction, Categorical):
        # argmax would turn a NaN into a guess.
        valid = jnp.isfinite(prediction.logits.sum(-1))
        scores = {"accuracy": jnp.where(valid, prediction.labels == y, jnp.nan)}
        if not isinstance(prediction, Ranking):
            errors = prediction.probs - jax.nn.one_hot(y, prediction.logits.shape[-1])
            scores |= {"log_loss": prediction.loss(y), "brier": jnp.sum(errors**2, -1) / 2}
    else:
        scores = {"squared_error": (prediction.mean - y) ** 2}
        if prediction.std is not None:
            scores["log_likelihood"] = prediction.log_prob(y, known)
            # Both ends count, so a calibrated discrete distribution covers 90% or more.
            inside = (prediction.quantile(0.05) <= y) & (y <= prediction.quantile(0.95))
            scores["coverage_90"] = inside.mean(-1, where=known)
        if known is not None:
            scores |= {
                "squared_error": jnp.where(known, scores["squared_error"], 0),
                "known": known,
            }
    return {name: masked_mean(values, real) for name, values in scores.items()}


def _task(episode: Episode) -> dict[str, Array]:
    return {} if episode.task is None else {"task": episode.task}


def _doubles(scores: PyTree) -> PyTree:
    return jax.tree.map(lambda values: values.astype(np.float64), scores)
