"""The labelled points of a task, and the handling of their padding."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

from metafun_jax.core.checks import check_width, points_of
from metafun_jax.errors import MetaFunError


class Context(NamedTuple):
    """Labelled points, with any leading batch axes.

    Attributes:
      x: (points, inputs).
      y: (points, outputs) in regression, or (points,) class numbers.
      mask: (points,), true for the real ones. In regression it may be (points, outputs).
      class_mask: in classification, (ways,), true for the classes that the task has.
    """

    x: Shaped[Array, "*batch points inputs"]
    y: Float[Array, "*batch points outputs"] | Int[Array, "*batch points"]
    mask: Bool[Array, "*batch points"] | Bool[Array, "*batch points outputs"]
    class_mask: Bool[Array, "*batch ways"] | None = None

    @property
    def has_output_mask(self) -> bool:
        return self.class_mask is None and self.mask.shape == self.y.shape

    @property
    def point_mask(self) -> Bool[Array, "*batch points"]:
        """True for the points that have a label, or any of their outputs."""
        return self.mask.any(-1) if self.has_output_mask else self.mask

    def check(self, side: str, x_dim: int | None, y_dim: int | None) -> None:
        """Refuses shapes that do not fit each other, or the widths of a model."""
        x, y, mask, class_mask = self
        points = points_of(x, y, side, class_mask is not None)
        check_width(x, f"x_{side}", x_dim, "inputs")
        if y_dim and class_mask is not None:
            raise MetaFunError("this model is for regression, so it takes no ways or class_mask")
        check_width(y, f"y_{side}", y_dim, "outputs")
        if mask.shape not in (points, y.shape):
            raise MetaFunError(f"{side}_mask has shape {mask.shape}, but y_{side} has {y.shape}")
        if class_mask is not None and class_mask.shape[:-1] != points[:-1]:
            raise MetaFunError(f"class_mask has shape {class_mask.shape} for tasks {points[:-1]}")

    def cleaned(self) -> "Context":
        """The same with zeros in the padding."""
        x, y = zero_padding(self.x, self.point_mask), zero_padding(self.y, self.mask)
        return self._replace(x=x, y=y)

    def by_point(self) -> "Context":
        """The same with a mask of whole points, and with NaN in `y` where an output has a gap."""
        if not self.has_output_mask:
            return self
        return Context(self.x, jnp.where(self.mask, self.y, jnp.nan), self.point_mask)

    def by_output(self) -> "Context":
        """Adds a last batch axis, with a task for each output, of the points where it is known.

        A gap in another output of those points is filled with that output's mean.
        """
        axis, known = self.y.ndim - 2, self.mask if self.has_output_mask else self.mask[..., None]
        known = jnp.broadcast_to(known, self.y.shape)
        count = jnp.maximum(known.sum(-2, keepdims=True), 1)
        y = jnp.where(known, self.y, zero_padding(self.y, known).sum(-2, keepdims=True) / count)
        x, y = (jnp.stack([part] * y.shape[-1], axis) for part in (self.x, y))
        return Context(x, y, known.mT)

    def one_hot(self) -> Float[Array, "*batch points ways"]:
        """The labels of a classification context. Padding has no class."""
        assert self.class_mask is not None
        return zero_padding(one_hot(self.y, self.class_mask.shape[-1]), self.mask)


def one_hot(labels: ArrayLike, ways: int) -> Float[Array, "... ways"]:
    """The labels may be whole numbers of any type."""
    return jax.nn.one_hot(jnp.asarray(labels, int), ways)


def zero_padding(
    values: Shaped[Array, "..."], mask: Bool[Array, "*points"]
) -> Shaped[Array, "..."]:
    """Selects rather than multiplies, so NaN in the padding reaches no result or gradient."""
    return jnp.where(mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim)), values, 0)


def real_padding(
    y: Shaped[Array, "points outputs"], mask: Bool[Array, " points"] | Bool[Array, "points outputs"]
) -> Array:
    """Pads with the largest output, as a likelihood of positive values has no gradient at 0."""
    known = mask[:, None] if mask.ndim == 1 else mask
    return jnp.where(known, y, jnp.max(y, 0, where=known, initial=0, keepdims=True))


def class_means(
    values: Float[Array, "points width"], labels: Float[Array, "points ways"]
) -> Float[Array, "ways width"]:
    """A class with no point has mean 0."""
    return labels.T @ values / jnp.maximum(labels.sum(0), 1)[:, None]


def masked_mean(
    values: Float[Array, "points ..."], mask: Bool[Array, " points"]
) -> Float[Array, "..."]:
    """The mean over the real points, or 0 if there are none."""
    return zero_padding(values, mask).sum(0) / jnp.maximum(mask.sum(), 1)


def without_copies(
    rows: Float[Array, "points columns"], mask: Bool[Array, " points"]
) -> Bool[Array, " points"]:
    """`mask`, less the rows that repeat another."""
    bits = jax.lax.bitcast_convert_type(rows.astype(jnp.float32), jnp.uint32)
    factors = np.random.default_rng(0).integers(2**32, size=(1, bits.shape[1]), dtype=np.uint32)
    # Sorting by a hash brings equal rows together.
    order = jnp.lexsort((jnp.sum((bits ^ bits >> 16) * (factors | 1), -1), ~mask))
    before = order[jnp.maximum(jnp.arange(order.shape[0]) - 1, 0)]
    copy = (bits[order] == bits[before]).all(-1) & (order != before)
    return mask & ~jnp.zeros_like(mask).at[order].set(copy)
