"""What a forecasting model knows of time. Predicting from arrays needs this, but not pandas."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from metafun_jax.console import counted
from metafun_jax.data.dataset import Spec

SLACK = 1 + 1e-5  # Keeps a time at exactly the horizon from being lost to rounding.


@dataclasses.dataclass(frozen=True)
class Forecast:
    order: str  # The order column.
    feature: int  # Its place among the features.
    horizon: float  # In its units.
    window: int  # How many of the latest rows make the context.
    y_change: Sequence[float]  # Typical change within the horizon, in standardised units.

    @classmethod
    def of(cls, spec: Spec) -> "Forecast | None":
        stored = spec.format.get("forecast")
        return cls(**stored) if stored else None

    def out_of_reach(self, ahead: Float[np.ndarray, " targets"]) -> list[str]:
        """Notes on the targets that training never asked for, by their lead on the context."""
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
