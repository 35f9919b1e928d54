"""The models. To add one, write its module in `models/`, its options, and its record here."""

from typing import NamedTuple

from metafun_jax.config import baselines, metafun
from metafun_jax.config.sources import Task


class BuiltIn(NamedTuple):
    """One model for one task."""

    config: type[metafun.ModelConfig]  # Its options, and the training that it prefers.
    location: str  # Its class, under `metafun_jax.models`. It is text, as importing it loads JAX.


MODELS: dict[str, dict[Task, BuiltIn]] = {
    "metafun": {
        "regression": BuiltIn(metafun.RegressorConfig, "MetaFunRegressor"),
        "classification": BuiltIn(metafun.ClassifierConfig, "MetaFunClassifier"),
    },
    "process": {"regression": BuiltIn(metafun.ProcessConfig, "ProcessRegressor")},
    "maml": {
        "regression": BuiltIn(baselines.MAMLRegressorConfig, "baselines.MAMLRegressor"),
        "classification": BuiltIn(baselines.MAMLClassifierConfig, "baselines.MAMLClassifier"),
    },
    "cnp": {"regression": BuiltIn(baselines.CNPConfig, "baselines.CNP")},
    "anp": {"regression": BuiltIn(baselines.ANPConfig, "baselines.ANP")},
    "protonet": {"classification": BuiltIn(baselines.ProtoNetConfig, "baselines.ProtoNet")},
    "leo": {"classification": BuiltIn(baselines.LEOConfig, "baselines.LEO")},
    "metaoptnet": {"classification": BuiltIn(baselines.MetaOptNetConfig, "baselines.MetaOptNet")},
}
MODEL_OPTIONS = tuple(each.config for tasks in MODELS.values() for each in tasks.values())
