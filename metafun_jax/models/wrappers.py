"""Models that put a step of their own around another."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from metafun_jax.core import Context, Distribution, Prediction, zero_padding
from metafun_jax.core.episode import Episode
from metafun_jax.core.scaling import Scaling
from metafun_jax.layers.metric import Statistic
from metafun_jax.layers.mlp import split_key
from metafun_jax.models.base import Model

_MOST_ROUNDING = 0.01  # Of a column's spread.


class Wrapper(Model):
    """Leaves the number of iterations, warm starts and the penalty to the model inside."""

    def __init__(self, inner: Model):
        self.inner = inner
        self.num_iters = inner.num_iters

    @property
    def likelihood(self) -> type[Distribution] | None:  # type: ignore[override]
        return self.inner.likelihood

    def starts_warm(self, key: PRNGKeyArray) -> Array | None:
        return self.inner.starts_warm(key)

    def penalty(self) -> Float[Array, ""] | float:
        return self.inner.penalty()


class Scaled(Wrapper):
    """Lets a model that was trained on standardised values work in the user's own units."""

    def __init__(self, inner: Model, x: Scaling | None, y: Scaling | None):
        super().__init__(inner)
        self.x_scaling = None if x is None else Statistic(jnp.array(x))
        self.y_scaling = None if y is None else Statistic(jnp.array(y))

    def adapt_task(
        self, context: Context, num_iters: int, history: bool, key: PRNGKeyArray | None
    ) -> tuple[PyTree, PyTree]:
        x = zero_padding(_scale(self.x_scaling, context.x), context.mask)
        y = zero_padding(_scale(self.y_scaling, context.y), context.mask)
        return self.inner.adapt_task(context._replace(x=x, y=y), num_iters, history, key)

    def predict_task(
        self, memory: PyTree, adapted: PyTree, x: Array, key: PRNGKeyArray | None
    ) -> Prediction:
        prediction = self.inner.predict_task(memory, adapted, _scale(self.x_scaling, x), key)
        if self.y_scaling is None:
            return prediction
        return Scaling(*self.y_scaling[...]).restore(prediction)

    def task_loss(self, episode: Episode, key: PRNGKeyArray | None) -> Float[Array, ""]:
        x, y = (s if s is None else Scaling(*s[...]) for s in (self.x_scaling, self.y_scaling))
        return self.inner.task_loss(episode.scaled(x, y).cleaned(), key)


def _scale(scaling: Statistic | None, values: Array) -> Array:
    """A value so far from 0 that float32 has blurred it becomes NaN, and not a wrong answer."""
    if scaling is None:
        return values
    shift, scale = scaling[...]
    blurred = jnp.abs(values) * jnp.finfo(scale.dtype).eps / 2 > _MOST_ROUNDING * scale[None]
    return jnp.where(blurred, jnp.nan, Scaling(shift, scale).apply(values))


class WithBackbone(Wrapper):
    """A model on the features of a backbone, `(x, key) -> features`, trained end to end."""

    def __init__(self, backbone: Callable[[Array, PRNGKeyArray | None], Array], inner: Model):
        super().__init__(inner)
        self.backbone = backbone

    def adapt_task(
        self, context: Context, num_iters: int, history: bool, key: PRNGKeyArray | None
    ) -> tuple[PyTree, PyTree]:
        backbone_key, key = split_key(key, 2)
        x = zero_padding(self.backbone(context.x, backbone_key), context.mask)
        return self.inner.adapt_task(context._replace(x=x), num_iters, history, key)

    def predict_task(
        self, memory: PyTree, adapted: PyTree, x: Array, key: PRNGKeyArray | None
    ) -> Prediction:
        backbone_key, key = split_key(key, 2)
        return self.inner.predict_task(memory, adapted, self.backbone(x, backbone_key), key)

    def task_loss(self, episode: Episode, key: PRNGKeyArray | None) -> Float[Array, ""]:
        backbone_key, key = split_key(key, 2)
        x = self.backbone(jnp.concatenate([episode.x_context, episode.x_target]), backbone_key)
        context, target = jnp.split(x, [len(episode.x_context)])
        return self.inner.task_loss(
            episode._replace(x_context=context, x_target=target).cleaned(), key
        )
