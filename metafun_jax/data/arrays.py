"""Checks on arrays that users give."""

from typing import Any

import numpy as np
from jaxtyping import Float, Shaped

from metafun_jax.console import counted, warn
from metafun_jax.data.dataset import Spec
from metafun_jax.errors import MetaFunError

_FAR = 5  # Standard deviations from the training mean.


def encode_inputs(spec: Spec, x: Any, name: str) -> Float[np.ndarray, "points inputs"]:
    """The "arrays" format: numbers, as wide as the model's inputs."""
    x = numbers(x, name, spec.x_dim)
    if spec.x_scaling and (far := np.abs(spec.x_scaling.apply(x)) > _FAR).any():
        rows = f"{counted(far.any(1).sum(), 'row')} (such as {x[far][0]:g})"
        warn(name, [f"far outside the training range in {rows}; predictions are unreliable"])
    return x


def has_mask(values: Any) -> bool:
    """Whether a masked array, or a list of them, hides a value. `np.asarray` would show it."""
    parts = values if isinstance(values, (list, tuple)) else [values]
    return any(isinstance(part, np.ma.MaskedArray) and np.ma.is_masked(part) for part in parts)


def refuse_mask(values: Any, name: str) -> None:
    if has_mask(values):
        raise MetaFunError(f"{name} has masked values; fill them in, or drop their rows")


def numbers(
    values: Any, name: str, width: int | None = None, *, gaps: bool = False
) -> Float[np.ndarray, "rows width"]:
    """Finite real numbers as a matrix. With a `width` of 1, a vector is one column.

    With `gaps`, a row may lack some of its numbers, though not all. Those become NaN.
    """
    if not gaps:
        refuse_mask(values, name)
    try:
        values = _with_nan_for_gaps(values) if gaps else values
        array = np.asarray(values)
        if array.dtype.kind != "f":
            if array.dtype.kind not in "biuOV":
                raise TypeError(f"its type is {array.dtype}")
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise MetaFunError(f"{name} must be an array of real numbers: {error}") from None
    if width is not None and array.ndim == 1 and (width == 1 or not len(array)):
        array = array.reshape(-1, width)
    if array.ndim != 2 or not array.shape[1] or width not in (None, array.shape[1]):
        raise MetaFunError(f"{name} has shape {array.shape}, not (points, {width or 'features'})")
    if not (finite := np.isfinite(array)).all():
        usable = finite.any(-1) & ~np.isinf(array).any(-1) if gaps else finite.all(-1)
        if not usable.all():
            found = "infinity or nothing but NaN" if gaps else "NaN or infinity"
            raise MetaFunError(
                f"{name} has {found}, first in row {np.argmin(usable)}; fill or drop it"
            )
    return array


def _with_nan_for_gaps(values: Any) -> Any:
    """Puts NaN in place of what a mask hides, and of a data frame's empty cells."""
    if has_mask(values):
        return np.ma.asarray(values).astype(np.float64).filled(np.nan)
    if hasattr(values, "isna") and (array := np.asarray(values)).dtype == object:
        return np.where(values.isna(), np.nan, array)
    return values


def class_labels(values: Any, name: str) -> Shaped[np.ndarray, " rows"]:
    """Labels as a vector of text or whole numbers."""
    refuse_mask(values, name)
    # NumPy would turn a list of text and NaN into text, and NaN into a class.
    labels = np.asarray(values, dtype=object if isinstance(values, (list, tuple)) else None)
    if labels.dtype.kind == "O":
        kinds = {isinstance(label, (str, bytes)) for label in labels.flat}
        labels = np.array(labels.tolist()) if len(kinds) < 2 else labels
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise MetaFunError(f"{name} has shape {labels.shape}; it must hold one label a row")
    whole = labels.dtype.kind == "f" and np.all(np.isfinite(labels) & (labels == labels.round()))
    if not whole and labels.dtype.kind not in "biuSU":
        raise MetaFunError(f"{name} must be all text or all whole numbers, with none missing")
    return np.char.decode(labels) if labels.dtype.kind == "S" else labels
