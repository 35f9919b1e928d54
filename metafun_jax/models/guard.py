"""Keeps a regressor from being confidently wrong about a task unlike those it was trained on."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from metafun_jax.core import Context, Distribution, Gaussian, masked_mean
from metafun_jax.core.committee import Committee
from metafun_jax.core.context import without_copies
from metafun_jax.core.cross_validation import cross_validate
from metafun_jax.core.episode import Episode
from metafun_jax.core.likelihoods import StudentT
from metafun_jax.core.unfamiliar import Fallback, Hypothesis
from metafun_jax.layers.process import known_outputs
from metafun_jax.models.base import Model
from metafun_jax.models.process import process_of
from metafun_jax.models.wrappers import Wrapper

_BENEFIT = 8.0  # The evidence against the model, in nats, at which it and the fallback are level.
_FADE = 4.0  # The nats over which one gives way to the other.
_DOUBT = 10.0  # With this many training tasks, the variance is doubled.
_USUAL_SQUARE = 8.0  # Familiar tasks seldom have standardised outputs with a greater mean square.


class GuardMemory(NamedTuple):
    inner: PyTree
    fallback: Fallback
    trust: Float[Array, "*batch outputs"]  # The model's share of each prediction.
    widening: Float[Array, "*batch outputs"]  # The factor on the model's std.


class Guarded(Wrapper):
    """Checks a regressor against each context, and falls back on a process that fits it better.

    It has no weights, and is not trained.

    Args:
      inner: a model of standardised outputs, which predicts a `Gaussian` or a `StudentT`.
      tasks: how many it was trained on. Few make it too sure of itself, so its spread is widened.
      keeps_copies: whether equal rows are separate observations. Otherwise they count once.
      only_watches: whether to reach a verdict, but leave the model's prediction as it is.
    """

    def __init__(
        self,
        inner: Model,
        tasks: float = math.inf,
        keeps_copies: bool = False,
        only_watches: bool = False,
    ):
        super().__init__(inner)
        self.tasks, self.keeps_copies, self.only_watches = tasks, keeps_copies, only_watches

    def adapt_task(
        self, context: Context, num_iters: int, history: bool, key: PRNGKeyArray | None
    ) -> tuple[GuardMemory, PyTree]:
        def adapt(context: Context) -> tuple[PyTree, PyTree]:
            return self.inner.adapt_task(context, num_iters, history, key)

        def predict(learned: tuple[PyTree, PyTree], x: Array) -> Distribution:
            last = jax.tree.map(lambda each: each[-1], learned[1]) if history else learned[1]
            return self.inner.predict_task(learned[0], last, x, key)

        if not (self.keeps_copies or self.only_watches):
            rows = jnp.concatenate([context.x, context.y], -1)
            context = context._replace(mask=without_copies(rows, context.mask)).cleaned()
        (y, known), process = known_outputs(context), process_of(self.inner)
        if process:
            (memory, adapted), committees = adapt(context), process.condition(context)
            errors, tested = jax.vmap(Committee.surprises)(committees), known
        else:
            (memory, adapted), trial = cross_validate(adapt, predict, context)
            errors, tested = trial.held_out()
        distance = jnp.maximum(jax.vmap(masked_mean)(y**2, known) - _USUAL_SQUARE, 0)

        def review() -> tuple[Fallback, Array]:
            own = process(context.x) if process else None
            fallback = jax.vmap(Fallback.of, (0, None, 0, 0))(own, context.x, y, known)
            if process:
                against = fallback.evidence - jax.vmap(Committee.evidence)(committees)
            else:
                # The model has not set aside the wild points that the fallback has.
                wild = known.sum(-1) - fallback.committee.members.mask.sum((1, 2))
                against = trial.evidence_for(fallback.hypothesis, context) + distance
                against = jnp.where(wild > 0, jnp.inf, against)
            doubt = jnp.clip(0.5 + (against - _BENEFIT) / _FADE, 0, 1)
            return fallback, jnp.where(known.any(-1), jnp.nan_to_num(doubt, nan=1), 0)

        # Most tasks are plainly familiar, and are spared the search for a better explanation.
        suspect = ~jax.vmap(_plausible)(errors, tested) | (distance > 0)
        fallback, doubt = _only_if(suspect.any(), review)
        # The more points a task has, the less the prediction rests on the training tasks.
        widening = jnp.sqrt(1 + _DOUBT / self.tasks / (1 + known.sum(-1) / 32))
        return GuardMemory(memory, fallback, 1 - suspect * doubt, widening), adapted

    def predict_task(
        self, memory: GuardMemory, adapted: PyTree, x: Array, key: PRNGKeyArray | None
    ) -> Distribution:
        prediction = self.inner.predict_task(memory.inner, adapted, x, key)
        if self.only_watches:
            return prediction
        prediction, process = _widened(prediction, memory.widening[None]), process_of(self.inner)

        def blended() -> Distribution:
            predict = jax.vmap(Hypothesis.predict, (0, 0, 0, None), out_axes=1)
            hypothesis, committee, _ = memory.fallback
            own = process(x) if process else None
            other = StudentT.of_scale(*predict(hypothesis, committee, own, x))
            alike = other if isinstance(prediction, StudentT) else Gaussian(*other)
            return _blend(prediction, alike, memory.trust[None])

        return jax.lax.cond((memory.trust < 1).any(), blended, lambda: prediction)

    def losses(self, episodes: Episode, key: PRNGKeyArray | None) -> Float[Array, "*batch"]:
        return self.inner.losses(episodes, key)


def trusted(memory: PyTree) -> Bool[Array, "*batch outputs"]:
    """The verdict on each task, from the memory of a model with a guard anywhere inside."""
    parts = jax.tree.leaves(memory, is_leaf=lambda part: isinstance(part, GuardMemory))
    return next(part.trust > 0.5 for part in parts if isinstance(part, GuardMemory))


def _plausible(errors: Float[Array, " points"], mask: Bool[Array, " points"]) -> Bool[Array, ""]:
    """Whether these could be standard errors: neither far too large nor far too small."""
    size = jnp.sqrt(masked_mean(errors**2, mask))
    return (size > 0.2) & (size < 1.5) & (jnp.abs(errors) < 6).all(where=mask)


def _only_if(condition: Array, compute: Callable[[], PyTree]) -> PyTree:
    """`compute()`, or else zeros of its shape."""
    compute = jax.jit(compute)  # So it is traced only once.
    zeros = jax.tree.map(jnp.zeros_like, compute.eval_shape())
    return jax.lax.cond(condition, compute, lambda: zeros)


def _blend(first: Distribution, second: Distribution, share: Array) -> Distribution:
    """`share` of the first and the rest of the second, widened by how far they disagree."""

    def mixed(own: Array, other: Array) -> Array:
        return jnp.where(share == 1, own, other + share * jnp.where(share > 0, own - other, 0))

    blend = jax.tree.map(mixed, first, second)
    gap = jnp.where((share > 0) & (share < 1), first.mean - second.mean, 0)
    return _widened(blend, jnp.sqrt(1 + share * (1 - share) * (gap / blend.std) ** 2))


def _widened(prediction: Distribution, factor: Array) -> Distribution:
    return dataclasses.replace(prediction, std=factor * prediction.std)
