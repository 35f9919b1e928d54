"""Flax NNX modules. They hold only weights: random keys are passed at call time."""

from metafun_jax.layers.encoder import FunctionalEncoder
from metafun_jax.layers.learner import Learner, State
from metafun_jax.layers.mlp import MLP
from metafun_jax.layers.pooling import Pooling
from metafun_jax.layers.updates import Local

__all__ = ["MLP", "FunctionalEncoder", "Learner", "Local", "Pooling", "State"]
