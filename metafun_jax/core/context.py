"""The labelled points of a task, and the handling of their padding."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped


class Context(NamedTuple):
    """Labelled points, with any leading batch axes.

    In regression `y` is (points, outputs). In classification it is (points,) class numbers, and
    `class_mask` is as long as there are classes. Masks are true for what is real.
    """

    x: Shaped[Array, "*batch points inputs"]
    y: Float[Array, "*batch points outputs"] | Int[Array, "*batch points"]
    mask: Bool[Array, "*batch points"]
    class_mask: Bool[Array, "*batch ways"] | None = None

    def one_hot(self) -> Float[Array, "*batch points ways"]:
        """The labels of a classification context. Padding has no class."""
        assert self.class_mask is not None
        return zero_padding(jax.nn.one_hot(self.y, self.class_mask.shape[-1]), self.mask)


def zero_padding(
    values: Shaped[Array, "..."], mask: Bool[Array, "*points"]
) -> Shaped[Array, "..."]:
    """Selects rather than multiplies, so NaN in the padding reaches no result or gradient."""
    return jnp.where(mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim)), values, 0)


def class_means(
    values: Float[Array, "points width"], one_hot: Float[Array, "points ways"]
) -> Float[Array, "ways width"]:
    """A class with no point has mean 0."""
    return one_hot.T @ values / jnp.maximum(one_hot.sum(0), 1)[:, None]


def masked_mean(
    values: Float[Array, "points ..."], mask: Bool[Array, " points"]
) -> Float[Array, "..."]:
    """The mean over the real points, or 0 if there are none."""
    return zero_padding(values, mask).sum(0) / jnp.maximum(mask.sum(), 1)
