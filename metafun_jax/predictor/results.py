"""Predictions in the user's own units and labels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Shaped

from metafun_jax.core import Categorical, Prediction
from metafun_jax.data.dataset import Spec
from metafun_jax.errors import MetaFunError
from metafun_jax.predictor.inputs import Classes

MAX_PROBABILITIES = 2**28  # Target rows times classes.


class RegressionPrediction(NamedTuple):
    mean: Float[np.ndarray, "targets outputs"]
    std: Float[np.ndarray, "targets outputs"] | None


class ClassPrediction(NamedTuple):
    labels: Shaped[np.ndarray, " targets"]
    probs: Float[np.ndarray, "targets classes"]
    classes: Shaped[np.ndarray, " classes"]  # The task's labels, sorted: the columns of `probs`.


Result = RegressionPrediction | ClassPrediction


def to_result(prediction: Prediction, spec: Spec, classes: Classes | None) -> Result:
    """From the model's output for one task's real targets, as NumPy arrays."""
    if not all(part is None or np.isfinite(np.asarray(part)).all() for part in prediction):
        raise MetaFunError(
            "the prediction is not finite: the inputs or outputs are far outside the training "
            "range, or num_iters is too large for this model"
        )
    if isinstance(prediction, Categorical):
        assert classes is not None
        logits = np.asarray(prediction.logits)[:, classes.numbers]
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        probs = weights / weights.sum(-1, keepdims=True)
        return ClassPrediction(classes.names[logits.argmax(-1)], probs, classes.names)
    mean, std = prediction if spec.y_scaling is None else spec.y_scaling.restore(prediction)
    return RegressionPrediction(np.asarray(mean), None if std is None else np.asarray(std))


def regression_columns(
    mean: np.ndarray, std: np.ndarray | None, outputs: Sequence[str]
) -> dict[str, np.ndarray]:
    """The columns that a regression adds to an output table."""
    return {
        f"{name}_{part}": values[:, index]
        for index, name in enumerate(outputs)
        for part, values in (("mean", mean), ("std", std))
        if values is not None
    }


def class_columns(labels: Any, probs: np.ndarray, classes: np.ndarray) -> dict[str, Any]:
    """The columns that a classification adds to an output table."""
    return {"predicted_label": labels} | {
        f"prob_{name}": probs[:, index] for index, name in enumerate(classes)
    }


def check_probabilities(rows: int, classes: int, name: str) -> None:
    if rows * classes > MAX_PROBABILITIES:
        raise MetaFunError(
            f"{rows:,} rows by {classes:,} classes is more than {MAX_PROBABILITIES:,} "
            f"probabilities; predict {name} in parts"
        )
