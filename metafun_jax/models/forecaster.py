"""Forecasting with any regressor, at any time and any level."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from metafun_jax.core import Context, Gaussian, masked_mean, zero_padding
from metafun_jax.core.episode import Episode
from metafun_jax.core.latest import last_point
from metafun_jax.models.base import Model
from metafun_jax.models.wrappers import Wrapper


class _Origin(NamedTuple):
    """What the model inside measures a task from, and in."""

    x: Float[Array, "1 inputs"]
    level: Float[Array, "1 outputs"]
    unit: Float[Array, "1 outputs"]
    known: Bool[Array, ""]  # Whether there is a history.

    def relative(self, y: Float[Array, "points outputs"]) -> Float[Array, "points outputs"]:
        return (y - self.level) / self.unit


class Forecaster(Wrapper):
    """Shows the model inside the latest `window` points, measured from the last of them.

    Input `feature` is the time. Outputs are in units of `y_change`, a typical change, widened by
    the context's own, so that a task far livelier than those in training still looks familiar.
    """

    def __init__(self, inner: Model, feature: int, window: int, y_change: Sequence[float]):
        super().__init__(inner)
        self.feature, self.window, self.y_change = feature, window, tuple(y_change)

    def adapt_task(
        self, context: Context, num_iters: int, history: bool, key: PRNGKeyArray | None
    ) -> tuple[PyTree, PyTree]:
        context, origin = self._recent(context)
        memory, adapted = self.inner.adapt_task(context, num_iters, history, key)
        return (memory, origin), adapted

    def predict_task(
        self, memory: PyTree, adapted: PyTree, x: Array, key: PRNGKeyArray | None
    ) -> Gaussian:
        memory, origin = memory
        mean, std = self.inner.predict_task(memory, adapted, x - origin.x, key)
        # With no history, all that is known is the standardised training distribution.
        return Gaussian(
            jnp.where(origin.known, origin.level + mean * origin.unit, 0),
            None if std is None else jnp.where(origin.known, std * origin.unit, 1),
        )

    def task_loss(self, episode: Episode, key: PRNGKeyArray | None) -> Float[Array, ""]:
        (x, y, mask, _), origin = self._recent(episode.context)
        episode = episode._replace(
            x_context=x,
            y_context=y,
            context_mask=mask,
            x_target=episode.x_target - origin.x,
            y_target=origin.relative(episode.y_target),
        )
        return self.inner.task_loss(episode.cleaned(), key)

    def _recent(self, context: Context) -> tuple[Context, _Origin]:
        # Padding first gives `window` points whatever the context's size, a symbolic one too.
        x, y, mask = (
            jnp.concatenate([part, jnp.zeros_like(part, shape=(self.window, *part.shape[1:]))])
            for part in context[:3]
        )
        _, latest = jax.lax.top_k(jnp.where(mask, x[:, self.feature], -jnp.inf), self.window)
        x, y, mask = x[latest], y[latest], mask[latest]
        now, level = last_point(x[:, self.feature], y, mask)
        variance = masked_mean((y - masked_mean(y, mask)[None]) ** 2, mask)
        unit = jnp.sqrt(jnp.array(self.y_change) ** 2 + variance)
        x_origin = jnp.zeros_like(x[:1]).at[0, self.feature].set(now)
        origin = _Origin(x_origin, level[None], unit[None], mask.any())
        x, y = zero_padding(x - origin.x, mask), zero_padding(origin.relative(y), mask)
        return Context(x, y, mask), origin
