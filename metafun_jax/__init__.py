"""MetaFun in JAX and Flax: few-shot learning by iterative functional updates.

Names are imported on first use, so importing the package costs nothing and starts no backend.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from metafun_jax.config import ClassifierConfig, Config, RegressorConfig, configure
    from metafun_jax.core import (
        Bernoulli,
        Categorical,
        Context,
        Distribution,
        Gaussian,
        NegativeBinomial,
        StudentT,
    )
    from metafun_jax.core.episode import Episode
    from metafun_jax.data.custom import numpy_episodes
    from metafun_jax.errors import Diverged, Interrupted, MetaFunError, RunBusy
    from metafun_jax.evaluation.evaluate import evaluate
    from metafun_jax.layers import FunctionalEncoder
    from metafun_jax.models import MetaFunClassifier, MetaFunRegressor, Model, Objective
    from metafun_jax.predictor import load
    from metafun_jax.predictor.export import export
    from metafun_jax.studies.compare import compare
    from metafun_jax.studies.iterations import iterations
    from metafun_jax.studies.search import search
    from metafun_jax.training.loop import train
    from metafun_jax.training.optimizer import add_input_decay

_MODULES = {
    "config": ("ClassifierConfig", "Config", "RegressorConfig", "configure"),
    "core": ("Categorical", "Context", "Distribution"),
    "core.likelihoods": ("Bernoulli", "Gaussian", "NegativeBinomial", "StudentT"),
    "data.custom": ("numpy_episodes",),
    "core.episode": ("Episode",),
    "errors": ("Diverged", "Interrupted", "MetaFunError", "RunBusy"),
    "layers": ("FunctionalEncoder",),
    "models": ("MetaFunClassifier", "MetaFunRegressor", "Model", "Objective"),
    "predictor": ("load",),
    "predictor.export": ("export",),
    "studies.compare": ("compare",),
    "studies.iterations": ("iterations",),
    "studies.search": ("search",),
    "evaluation.evaluate": ("evaluate",),
    "training.loop": ("train",),
    "training.optimizer": ("add_input_decay",),
}

__all__ = [
    "Bernoulli",
    "Categorical",
    "ClassifierConfig",
    "Config",
    "Context",
    "Distribution",
    "Diverged",
    "Episode",
    "FunctionalEncoder",
    "Gaussian",
    "Interrupted",
    "MetaFunClassifier",
    "MetaFunError",
    "MetaFunRegressor",
    "Model",
    "NegativeBinomial",
    "Objective",
    "RegressorConfig",
    "RunBusy",
    "StudentT",
    "add_input_decay",
    "compare",
    "configure",
    "evaluate",
    "export",
    "iterations",
    "load",
    "numpy_episodes",
    "search",
    "train",
]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
