"""From what users pass to the padded, standardised arrays that a model reads."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from metafun_jax.console import warn
from metafun_jax.core import Context, Distribution
from metafun_jax.core.scaling import Scaling
from metafun_jax.data.arrays import class_labels, numbers
from metafun_jax.data.dataset import Spec
from metafun_jax.data.names import class_numbers, like
from metafun_jax.data.sources import encode_inputs
from metafun_jax.data.tables.forecast import Forecast
from metafun_jax.errors import MetaFunError

MAX_CONTEXT = 100_000
MAX_CONTEXT_PAIRS = 2**24  # Context points times classes.


def bucket(size: int, smallest: int = 16) -> int:
    """The padded size for `size`, from a short list so that calls share compilations.

    Up to 1,024 it is a power of two. Larger sizes cost more, so they grow by a quarter at most.
    """
    step = 1 << max(size - 1, 0).bit_length()
    if step > 1024:
        step //= 8
    return max(size + -size % step, smallest)


def padded(array: np.ndarray, size: int) -> np.ndarray:
    result = np.zeros((size, *array.shape[1:]), array.dtype)
    result[: len(array)] = array
    return result


class Reader(NamedTuple):
    """How one task's context was read, which its targets must share."""

    spec: Spec  # With the context's spelling of dates.
    now: float  # In a forecast, the time of the context's end. Otherwise it is NaN.
    task: Mapping[str, str]  # Its name in each task column that the context had.

    def targets(self, x: Any) -> np.ndarray:
        if self.spec.format["kind"] == "table":
            from metafun_jax.predictor.frames import task_of

            task_of(self.spec, x, "x_target", self.task)
        x = encode_inputs(self.spec, x, "x_target")
        if forecast := Forecast.of(self.spec):
            warn("x_target", forecast.out_of_reach(x, self.now))
        return model_inputs(self.spec, x, self.now)


class Classes(NamedTuple):
    """The labels that a task can have, sorted, and the model's number for each."""

    names: np.ndarray
    numbers: Int[np.ndarray, " classes"]


def read_context(
    spec: Spec, likelihood: type[Distribution] | None, x: Any, y: Any
) -> tuple[Context, Reader, Classes | None]:
    """One task's padded context, and what its predictions need."""
    task: dict[str, str] = {}
    given, now, classes = x, math.nan, None
    if spec.format["kind"] == "table":
        # This imports pandas, which is slow, and which other models do not need.
        from metafun_jax.predictor.frames import check_series, read_one_task

        spec, task = read_one_task(spec, x)
    x = encode_inputs(spec, x, "x_context")
    if spec.task == "regression":
        y = numbers(y, "y_context", spec.y_dim, gaps=spec.output_gaps)
        if likelihood and not (possible := supported(likelihood, y)).all():
            raise MetaFunError(
                f"y_context holds {y[~possible][0]!s}, which the {likelihood.__name__} likelihood "
                "does not support"
            )
        y = standardised(y, spec.y_scaling)
    else:
        labels = class_labels(y, "y_context")
        classes = possible_classes(spec, np.unique(labels))
        y = classes.numbers[np.searchsorted(classes.names, labels.astype(classes.names.dtype))]
    if len(x) != len(y):
        raise MetaFunError(f"x_context has {len(x):,} points but y_context has {len(y):,}")
    if len(x) and (forecast := Forecast.of(spec)):
        now = x[:, forecast.feature].max()
        check_series(spec, given, x[:, forecast.feature], y)
    context = padded_context(model_inputs(spec, x, now), y, classes and classes.numbers)
    return context, Reader(spec, now, task), classes


def supported(likelihood: type[Distribution], y: np.ndarray) -> np.ndarray:
    """Which values are gaps, or ones that the likelihood can give."""
    return np.asarray(likelihood.supports(y)) | np.isnan(y)


def possible_classes(spec: Spec, labels: np.ndarray) -> Classes:
    """A context's distinct `labels`, and any classes that all tasks share but it lacks."""
    if not len(labels):
        raise MetaFunError("the context is empty; a classifier needs an example of each class")
    if not (shared := list(spec.shared_classes or ())):
        return Classes(labels, np.arange(len(labels), dtype=np.int32))
    numbers = class_numbers(labels, shared)
    lacking = np.setdiff1d(np.arange(len(shared)), numbers)
    if 0 < len(lacking) < len(shared):
        labels = np.concatenate([labels, like(labels, np.array(shared)[lacking])])
        numbers = np.concatenate([numbers, lacking])
    order = np.argsort(labels)
    return Classes(labels[order], numbers[order].astype(np.int32))


def model_inputs(spec: Spec, x: np.ndarray, now: float | np.ndarray = math.nan) -> np.ndarray:
    """Standardised inputs. A forecast's time counts from `now`, so float32 loses none of it.

    `now` is the end of the context, for all rows or for each. It is NaN where there is no context.
    """
    result = standardised(x, spec.x_scaling)
    if spec.x_scaling and (forecast := Forecast.of(spec)):
        ahead = np.nan_to_num(forecast.ahead(x, now))
        result[:, forecast.feature] = ahead / spec.x_scaling.scale[forecast.feature]
    return result


def standardised(values: np.ndarray, scaling: Scaling | None) -> np.ndarray:
    if scaling is not None:
        values = scaling.apply(values)
    return values if values.dtype == np.uint8 else values.astype(np.float32, copy=False)


def padded_context(x: np.ndarray, y: np.ndarray, classes: np.ndarray | None) -> Context:
    """One task's standardised context, with the numbers of any `classes` that it can have."""
    ways = 1 if classes is None else int(classes.max()) + 1
    if len(x) > MAX_CONTEXT:
        raise MetaFunError(
            f"a context holds at most {MAX_CONTEXT:,} points; this one has {len(x):,}, so pass a "
            "sample of them"
        )
    if len(x) * ways > MAX_CONTEXT_PAIRS:
        raise MetaFunError(
            f"a context holds at most {MAX_CONTEXT_PAIRS:,} points times classes; this one has "
            f"{len(x):,} points of {ways:,} classes, so pass fewer classes, or fewer points of each"
        )
    size = bucket(len(x))
    class_mask = None if classes is None else np.bincount(classes, minlength=bucket(ways, 8)) > 0
    # A mask for each output costs most models an adaptation for each, so only gaps get one.
    mask = padded(~gaps, size) if (gaps := np.isnan(y)).any() else np.arange(size) < len(x)
    arrays: list[Any] = [padded(x, size), padded(y, size), mask, class_mask]
    return Context(*arrays)
