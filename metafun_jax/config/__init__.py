"""Typed options and presets. Nothing here imports JAX, so `--help` is instant."""

from metafun_jax.config.data import DataConfig
from metafun_jax.config.metafun import ClassifierConfig, ModelConfig, ProcessConfig, RegressorConfig
from metafun_jax.config.options import Range
from metafun_jax.config.resolve import Config, configure
from metafun_jax.config.sources import Task
from metafun_jax.config.training import EvalConfig, TrainingConfig

__all__ = [
    "ClassifierConfig",
    "Config",
    "DataConfig",
    "EvalConfig",
    "ModelConfig",
    "ProcessConfig",
    "Range",
    "RegressorConfig",
    "Task",
    "TrainingConfig",
    "configure",
]
