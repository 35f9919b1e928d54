"""Standardisation, learned from the training split."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from metafun_jax.core.distributions import Distribution


class Scaling(NamedTuple):
    """A shift and a scale for each column. On NumPy arrays it works in float64."""

    shift: Any
    scale: Any

    @classmethod
    def fit(cls, values: Float[np.ndarray, "rows columns"]) -> "Scaling":
        """NaN is a gap, and is left out."""
        values = np.asarray(values, np.float64)
        known: Any = ~gaps if (gaps := np.isnan(values)).any() else True
        # Dividing by the magnitude first keeps the squares of huge and tiny values in range.
        magnitude = np.abs(values).max(0, where=known, initial=0)
        magnitude[magnitude == 0] = 1
        unit = values / magnitude
        varies = unit.max(0, where=known, initial=-1) > unit.min(0, where=known, initial=1)
        spread = np.where(varies, unit.std(0, where=known), 1)
        return cls(unit.mean(0, where=known) * magnitude, spread * magnitude)

    def apply(self, values: Any) -> Any:
        """Standardises (points, columns)."""
        return (values - self.shift[None]) / self.scale[None]

    def restore(self, prediction: Distribution) -> Distribution:
        """A prediction of standardised (points, columns), in the original units."""
        return prediction.rescaled(self.shift[None], self.scale[None])

    def inverse(self) -> "Scaling":
        """The scaling whose `apply` undoes this one's."""
        return Scaling(-self.shift / self.scale, 1 / self.scale)
