"""Predicting one task at a time, in the user's own units and labels."""

import dataclasses
import functools
import os
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from metafun_jax.config.training import Checkpoint
from metafun_jax.console import warn
from metafun_jax.layers import State
from metafun_jax.models import Model
from metafun_jax.models.wrappers import Scaled
from metafun_jax.predictor.compiled import UNFAMILIAR, CompiledModel, checked_iters, chunks, joined
from metafun_jax.predictor.inputs import Classes, Reader, bucket, padded, read_context
from metafun_jax.predictor.results import ClassPrediction, RegressionPrediction
from metafun_jax.runs.build import ModelFactory
from metafun_jax.runs.trained import TrainedRun

if TYPE_CHECKING:
    import pandas as pd


def load(
    workdir: str | os.PathLike[str],
    *,
    checkpoint: Checkpoint = "best",
    model_factory: ModelFactory | None = None,
) -> "Predictor":
    """Opens a run. It needs neither the training data nor its original path, and runs no code.

    Args:
      workdir: the run directory.
      checkpoint: which weights to use: "best", "latest" or "initial".
      model_factory: the one that the run was trained with, if any.

    Returns:
      A `Predictor`, as in `mean, std = load("runs/a").predict(x_context, y_context, x_target)`.
    """
    return Predictor(TrainedRun.open(workdir, checkpoint, model_factory))


class Predictor(CompiledModel):
    """A trained model with its preprocessing. Inputs are padded, so sizes share compilations.

    Attributes:
      config: the run's flags.
      step: the training step of the weights.
    """

    @functools.cached_property
    def model(self) -> Model:
        """The trained NNX module, with the scaling inside, to use within another model."""
        scalings = self.spec.x_scaling, self.spec.y_scaling
        # The first use may be inside a user's `jax.jit`, whose tracers must not be kept.
        with jax.ensure_compile_time_eval():
            model = self._structure(jax.tree.map(jax.numpy.copy, self.weights))
            return Scaled(model, *scalings) if any(scalings) else model

    def adapt(self, x_context: Any, y_context: Any, num_iters: int | None = None) -> "Adapted":
        """Learns one task. In regression, an empty context gives the prior.

        Args:
          x_context: (points, inputs), or a data frame or images if the model was trained on them.
          y_context: (points, outputs) numbers, or (points,) labels. NaN marks a gap in some of a
            point's outputs.
          num_iters: iterations T. Defaults to the run's.

        Returns:
          An `Adapted`, whose `predict` can be called any number of times.
        """
        context, reader, classes = read_context(self.spec, self.likelihood, x_context, y_context)
        state = self.compiled_adapt(self.weights, context, checked_iters(num_iters))
        if self.any_unfamiliar(state):
            warn("y_context", [UNFAMILIAR])
        return Adapted(self, state, reader, classes)

    def predict(
        self, x_context: Any, y_context: Any, x_target: Any, num_iters: int | None = None
    ) -> RegressionPrediction | ClassPrediction:
        """`adapt(x_context, y_context, num_iters).predict(x_target)`."""
        return self.adapt(x_context, y_context, num_iters).predict(x_target)

    def predict_table(
        self, context: "pd.DataFrame", target: "pd.DataFrame", num_iters: int | None = None
    ) -> "pd.DataFrame":
        """Predicts the rows of any number of tasks, with a model that was trained on a table.

        Args:
          context: labelled rows, with the columns of the training table.
          target: the rows to predict. They need no outputs or labels.
          num_iters: iterations T. Defaults to the run's.

        Returns:
          `target` with the columns that `metafun predict` adds.
        """
        # This imports pandas, which is slow, and which predicting from arrays does not need.
        from metafun_jax.predictor.tables import predict_frames

        return predict_frames(self, context, target, num_iters)


@dataclasses.dataclass(frozen=True)
class Adapted:
    """A predictor that has learned one task."""

    predictor: Predictor
    state: State
    reader: Reader
    possible: Classes | None

    @property
    def classes(self) -> np.ndarray | None:
        """The labels that the task can have, sorted, or None in regression."""
        return None if self.possible is None else self.possible.names

    def predict(self, x_target: Any) -> RegressionPrediction | ClassPrediction:
        """Predicts the task at new inputs.

        Args:
          x_target: inputs in the form of the context's.

        Returns:
          A `RegressionPrediction` or a `ClassPrediction`, of NumPy arrays.
        """
        predictor, x = self.predictor, self.reader.targets(x_target)
        # Blocks of one size bound the memory and share one compilation.
        most = 256 if x.ndim > 2 else 4096 if self.possible is None else 1024
        size = min(bucket(len(x)), most)
        blocks = [
            predictor.compiled_predict(predictor.weights, self.state, padded(block, size))
            for block in chunks(x, size)
        ]
        prediction = joined(blocks, slice(len(x)))
        if self.possible is None:
            return RegressionPrediction.of(prediction, predictor.spec.y_scaling)
        return ClassPrediction.of(prediction.logits, self.possible)
