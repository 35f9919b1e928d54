"""MetaFun and the baselines. Each is a `Model`: `adapt`, `predict` and a training `loss`."""

from metafun_jax.models.base import Model
from metafun_jax.models.classifier import MetaFunClassifier
from metafun_jax.models.objective import Objective
from metafun_jax.models.process import ProcessRegressor
from metafun_jax.models.regressor import MetaFunRegressor

__all__ = ["MetaFunClassifier", "MetaFunRegressor", "Model", "Objective", "ProcessRegressor"]
