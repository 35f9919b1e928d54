"""Using a trained run: load, predict and export."""

from metafun_jax.predictor.predictor import Adapted, Predictor, load
from metafun_jax.predictor.results import ClassPrediction, RegressionPrediction

__all__ = ["Adapted", "ClassPrediction", "Predictor", "RegressionPrediction", "load"]
