"""One task's context and targets, padded to a fixed size."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from metafun_jax.core import Context, Distribution, zero_padding
from metafun_jax.core.checks import points_of
from metafun_jax.core.context import one_hot, real_padding
from metafun_jax.core.scaling import Scaling
from metafun_jax.core.warping import Warp


@jax.tree_util.register_static
class Size(int):
    """A number that stays one under `jax.jit` and `jax.vmap`."""


def is_image(x_shape: tuple[int, ...]) -> bool:
    """Whether an input of this shape is a grid, which a model will likely convolve."""
    return len(x_shape) > 1


def _points_shape(side: Context) -> tuple[int, ...]:
    """The batch axes and the points' axis."""
    return side.mask.shape[:-1] if side.has_output_mask else side.mask.shape


class Episode(NamedTuple):
    """A task's context and targets, or a batch of them. `Context` describes labels and masks.

    Without masks every point is real, and the classes are those of the context.
    """

    x_context: Shaped[Array, "*batch context inputs"]
    y_context: Float[Array, "*batch context outputs"] | Int[Array, "*batch context"]
    x_target: Shaped[Array, "*batch targets inputs"]
    y_target: Float[Array, "*batch targets outputs"] | Int[Array, "*batch targets"]
    context_mask: Bool[Array, "*batch context"] = None  # type: ignore[assignment]
    target_mask: Bool[Array, "*batch targets"] = None  # type: ignore[assignment]
    class_mask: Bool[Array, "*batch ways"] | None = None
    # Which of a finite set of tasks this is. Intervals then count tasks, not episodes.
    task: Int[Array, "*batch"] | None = None
    # The best possible prediction at the targets, where it is known.
    posterior: Distribution | None = None
    # The most real points that context and targets hold together, if that is known.
    max_points: Size | None = None
    # Set where outputs have gaps: those that the episode is scored on, wherever they are not NaN.
    output_mask: Bool[Array, "*batch 1 outputs"] | None = None

    @property
    def batch(self) -> tuple[int, ...]:
        return _points_shape(self.context)[:-1]

    @property
    def targets(self) -> Context:
        return Context(self.x_target, self.y_target, self.target_mask, self.class_mask)

    @property
    def context(self) -> Context:
        return Context(self.x_context, self.y_context, self.context_mask, self.class_mask)

    @property
    def points(self) -> int:
        """Of context and targets, padding included, in one episode."""
        return _points_shape(self.context)[-1] + _points_shape(self.targets)[-1]

    @property
    def has_output_mask(self) -> bool:
        return self.context.has_output_mask or self.targets.has_output_mask

    def completed(self) -> "Episode":
        """The same with any missing masks: every point, and each class of the context, is real."""
        x, y = self.x_context, self.y_context
        labelled = self.class_mask is not None or (y.ndim < x.ndim and y.dtype.kind in "iub")
        context = points_of(x, y, "context", labelled)
        target = points_of(self.x_target, self.y_target, "target", labelled)
        episode = self._replace(
            context_mask=jnp.ones(context, bool)
            if self.context_mask is None
            else self.context_mask,
            target_mask=jnp.ones(target, bool) if self.target_mask is None else self.target_mask,
        )
        if labelled and self.class_mask is None:
            # Traced labels do not tell how many classes there are, but each has a point.
            ways = y.shape[-1] if isinstance(y, jax.core.Tracer) else int(np.max(y)) + 1
            present = zero_padding(one_hot(y, ways), episode.context_mask).any(-2)
            episode = episode._replace(class_mask=present)
        return episode

    def by_output(self) -> "Episode":
        """Adds a last batch axis, with an episode for each output, as `Context.by_output` does."""
        context, targets = self.context.by_output(), self.targets.by_output()
        own = jnp.eye(self.y_target.shape[-1], dtype=bool)[:, None]
        own = jnp.broadcast_to(own, (*context.mask.shape[:-2], *own.shape))
        return Episode(*context[:2], *targets[:2], context.mask, targets.mask, output_mask=own)

    def by_point(self) -> "Episode":
        """The same with masks of whole points and NaN in the gaps, as `Context.by_point` gives."""
        if not self.has_output_mask:
            return self
        context, targets = self.context.by_point(), self.targets.by_point()
        return self._replace(
            y_context=context.y,
            y_target=targets.y,
            context_mask=context.mask,
            target_mask=targets.mask,
            output_mask=jnp.ones((*self.batch, 1, targets.y.shape[-1]), bool),
        )

    def labels(self, y: Array, real: Bool[Array, " points"]) -> tuple[Array, ...]:
        """The arguments of a prediction's `loss` at points of this episode."""
        if self.output_mask is None:
            return (y if self.class_mask is not None else real_padding(y, real),)
        known = ~jnp.isnan(y)
        return real_padding(y, known & real[:, None]), known & self.output_mask

    def cleaned(self) -> "Episode":
        """The same with zeros in the padding."""
        context, targets = self.context.cleaned(), self.targets.cleaned()
        return self._replace(
            x_context=context.x, y_context=context.y, x_target=targets.x, y_target=targets.y
        )

    def scaled(self, x: Scaling | None, y: Scaling | Warp | None) -> "Episode":
        """One episode in standardised units."""
        episode = self
        if x is not None:
            episode = episode._replace(
                x_context=x.apply(self.x_context), x_target=x.apply(self.x_target)
            )
        if y is not None:
            episode = episode._replace(
                y_context=y.apply(self.y_context), y_target=y.apply(self.y_target)
            )
            if self.posterior is not None and isinstance(y, Scaling):
                episode = episode._replace(posterior=y.inverse().restore(self.posterior))
        return episode
