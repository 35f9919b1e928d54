"""Checks on shapes and labels, which would otherwise give a wrong loss or an obscure error."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, PyTree

from metafun_jax.errors import MetaFunError


def valid_labels(labels: ArrayLike, ways: int, name: str) -> Bool[Array, "*points"]:
    """Which labels are whole numbers below `ways`. Unless they are traced, all must be."""
    if isinstance(labels, jax.core.Tracer) or jax.export.is_symbolic_dim(ways):
        return jnp.isin(labels, jnp.arange(ways), method="compare_all")
    valid = np.isin(labels, np.arange(ways))
    if not valid.all():
        raise MetaFunError(
            f"{name} holds the label {np.asarray(labels)[~valid][0]}, but the labels of {ways} "
            f"classes are 0 to {ways - 1}"
        )
    return jnp.ones(valid.shape, bool)


def nan_unless(valid: Bool[Array, "*batch"], tree: PyTree) -> PyTree:
    """Traced values cannot raise an error, so what rests on a wrong one becomes NaN."""

    def spoil(leaf: Array) -> Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        return jnp.where(jnp.expand_dims(valid, range(valid.ndim, leaf.ndim)), leaf, jnp.nan)

    return jax.tree.map(spoil, tree)


def points_of(x: Array, y: Array, side: str, labelled: bool) -> tuple[int, ...]:
    """The batch axes and the points' axis, which `x` and `y` must share."""
    points = y.shape if labelled else y.shape[:-1]
    if not points or x.shape[: len(points)] != points or x.ndim == len(points):
        raise MetaFunError(
            f"x_{side} {x.shape} and y_{side} {y.shape} do not match: x is (..., points, "
            "inputs), and y is (..., points, outputs) or, with ways=, (..., points) labels"
        )
    return points


def check_width(values: Array, name: str, width: int | None, what: str) -> None:
    if width is not None and values.shape[-1] != width:
        raise MetaFunError(
            f"{name} has shape {values.shape}, but the model was built for {width} {what}"
        )


def shared_targets(
    x: ArrayLike, batch: tuple[int, ...], input_ndim: int, width: int | None
) -> Array:
    """Returns targets with the `batch` axes of their context, along which they may be shared."""
    x, axes = jnp.asarray(x), -1 - input_ndim
    own = x.shape[:axes]
    fits = all(size in (1, wanted) for size, wanted in zip(own[::-1], batch[::-1], strict=False))
    if not fits or not -axes <= x.ndim <= len(batch) - axes:
        raise MetaFunError(
            f"x_target has shape {x.shape}, but must be (..., targets, inputs), with the "
            f"context's batch axes {batch} or none"
        )
    check_width(x, "x_target", width, "inputs")
    return jnp.broadcast_to(x, (*batch, *x.shape[axes:]))


def check_targets(y: ArrayLike, shape: tuple[int, ...], axes: tuple[str, ...]) -> None:
    """`y` must end in the last `axes` of `shape`, or it would pair each point with every other."""
    wanted, found = shape[-len(axes) :], np.shape(y)[-len(axes) :]
    # One value for all points is clear, and so is a grid of values for each output.
    shared = np.size(y) == 1 or (len(wanted) > 1 and found == (1, *wanted[1:]))
    if wanted and found != wanted and not shared:
        raise MetaFunError(
            f"y has shape {np.shape(y)}, but must end in ({', '.join(axes)}), here {wanted}"
        )
