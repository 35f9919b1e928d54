"""Predictions in the user's own units and labels."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Shaped

from metafun_jax.core import Distribution
from metafun_jax.core.scaling import Scaling
from metafun_jax.data import arrays
from metafun_jax.data.host import on_host
from metafun_jax.errors import MetaFunError
from metafun_jax.predictor.inputs import Classes, bucket

MAX_PROBABILITIES = 2**28  # Target rows times classes.

Outputs = Float[np.ndarray, "targets outputs"]


class _Moments(NamedTuple):
    mean: Outputs
    std: Outputs | None


class RegressionPrediction(_Moments):
    """The model's distribution of each target, in the user's units. It unpacks as `mean, std`.

    Its methods work in float64, so outputs that are far from 0 keep their digits.

    Attributes:
      mean: (targets, outputs).
      std: the same shape, or None for a model with no uncertainty.
      distribution: the instance of the model's likelihood, with any further parameters.
    """

    distribution: Distribution

    @classmethod
    def of(cls, standardised: Distribution, scaling: Scaling | None) -> "RegressionPrediction":
        """From a model's prediction, and the `scaling` of the outputs that it was trained on."""
        _check_finite(standardised.mean, standardised.std)
        with jax.enable_x64(True):
            distribution = scaling.restore(standardised) if scaling else standardised
        mean, std = distribution.mean, distribution.std
        result = cls(np.asarray(mean), None if std is None else np.asarray(std))
        result.distribution = distribution
        return result

    def log_prob(self, y: Any) -> Float[np.ndarray, " targets"]:
        """The log-likelihood of each target's outputs.

        Args:
          y: (targets, outputs), or (targets,) if there is one output.

        Returns:
          (targets,): log-densities, or for a discrete likelihood log-probabilities.
        """
        y = arrays.numbers(y, "y", self.mean.shape[1])
        if len(y) != len(self.mean):
            raise MetaFunError(f"y has {len(y):,} rows, but there are {len(self.mean):,} targets")
        return self._ask(_log_prob, self._padded(y))[: len(y)]

    def quantile(self, q: float) -> Outputs:
        """The value that each output stays at or below with probability `q`.

        Args:
          q: one number between 0 and 1.

        Returns:
          (targets, outputs).
        """
        if not (isinstance(q, numbers.Real) and 0 < float(q) < 1):
            raise MetaFunError(f"q={q!r} must be one number above 0 and below 1")
        return self._ask(_quantile, float(q))[: len(self.mean)]

    def sample(self, num_samples: int = 1, seed: int | None = None) -> np.ndarray:
        """Draws each target independently of the others.

        Args:
          num_samples: how many draws of each.
          seed: a whole number that fixes the draws. Without one, each call gives new ones.

        Returns:
          (samples, targets, outputs).
        """
        for name, value in (("num_samples", num_samples), ("seed", seed or 0)):
            if not (isinstance(value, numbers.Integral) and value >= 0):
                raise MetaFunError(f"{name}={value!r} must be a whole number, 0 or more")
        seeds = np.random.default_rng(seed).integers(2**63, size=num_samples)
        return self._ask(_sample, seeds)[:, : len(self.mean)]

    def columns(self, outputs: Sequence[str]) -> dict[str, np.ndarray]:
        """The columns that a table of predictions gains, given the names of the `outputs`."""
        return {
            f"{name}_{part}": values[:, index]
            for index, name in enumerate(outputs)
            for part, values in self._asdict().items()
            if values is not None
        }

    def _ask(self, question: Callable[[Distribution, Any], Array], argument: Any) -> np.ndarray:
        if self.std is None:
            raise MetaFunError(
                "this model predicts no uncertainty, so it has only a mean; train one with a "
                "likelihood, such as --model=metafun --loss=gaussian"
            )
        with jax.enable_x64(True), on_host():  # A TPU has no float64.
            return np.array(question(jax.tree.map(self._padded, self.distribution), argument))

    def _padded(self, values: Any) -> Outputs:
        """In float64, with its rows repeated up to a size that shares a compilation."""
        targets, outputs = self.mean.shape
        return np.resize(np.asarray(values, np.float64), (bucket(targets), outputs))


_log_prob = jax.jit(lambda distribution, y: distribution.log_prob(y))
_quantile = jax.jit(lambda distribution, q: distribution.quantile(q))


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, 0))
def _sample(distribution: Distribution, seed: Array) -> Array:
    return distribution.sample(jax.random.key(seed))


class ClassPrediction(NamedTuple):
    """The model's probabilities of each target's class, in the user's labels.

    Attributes:
      labels: (targets,), the most probable class of each.
      probs: (targets, classes).
      classes: the task's labels, sorted. They name the columns of `probs`.
    """

    labels: Shaped[np.ndarray, " targets"]
    probs: Float[np.ndarray, "targets classes"]
    classes: Shaped[np.ndarray, " classes"]

    @classmethod
    def of(cls, logits: Any, classes: Classes) -> "ClassPrediction":
        """From a model's (targets, ways) logits for one task."""
        _check_finite(logits)
        logits = logits[:, classes.numbers]
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        probs = weights / weights.sum(-1, keepdims=True)
        return cls(classes.names[logits.argmax(-1)], probs, classes.names)

    def columns(self) -> dict[str, Any]:
        """The columns that a table of predictions gains."""
        probs = {f"prob_{name}": self.probs[:, index] for index, name in enumerate(self.classes)}
        return {"predicted_label": self.labels} | probs


def check_probabilities(rows: int, classes: int, name: str) -> None:
    if rows * classes > MAX_PROBABILITIES:
        raise MetaFunError(
            f"{rows:,} rows by {classes:,} classes is more than {MAX_PROBABILITIES:,} "
            f"probabilities; predict {name} in parts"
        )


def _check_finite(*parts: Any) -> None:
    if not all(part is None or np.isfinite(part).all() for part in parts):
        raise MetaFunError(
            "the prediction is not finite: the inputs or outputs are far outside the training "
            "range, or num_iters is too large for this model"
        )
