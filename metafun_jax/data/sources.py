"""Reading data, and encoding a user's inputs. A module is imported only when it is used."""

import importlib
from typing import Any

import numpy as np

from metafun_jax.config import DataConfig
from metafun_jax.data import custom
from metafun_jax.data.dataset import Dataset, Spec
from metafun_jax.errors import MetaFunError

# Modules with `encode_inputs(spec, x, name) -> array`, from users' inputs to unscaled arrays.
FORMATS = {"arrays": "arrays", "table": "tables.encoding", "images": "images.pixels"}


def load_dataset(
    config: DataConfig, spec: Spec | None = None, episode_fn: custom.EpisodeFunction | None = None
) -> Dataset:
    """Reads the data. Given a trained model's `spec`, it keeps that preprocessing."""
    if (config.source.kind == "custom") != (episode_fn is not None):
        raise MetaFunError(
            "an episode_fn, passed as episode_fn= or --episode_fn=module:name, goes with "
            f"data='custom:regression' or 'custom:classification'; here data is {config.data!r} "
            f"and episode_fn is {'given' if episode_fn else 'missing'}"
        )
    if spec is not None and spec.task != config.task:
        raise MetaFunError(f"{config.data} is for {config.task}, but the model for {spec.task}")
    if episode_fn is not None:
        return custom.load(config, spec, episode_fn)
    return _module(config.source.module).load(config, spec)


def encode_inputs(spec: Spec, x: Any, name: str) -> np.ndarray:
    return _module(FORMATS[spec.format["kind"]]).encode_inputs(spec, x, name)


def _module(name: str) -> Any:
    return importlib.import_module(f"metafun_jax.data.{name}")
