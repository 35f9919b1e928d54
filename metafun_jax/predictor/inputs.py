"""From what users pass to the padded, standardised arrays that a model reads."""

from typing import Any

import numpy as np

from metafun_jax.console import warn
from metafun_jax.core import Context
from metafun_jax.data.arrays import class_labels, numbers
from metafun_jax.data.dataset import Spec
from metafun_jax.data.scaling import Scaling
from metafun_jax.data.sources import encode_inputs
from metafun_jax.data.tables.forecast import Forecast
from metafun_jax.errors import MetaFunError

MAX_CONTEXT = 100_000
MAX_CONTEXT_PAIRS = 2**24  # Context points times classes.


def bucket(size: int, smallest: int = 16) -> int:
    """The padded size for `size`, from a short list so that calls share compilations.

    Powers of two at first; past 1,024, where work outweighs compiling, at most a quarter more.
    """
    step = 1 << max(size - 1, 0).bit_length()
    if step > 1024:
        step //= 8
    return max(size + -size % step, smallest)


def padded(array: np.ndarray, size: int) -> np.ndarray:
    result = np.zeros((size, *array.shape[1:]), array.dtype)
    result[: len(array)] = array
    return result


def context_inputs(spec: Spec, x: Any) -> tuple[np.ndarray, Scaling | None]:
    """Standardised inputs, and the scaling that this task's targets must share.

    A forecast counts time from its context's end, so that float32 loses nothing of it.
    """
    x, scaling = encode_inputs(spec, x, "x_context"), spec.x_scaling
    if scaling and len(x) and (forecast := Forecast.of(spec)):
        scaling = scaling._replace(shift=scaling.shift.copy())
        scaling.shift[forecast.feature] = x[:, forecast.feature].max()
    return standardised(x, scaling), scaling


def target_inputs(spec: Spec, x: Any, scaling: Scaling | None) -> np.ndarray:
    x = encode_inputs(spec, x, "x_target")
    if scaling and scaling is not spec.x_scaling and (forecast := Forecast.of(spec)):
        time = forecast.feature
        warn("x_target", forecast.out_of_reach(x[:, time] - scaling.shift[time]))
    return standardised(x, scaling)


def standardised(values: np.ndarray, scaling: Scaling | None) -> np.ndarray:
    if scaling is not None:
        values = scaling.apply(values)
    return values if values.dtype == np.uint8 else values.astype(np.float32, copy=False)


def model_outputs(spec: Spec, y: Any, name: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Standardised outputs or class numbers, and the classes that those stand for."""
    if spec.task == "regression":
        return standardised(numbers(y, name, spec.y_dim), spec.y_scaling), None
    classes, number = np.unique(class_labels(y, name), return_inverse=True)
    if not len(classes):
        raise MetaFunError("the context is empty; a classifier needs an example of each class")
    return number.astype(np.int32), classes


def padded_context(x: np.ndarray, y: np.ndarray, ways: int | None) -> Context:
    """One task's context, from `context_inputs` and `model_outputs`."""
    if len(x) != len(y):
        raise MetaFunError(f"x_context has {len(x):,} points but y_context has {len(y):,}")
    if len(x) > MAX_CONTEXT or len(x) * (ways or 1) > MAX_CONTEXT_PAIRS:
        raise MetaFunError(
            f"a context holds at most {MAX_CONTEXT:,} points, and {MAX_CONTEXT_PAIRS:,} points "
            f"times classes; this one has {len(x):,} points, so pass a sample of them"
        )
    size = bucket(len(x))
    class_mask = None if ways is None else np.arange(bucket(ways, 8)) < ways
    arrays: list[Any] = [padded(x, size), padded(y, size), np.arange(size) < len(x), class_mask]
    return Context(*arrays)
