"""Models that put a step of their own around another."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from metafun_jax.core import Context, Prediction
from metafun_jax.core.episode import Episode
from metafun_jax.core.scaling import Scaling
from metafun_jax.core.warping import Warp
from metafun_jax.layers.learner import map_tasks
from metafun_jax.layers.metric import Statistic
from metafun_jax.layers.mlp import own_key
from metafun_jax.models.base import Front, Model

_MOST_ROUNDING = 0.01  # Of a column's spread.


class Wrapper(Model):
    """Leaves the iterations, the likelihood, the objective and the penalty to the model inside."""

    def __init__(self, inner: Model):
        self.inner, self.num_iters = inner, inner.num_iters
        self.likelihood, self.objective = inner.likelihood, inner.objective
        self.input_width, self.output_width = inner.input_width, inner.output_width
        self.reads_gaps = inner.reads_gaps

    def penalty(self) -> Float[Array, ""] | float:
        return self.inner.penalty()


class Units(NamedTuple):
    """The scalings of one task's inputs and outputs. None leaves them as they are."""

    x: Scaling | None = None
    y: Scaling | Warp | None = None


class TransformMemory(NamedTuple):
    inner: PyTree
    units: Units
    has_context: Bool[Array, ""]


class Transform(Wrapper):
    """Shows the model inside each task in other terms, and translates its prediction back.

    A subclass writes `measure`, `features` or both. Predicting and training then agree. If the
    model inside `reads_gaps`, `measure` must allow for NaN in `y`, or else turn that off.
    """

    def measure(self, context: Context) -> tuple[Context, Units]:
        """Returns the part of the context to show, and the units to show the task in."""
        return context, Units()

    def features(self, x: Array, key: PRNGKeyArray | None) -> Array:
        """Returns what stands for the inputs `x`, before the change of units."""
        return x

    def adapt_task(
        self, context: Context, num_iters: int, history: bool, key: PRNGKeyArray | None
    ) -> tuple[TransformMemory, PyTree]:
        context, units = self.measure(context)
        x = _scaled(self.features(context.x, own_key(key)), units.x)
        context = context._replace(x=x, y=_scaled(context.y, units.y)).cleaned()
        memory, adapted = self.inner.adapt_task(context, num_iters, history, key)
        return TransformMemory(memory, units, context.mask.any()), adapted

    def predict_task(
        self, memory: TransformMemory, adapted: PyTree, x: Array, key: PRNGKeyArray | None
    ) -> Prediction:
        inner, units, _ = memory
        x = _scaled(self.features(x, own_key(key)), units.x)
        prediction = self.inner.predict_task(inner, adapted, x, key)
        return prediction if units.y is None else units.y.restore(prediction)

    def losses(self, episodes: Episode, key: PRNGKeyArray | None) -> Float[Array, "*batch"]:
        def transform(episode: Episode, key: PRNGKeyArray | None) -> Episode:
            (x, y, mask, _), units = self.measure(episode.context)
            x = self.features(jnp.concatenate([x, episode.x_target]), key)
            episode = episode._replace(
                x_context=x[: len(y)], y_context=y, context_mask=mask, x_target=x[len(y) :]
            )
            return episode.scaled(*units).cleaned()

        return self.inner.losses(map_tasks(transform, episodes.batch, episodes, own_key(key)), key)


def _scaled(values: Array, scaling: Scaling | Warp | None) -> Array:
    return values if scaling is None else scaling.apply(values)


class Scaled(Transform):
    """Lets a model that was trained on standardised values work in the user's own units."""

    def __init__(self, inner: Model, x: Scaling | None, y: Scaling | None):
        super().__init__(inner)
        self.x_scaling = None if x is None else Statistic(jnp.array(x))
        self.y_scaling = None if y is None else Statistic(jnp.array(y))

    def measure(self, context: Context) -> tuple[Context, Units]:
        x, y = (s if s is None else Scaling(*s[...]) for s in (self.x_scaling, self.y_scaling))
        if y is not None:
            # NaN in the context could pass for a gap, so it goes into the output's unit.
            y = y._replace(scale=jnp.where(_blurred(context.y, y.scale).any(0), jnp.nan, y.scale))
        return context, Units(x, y)

    def features(self, x: Array, key: PRNGKeyArray | None) -> Array:
        if self.x_scaling is None:
            return x
        return jnp.where(_blurred(x, self.x_scaling[1]), jnp.nan, x)


def _blurred(values: Array, scale: Float[Array, " columns"]) -> Array:
    """Which values are so far from 0 that float32 has blurred them. They must give NaN."""
    return jnp.abs(values) * jnp.finfo(scale.dtype).eps / 2 > _MOST_ROUNDING * scale[None]


class WithBackbone(Transform):
    """A model on the features of a backbone, `(x, key) -> features`, trained end to end."""

    def __init__(self, backbone: Callable[..., Array], inner: Model):
        super().__init__(inner)
        self.backbone, self.input_width = backbone, None

    def features(self, x: Array, key: PRNGKeyArray | None) -> Array:
        return self.backbone(x, key)

    def split_front(self) -> tuple[Front, Model]:
        if not getattr(self.backbone, "reads_each_alone", False):
            return [], self
        later, rest = self.inner.split_front()
        return [self.backbone, *later], rest
