"""Flax NNX modules, and all that a part of your own needs. Random keys are passed at call time."""

from metafun_jax.core.pooling import Weights
from metafun_jax.layers.encoder import FunctionalEncoder
from metafun_jax.layers.learner import Learner, State
from metafun_jax.layers.mlp import MLP
from metafun_jax.layers.multiscale import RotaryPooling, SpherePooling
from metafun_jax.layers.pooling import AttentionPooling, KernelPooling, Pooling
from metafun_jax.layers.representation import Representation
from metafun_jax.layers.updates import Local

__all__ = [
    "MLP",
    "AttentionPooling",
    "FunctionalEncoder",
    "KernelPooling",
    "Learner",
    "Local",
    "Pooling",
    "Representation",
    "RotaryPooling",
    "SpherePooling",
    "State",
    "Weights",
]
