"""Predicting one task at a time, in the user's own units and labels."""

import dataclasses
import functools
import numbers
import os
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Array

from metafun_jax.config.training import Checkpoint
from metafun_jax.core import Context, Prediction
from metafun_jax.errors import MetaFunError
from metafun_jax.layers import State
from metafun_jax.models import Model
from metafun_jax.models.structure import Variables
from metafun_jax.models.wrappers import Scaled
from metafun_jax.predictor import inputs
from metafun_jax.predictor.results import Result, to_result
from metafun_jax.runs.build import ModelFactory
from metafun_jax.runs.trained import TrainedRun

if TYPE_CHECKING:
    import pandas as pd

MAX_ITERS = 100_000


def load(
    workdir: str | os.PathLike[str],
    *,
    checkpoint: Checkpoint = "best",
    model_factory: ModelFactory | None = None,
) -> "Predictor":
    """Opens a run. It needs neither the training data nor its original path, and runs no code."""
    return Predictor(TrainedRun.open(workdir, checkpoint, model_factory))


class Predictor:
    """A trained model with its preprocessing. Inputs are padded, so sizes share compilations."""

    def __init__(self, run: TrainedRun):
        self.config, self.spec, self.step = run.record.config, run.record.spec, run.step
        self._structure = structure = run.structure
        self.weights = jax.device_put(run.weights)

        def adapt(weights: Variables, context: Context, num_iters: int | None) -> State:
            return structure(weights).adapt(context, num_iters=num_iters)

        def predict(weights: Variables, state: State, x: Array) -> Prediction:
            return structure(weights).predict(state, x)

        # These take and give standardised, padded arrays, with any batch axes.
        self.compiled_adapt = jax.jit(adapt, static_argnums=2)
        self.compiled_predict = jax.jit(predict)

    @functools.cached_property
    def model(self) -> Model:
        """The trained NNX module, with the scaling inside, to use within another model."""
        model, spec = self._structure(jax.tree.map(jax.numpy.copy, self.weights)), self.spec
        if spec.x_scaling is None and spec.y_scaling is None:
            return model
        return Scaled(model, spec.x_scaling, spec.y_scaling)

    def adapt(self, x_context: Any, y_context: Any, num_iters: int | None = None) -> "Adapted":
        """Learns one task, to predict any number of times. An empty context gives the prior."""
        context, reader, classes = inputs.read_context(self.spec, x_context, y_context)
        state = self.compiled_adapt(self.weights, context, checked_iters(num_iters))
        return Adapted(self, state, reader, classes)

    def predict(
        self, x_context: Any, y_context: Any, x_target: Any, num_iters: int | None = None
    ) -> Result:
        """`adapt`, then predict: `.mean` and `.std`, or `.labels`, `.probs` and `.classes`."""
        return self.adapt(x_context, y_context, num_iters).predict(x_target)

    def predict_table(
        self, context: "pd.DataFrame", target: "pd.DataFrame", num_iters: int | None = None
    ) -> "pd.DataFrame":
        """`target` with the columns that `metafun predict` adds. The frames may hold many tasks."""
        from metafun_jax.predictor import tables  # Arrays have no need of pandas.

        return tables.predict_frames(self, context, target, num_iters)


@dataclasses.dataclass(frozen=True)
class Adapted:
    """A predictor that has learned one task."""

    predictor: Predictor
    state: State
    reader: inputs.Reader
    possible: inputs.Classes | None

    @property
    def classes(self) -> np.ndarray | None:
        return None if self.possible is None else self.possible.names

    def predict(self, x_target: Any) -> Result:
        predictor = self.predictor
        x = self.reader.targets(x_target)
        # Blocks of one size bound the memory and share one compilation.
        most = 256 if x.ndim > 2 else 4096 if self.classes is None else 1024
        size = min(inputs.bucket(len(x)), most)
        blocks = [
            predictor.compiled_predict(
                predictor.weights, self.state, inputs.padded(x[i : i + size], size)
            )
            for i in range(0, max(len(x), 1), size)
        ]
        prediction = jax.tree.map(lambda *parts: np.concatenate(parts)[: len(x)], *blocks)
        return to_result(prediction, predictor.spec, self.possible)


def checked_iters(num_iters: int | None) -> int | None:
    if num_iters is not None and not (
        isinstance(num_iters, numbers.Integral) and 0 <= num_iters <= MAX_ITERS
    ):
        raise MetaFunError(f"num_iters={num_iters} must be a whole number from 0 to {MAX_ITERS:,}")
    return num_iters
