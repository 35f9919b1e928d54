"""Probabilities for classes that come at their natural frequencies."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from metafun_jax.core import Categorical, Context, zero_padding
from metafun_jax.core.episode import Episode
from metafun_jax.models.base import Model
from metafun_jax.models.wrappers import Wrapper, own_key

_OFFSET_STEPS = 8


class _Memory(NamedTuple):
    inner: PyTree
    counts: Float[Array, " ways"]  # Of each class, in the context.
    class_mask: Bool[Array, " ways"]


class WithFrequencies(Wrapper):
    """Takes the context for a random sample of its task. The model inside takes classes as even.

    Logits are a blend of the inner model's and of a logistic regression that all tasks share. The
    more examples the rarer classes have, the more the first counts. Each class then gets an
    offset, so that its probabilities at the context's points add up to about its count there.

    The first classes are those that tasks share, and `shares` are their frequencies in training.
    """

    def __init__(self, inner: Model, x_dim: int, shares: Sequence[float]):
        super().__init__(inner)
        self.shared = len(shares)
        # The last column serves every class that is not shared.
        self.slopes = nnx.Param(jnp.zeros((x_dim, self.shared + 1)))
        self.intercepts = nnx.Param(jnp.log(jnp.array([*shares, 1 / (self.shared + 1)])))
        # How many examples the shared rates are worth, and how many earn half of the full trust.
        self.log_prior_count = nnx.Param(jnp.zeros(()))
        self.log_half_count = nnx.Param(jnp.ones(()))
        # At full trust: the weight of the inner logits, and what the shared slopes lose of theirs.
        self.gains = nnx.Param(jnp.array([1.0, 0.5]))

    def fit_statistics(self, x: np.ndarray, labels: np.ndarray) -> None:
        self.inner.fit_statistics(x, labels)

    def adapt_task(
        self, context: Context, num_iters: int, history: bool, key: PRNGKeyArray | None
    ) -> tuple[PyTree, PyTree]:
        assert context.class_mask is not None
        counts, prior = context.one_hot().sum(0), jnp.exp(self.log_prior_count[...])
        inner, adapted = self.inner.adapt_task(
            context._replace(class_mask=counts > 0), num_iters, history, key
        )
        memory = _Memory(inner, counts, context.class_mask)

        def fit_offsets(adapted: PyTree) -> Float[Array, " ways"]:
            logits, offsets = self._blend(memory, adapted, context.x, None), jnp.zeros_like(counts)
            for _ in range(_OFFSET_STEPS):  # Towards the likeliest rates under a gamma prior.
                expected = zero_padding(jax.nn.softmax(logits + offsets[None]), context.mask).sum(0)
                offsets += jnp.log((counts + prior) / (expected + prior * jnp.exp(offsets)))
            return offsets

        return memory, (adapted, (jax.vmap(fit_offsets) if history else fit_offsets)(adapted))

    def predict_task(
        self, memory: _Memory, adapted: PyTree, x: Array, key: PRNGKeyArray | None
    ) -> Categorical:
        adapted, offsets = adapted
        logits = self._blend(memory, adapted, x, key) + offsets[None]
        return Categorical.masked(logits, memory.class_mask)

    def losses(self, episodes: Episode, key: PRNGKeyArray | None) -> Float[Array, "*batch"]:
        """The blend's loss, plus the inner model's own on as many targets of each class."""
        present = episodes.context.one_hot().any(-2)
        y = episodes.targets.one_hot() * present[..., None, :]
        rank, counts = jnp.sum(jnp.cumsum(y, -2) * y, -1), y.sum(-2)
        fewest = jnp.min(counts, -1, where=counts > 0, initial=y.shape[-2], keepdims=True)
        even = episodes._replace(class_mask=present, target_mask=(rank > 0) & (rank <= fewest))
        return super().losses(episodes, own_key(key)) + self.inner.losses(even.cleaned(), key)

    def _blend(
        self, memory: _Memory, adapted: PyTree, x: Array, key: PRNGKeyArray | None
    ) -> Float[Array, "points ways"]:
        inner, counts, class_mask = memory
        present, number = counts > 0, jnp.arange(class_mask.shape[0])
        # The log of how much likelier x is in a class than in an even mix of the classes.
        even = jax.nn.log_softmax(self.inner.predict_task(inner, adapted, x, key).logits)
        evidence = jnp.where(present[None], even + jnp.log(jnp.maximum(present.sum(), 1)), 0)

        # This is about twice the number of examples outside the largest class.
        examples = jnp.sum(counts * (1 - counts / jnp.maximum(counts.sum(), 1)))
        trust = examples / (examples + jnp.exp(self.log_half_count[...]))
        gain, fading = trust * self.gains[...]
        if self.shared:  # Of wholly new classes, the other tasks say nothing.
            gain = jnp.where(jnp.any(class_mask & (number < self.shared)), gain, 1)
        slopes = (1 - fading) * self.slopes[...]
        shared = jnp.dot(x, slopes, precision="highest") + self.intercepts[None]
        logits = gain * evidence + shared[:, jnp.minimum(number, self.shared)]
        return Categorical.masked(logits, class_mask).logits
