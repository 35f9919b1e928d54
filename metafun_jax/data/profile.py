"""What the training rows of a table show about its columns, beyond their means and spreads."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from metafun_jax.core.scaling import Scaling
from metafun_jax.core.warping import LINEAR, Warp

Columns = Float[np.ndarray, "rows columns"]
Tasks = Int[np.ndarray, " rows"]

_MOST_ROWS = 20_000  # Enough for these statistics.
_FEW_VALUES = 12
_SKEWED = 1.5
_NARROWEST = 1e-5  # Of a column's spread. Standardised in float32, it has no finer detail.
_WORTH = 0.1  # The gain in log-likelihood a row that settles a choice of units.
_BLUR = 5.0  # Its variance, times the tasks, over the inputs that get it.


class Profile(NamedTuple):
    """It is in standardised units.

    Attributes:
      x_warp: for skewed inputs, if there are any.
      y_warp: the same for the outputs.
      blur: for each input, the std of the noise that it gets in training, once for a whole task.
      tasks: how many training has.
      repeats: whether tasks often hold equal rows, which are then no copies.
    """

    x_warp: Warp | None
    y_warp: Warp | None
    blur: Float[np.ndarray, " inputs"]
    tasks: int
    repeats: bool

    @classmethod
    def fit(
        cls, x: Columns, y: Columns, task: Tasks, x_scaling: Scaling, y_scaling: Scaling
    ) -> "Profile":
        """From rows in order of task, with `x` standardised and `y` in the user's units."""
        tasks = len(np.unique(task))
        # Runs of rows from all over the table keep some of each task's rows together.
        chosen = np.arange(len(x)) // 50 % (len(x) // _MOST_ROWS + 1) == 0
        x, y = x[chosen].astype(np.float64), y_scaling.apply(y[chosen])
        task = np.unique(task[chosen], return_inverse=True)[1]
        x_zero, y_zero = (scaling.inverse().shift for scaling in (x_scaling, y_scaling))
        x_width = np.array([_input_width(column) for column in (x - x_zero).T])
        skewed = x_width < LINEAR

        def best_outputs(x: Columns) -> tuple[float, np.ndarray]:
            curved = np.concatenate([x, x[:, skewed] ** 2], 1)
            fits = np.array([_output_width(curved, column, task) for column in (y - y_zero).T])
            return fits[:, 0].mean(), fits[:, 1]

        fit, y_width = best_outputs(warped := _warped(x, x_zero, x_width))
        # Skewed inputs are warped, unless the outputs clearly follow them as they are.
        if skewed.any() and (plain := best_outputs(x))[0] > fit + _WORTH:
            warped, x_width, y_width = x, np.full_like(x_width, LINEAR), plain[1]
        rows = np.nan_to_num(np.column_stack([task, x, y]))
        distinct = len(set(map(bytes, rows)))
        x_warp, y_warp = _warp(x, x_zero, x_width), _warp(y, y_zero, y_width)
        return cls(x_warp, y_warp, _blur(warped, task, tasks), tasks, distinct < 0.99 * len(rows))

    def to_json(self) -> dict[str, Any]:
        return {name: np.array(value).tolist() for name, value in self._asdict().items()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Profile":
        x, y = (stored[name] and Warp(*np.array(stored[name])) for name in ("x_warp", "y_warp"))
        return cls(x, y, np.array(stored["blur"]), stored["tasks"], stored["repeats"])


def has_few_values(values: Float[np.ndarray, " rows"]) -> bool:
    """Whether they are like ratings, or 0s and 1s. A density can then gain without limit."""
    return len(np.unique(values)) <= _FEW_VALUES


def _input_width(values: Float[np.ndarray, " rows"]) -> float:
    """Narrow enough to spread out the small values of a skewed input that is never negative."""
    positive, centred = values[values > _NARROWEST / 10], values - values.mean()
    if values.min() < -_NARROWEST or len(np.unique(positive)) < 8:
        return LINEAR
    if np.mean(centred**3) < _SKEWED * centred.std() ** 3:
        return LINEAR
    return max(np.quantile(positive, 0.05) / 4, _NARROWEST)


def _output_width(x: Columns, y: Float[np.ndarray, " rows"], task: Tasks) -> tuple[float, float]:
    """The best log-likelihood a row of a linear fit within tasks, and the width that gives it."""
    known = ~np.isnan(y)
    x, y, task = x[known], y[known], task[known]
    if not len(sizes := np.abs(y[np.abs(y) > _NARROWEST / 10])):
        return 0.0, LINEAR
    # A narrower warp would gain from nothing but setting the zeros apart.
    least = max(np.quantile(sizes, max(1 - len(sizes) / len(y), 0.01)), _NARROWEST)
    widths = np.append(LINEAR, least * 3.0 ** np.arange(0 if has_few_values(y) else 8))
    x, z = _within(x, task), _within(widths * np.arcsinh(y[:, None] / widths), task)
    residuals = z - x @ np.linalg.solve(x.T @ x + 1e-3 * np.eye(x.shape[1]), x.T @ z)
    fits = -np.log(residuals.std(0) + 1e-12) - np.log(np.hypot(1, y[:, None] / widths)).mean(0)
    # An output that is never negative needs less reason, if plain intervals would cross zero.
    lower = y - residuals[:, 0] - 2 * residuals[:, 0].std()
    crosses = y.min() > -_NARROWEST and np.mean(lower < 0) > 0.05
    best = np.argmax(fits - (_WORTH / 10 if crosses else _WORTH) * (widths < LINEAR))
    return fits[best], widths[best]


def _blur(x: Columns, task: Tasks, tasks: int) -> Float[np.ndarray, " inputs"]:
    """Inputs that are fixed within a task, such as a patient's weight, let a model learn the
    training tasks by heart. Noise prevents it. More such inputs, or fewer tasks, need more."""
    fixed: Bool[np.ndarray, " inputs"] = _within(x, task).var(0) < 0.1 * x.var(0)
    return fixed * x.std(0) * min(np.sqrt(_BLUR * fixed.sum() / tasks), 2)


def _within(values: Columns, task: Tasks) -> Columns:
    """The values less their task's mean."""
    _, start, size = np.unique(task, return_index=True, return_counts=True)
    return values - np.repeat(np.add.reduceat(values, start) / size[:, None], size, 0)


def _warp(values: Columns, zero: np.ndarray, width: np.ndarray) -> Warp | None:
    if (linear := width == LINEAR).all():
        return None
    origin = np.where(linear, 0, zero)
    shift, scale = Scaling.fit(np.arcsinh((values - origin) / width))
    return Warp(origin, width, np.where(linear, 0, shift), np.where(linear, 1 / LINEAR, scale))


def _warped(values: Columns, zero: np.ndarray, width: np.ndarray) -> Columns:
    if (warp := _warp(values, zero, width)) is None:
        return values
    return (np.arcsinh((values - warp.origin) / width) - warp.shift) / warp.scale
