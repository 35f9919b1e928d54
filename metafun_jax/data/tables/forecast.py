"""What a forecasting model knows of time. Predicting from arrays needs this, but not pandas."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from metafun_jax.console import counted
from metafun_jax.data.dataset import Spec
from metafun_jax.errors import MetaFunError

SLACK = 1 + 1e-5  # Keeps a time at exactly the horizon from being lost to rounding.


@dataclasses.dataclass(frozen=True)
class Forecast:
    order: str  # The order column.
    feature: int  # Its place among the features.
    horizon: float  # In its units.
    window: int  # How many of the latest rows make the context.
    y_change: Sequence[float]  # Typical change within the horizon, in standardised units.
    replicates: bool  # Whether a training task had many rows that share their time.

    @classmethod
    def of(cls, spec: Spec) -> "Forecast | None":
        stored = spec.format.get("forecast")
        return cls(**stored) if stored else None

    def check_one_series(self, time: Float[np.ndarray, " rows"], y: np.ndarray, name: str) -> None:
        """For a context that names no task. Rows that are copies of others do no harm."""
        if self.replicates or len(np.unique(time)) == len(time):
            return
        time = np.unique(np.column_stack([time, y]), axis=0)[:, 0]
        if in_doubled_task(np.zeros(len(time), int), time).any():
            raise MetaFunError(
                f"{name} has different outputs for the same {self.order!r}, as several tasks "
                "would, and no training task did; name each row's task, or average those rows"
            )

    def ahead(
        self, x: Float[np.ndarray, "rows inputs"], now: float | np.ndarray
    ) -> Float[np.ndarray, " rows"]:
        """How long after `now` each row is, in the order column's units."""
        return x[:, self.feature] - now

    def out_of_reach(
        self, x: Float[np.ndarray, "rows inputs"], now: float | np.ndarray
    ) -> list[str]:
        """Notes on the targets `x` that lie where training never asked for a forecast."""
        ahead = self.ahead(x, now)
        cases = {
            f"more than the horizon, {self.horizon:g}, after": ahead > self.horizon * SLACK,
            "not after": ahead <= 0,
        }
        return [
            f"{self.order!r} is {case} the context's last in {counted(rows.sum(), 'row')}; the "
            "model was not trained for that, so trust neither the mean nor the std there"
            for case, rows in cases.items()
            if rows.any()
        ]


def in_doubled_task(
    task: Int[np.ndarray, " rows"], time: Float[np.ndarray, " rows"]
) -> Bool[np.ndarray, " rows"]:
    """Which rows are in a task that repeats its times twice or more, and in a fifth of its rows."""
    order, sizes = np.lexsort([time, task]), np.bincount(task)
    repeated = order[1:][(np.diff(task[order]) == 0) & (np.diff(time[order]) == 0)]
    repeats = np.bincount(task[repeated], minlength=len(sizes))
    return ((repeats > 1) & (5 * repeats >= sizes))[task]
