"""Forecasting with any regressor, at any time and any level."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from metafun_jax.core import Context, Distribution, masked_mean
from metafun_jax.core.latest import last_point
from metafun_jax.core.scaling import Scaling
from metafun_jax.models.base import Model
from metafun_jax.models.wrappers import Transform, TransformMemory, Units


class Forecaster(Transform):
    """Shows the model inside the latest `window` points, measured from the last of them.

    Input `feature` is the time. Outputs are in units of `y_change`, a typical change, widened by
    the context's own, so that a task far livelier than those in training still looks familiar.
    Outputs that may not be standardised, such as counts, stay as they are.
    """

    def __init__(self, inner: Model, feature: int, window: int, y_change: Sequence[float]):
        super().__init__(inner)
        self.feature, self.window, self.y_change = feature, window, tuple(y_change)
        self.reads_gaps = False  # Each output is measured from its own latest value.

    def measure(self, context: Context) -> tuple[Context, Units]:
        # Padding first gives `window` points whatever the context's size, a symbolic one too.
        x, y, mask = (
            jnp.concatenate([part, jnp.zeros_like(part, shape=(self.window, *part.shape[1:]))])
            for part in context[:3]
        )
        _, latest = jax.lax.top_k(jnp.where(mask, x[:, self.feature], -jnp.inf), self.window)
        x, y, mask = x[latest], y[latest], mask[latest]
        now, level = last_point(x[:, self.feature], y, mask)
        from_now = Scaling(jnp.zeros_like(x[0]).at[self.feature].set(now), jnp.ones_like(x[0]))
        if self.likelihood and not self.likelihood.may_standardize:
            return Context(x, y, mask), Units(from_now)
        variance = masked_mean((y - masked_mean(y, mask)[None]) ** 2, mask)
        unit = jnp.sqrt(jnp.array(self.y_change) ** 2 + variance)
        return Context(x, y, mask), Units(from_now, Scaling(level, unit))

    def predict_task(
        self, memory: TransformMemory, adapted: PyTree, x: Array, key: PRNGKeyArray | None
    ) -> Distribution:
        prediction = super().predict_task(memory, adapted, x, key)
        assert isinstance(prediction, Distribution)
        if memory.units.y is None:
            return prediction
        # With no history, all that is known is that standardised outputs have mean 0 and std 1.
        mean, std = prediction
        scale = jnp.where(memory.has_context, 1, 0 if std is None else 1 / std)
        return prediction.rescaled(jnp.where(memory.has_context, 0, -scale * mean), scale)
