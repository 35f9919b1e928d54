"""Keeps a regressor from being confidently wrong about a task unlike those it was trained on."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from metafun_jax.core import Context, Distribution, Gaussian, masked_mean
from metafun_jax.core.episode import Episode
from metafun_jax.core.likelihoods import StudentT
from metafun_jax.core.unfamiliar import Fallback, judge, without_copies
from metafun_jax.layers.process import known_outputs
from metafun_jax.models.base import Model
from metafun_jax.models.process import process_of
from metafun_jax.models.wrappers import Wrapper
from metafun_jax.knobs import k

_DOUBT = 10.0  # With this many training tasks, the variance is doubled.
_BENEFIT = 8.0  # The evidence against the model, in nats, at which it and the fallback are level.
_FADE = 4.0  # The nats over which one gives way to the other.


class GuardMemory(NamedTuple):
    inner: PyTree
    fallback: Fallback
    trust: Float[Array, "*batch outputs"]  # The model's share of each prediction.
    widening: Float[Array, "*batch outputs"]
    familiar: Bool[Array, "*batch"]  # Whether it is trusted, on every point of the context.


class Guarded(Wrapper):
    """Checks a regressor against each context, and falls back on a process that fits it better.

    Copied rows count once, and wild values are set aside. It has no weights, and no part in training.

    Args:
      inner: a model that predicts a `Gaussian` or a `StudentT`.
      tasks: how many it was trained on. Few make it too sure of itself, so its spread is widened.
      keeps_copies: whether equal rows are separate observations.
      only_watches: whether to reach a verdict, but leave the model's prediction as it is.
    """

    def __init__(self, inner: Model, tasks: float = math.inf, keeps_copies: bool = False, only_watches: bool = False):
        super().__init__(inner)
        self.tasks, self.keeps_copies, self.only_watches = tasks, keeps_copies, only_watches

    def adapt_task(
        self, context: Context, num_iters: int, history: bool, key: PRNGKeyArray | None
    ) -> tuple[GuardMemory, PyTree]:
        given, x, process = context, context.x, process_of(self.inner)
        if not self.keeps_copies:
            distinct = without_copies(jnp.concatenate([x, context.y], -1), context.mask)
            context = context._replace(mask=distinct)
        y, known = known_outputs(context)
        own = process and process(x)
        fallback = jax.vmap(Fallback.of, (0, None, 0, 0))(own, x, y, known)
        verdict = jax.vmap(judge)(own, y, known, process.df()) if process else fallback.verdict

        y = jnp.where(verdict.kept, y, jnp.nan).T if self.reads_gaps else context.y
        shown = given if self.only_watches else Context(x, y, verdict.kept.any(0)).cleaned()
        memory, adapted = self.inner.adapt_task(shown, num_iters, history, key)
        if process:
            against = fallback.verdict.evidence - verdict.evidence
        else:
            last = jax.tree.map(lambda each: each[-1], adapted) if history else adapted
            against = _misfit(self.inner.predict_task(memory, last, x, key), shown)
        trust = jnp.nan_to_num(jnp.clip(0.5 + (_BENEFIT - against) / _FADE, 0, 1))
        trust = jnp.where(known.any(-1), trust, 1)
        familiar = (trust > 0.5).all() & (verdict.kept == known).all()
        # The more points a task has, the less the prediction rests on the training tasks.
        widening = jnp.sqrt(1 + _DOUBT / self.tasks / (1 + known.sum(-1) / 32))
        return GuardMemory(memory, fallback, trust, widening, familiar), adapted

    def predict_task(
        self, memory: GuardMemory, adapted: PyTree, x: Array, key: PRNGKeyArray | None
    ) -> Distribution:
        prediction = self.inner.predict_task(memory.inner, adapted, x, key)
        if self.only_watches:
            return prediction
        process = process_of(self.inner)
        predict = jax.vmap(Fallback.predict, (0, 0, None), out_axes=1)
        fallback = StudentT.of_scale(*predict(memory.fallback, process and process(x), x))
        other = fallback if isinstance(prediction, StudentT) else Gaussian(*fallback)
        return _blend(_widened(prediction, memory.widening[None]), other, memory.trust[None])

    def losses(self, episodes: Episode, key: PRNGKeyArray | None) -> Float[Array, "*batch"]:
        return self.inner.losses(episodes, key)


def familiar(memory: PyTree) -> Bool[Array, "*batch"]:
    """The verdict on each task, from the memory of a model with a guard anywhere inside."""
    parts = jax.tree.leaves(memory, is_leaf=lambda part: isinstance(part, GuardMemory))
    return next(part.familiar for part in parts if isinstance(part, GuardMemory))


def _misfit(prediction: Distribution, context: Context) -> Float[Array, " outputs"]:
    """The evidence against a model with no process: it cannot reproduce the context it has seen."""
    errors = (context.y - prediction.mean) / prediction.std
    surprise = masked_mean(jnp.log1p(errors**2) - k("tol", 1.0), context.mask)
    return surprise * jnp.minimum(context.mask.sum(), 32)


def _blend(first: Distribution, second: Distribution, share: Array) -> Distribution:
    """`share` of the first and the rest of the second, widened by how far they disagree."""

    def mixed(own: Array, other: Array) -> Array:
        return jnp.where(share == 1, own, other + share * jnp.where(share > 0, own - other, 0))

    blend: Any = jax.tree.map(mixed, first, second)
    split = (share > 0) & (share < 1)
    gap = jnp.where(split, first.mean - second.mean, 0)
    return _widened(blend, jnp.sqrt(1 + share * (1 - share) * (gap / blend.std) ** 2))


def _widened(prediction: Distribution, factor: Array) -> Distribution:
    return dataclasses.replace(prediction, std=factor * prediction.std)
