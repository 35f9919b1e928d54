"""Finn, Abbeel and Levine, "Model-Agnostic Meta-Learning" (2017), with second-order gradients."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from metafun_jax.config.baselines import MAMLClassifierConfig, MAMLRegressorConfig
from metafun_jax.core import Categorical, Context, Gaussian, masked_mean
from metafun_jax.layers.mlp import MLP
from metafun_jax.models.base import Model
from metafun_jax.models.baselines.classifier import FeatureClassifier, context_loss
from metafun_jax.models.baselines.parts import descend, identity_layer, input_mlp

# The embedding's step size, as a share of the head's, which has to grow from zero.
_EMBEDDING_STEP = 0.01


class InnerLoop(nnx.Module):
    """Gradient descent with a learned step size for each array of weights."""

    def __init__(self, step_sizes: list[float]):
        self.log_step_sizes = nnx.Param(jnp.array([math.log(size) for size in step_sizes]))

    def __call__(
        self, loss: Callable[[PyTree], Array], start: PyTree, count: int, history: bool
    ) -> PyTree:
        sizes = jnp.exp(self.log_step_sizes[...])
        step_sizes = jax.tree.unflatten(jax.tree.structure(start), sizes)
        return descend(loss, start, step_sizes, count, history)


class MAMLRegressor(Model):
    """Adapts all of an MLP to the context's squared error. It predicts no std."""

    def __init__(self, x_dim: int, y_dim: int, config: MAMLRegressorConfig, *, rngs: nnx.Rngs):
        self.num_iters = config.num_iters
        self.network = input_mlp(x_dim, [*[config.hidden_dim] * config.num_layers, y_dim], rngs)
        self.inner_loop = InnerLoop([config.step_size for _ in jax.tree.leaves(self.network)])

    def adapt_task(
        self, context: Context, num_iters: int, history: bool, key: PRNGKeyArray | None
    ) -> tuple[None, MLP]:
        def loss(network: MLP) -> Array:
            return masked_mean(Gaussian(network(context.x)).loss(context.y), context.mask)

        return None, self.inner_loop(loss, self.network, num_iters, history)

    def predict_task(
        self, memory: None, adapted: MLP, x: Array, key: PRNGKeyArray | None
    ) -> Gaussian:
        return Gaussian(adapted(x))


Network = tuple[nnx.Linear, Float[Array, "*history width ways"]]  # An embedding and a head.


class MAMLClassifier(FeatureClassifier):
    """Adapts an embedding and a linear head to the context's cross-entropy.

    The head starts at zero in every task, so it has as many columns as the task has classes, and
    their order does not matter. Masked classes get no gradient.
    """

    def __init__(self, x_dim: int, config: MAMLClassifierConfig, *, rngs: nnx.Rngs):
        super().__init__(x_dim, config)
        self.num_iters = config.num_iters
        self.embedding = identity_layer(self.width, rngs)
        shares = [*(_EMBEDDING_STEP for _ in jax.tree.leaves(self.embedding)), 1.0]
        self.inner_loop = InnerLoop([config.step_size * share for share in shares])

    def adapt_task(
        self, context: Context, num_iters: int, history: bool, key: PRNGKeyArray | None
    ) -> tuple[Array, Network]:
        x, one_hot, class_mask = self.read(context, key)
        start = (self.embedding, jnp.zeros_like(x.T @ one_hot))
        return class_mask, self.inner_loop(
            lambda network: context_loss(_logits(network, x), context), start, num_iters, history
        )

    def predict_task(
        self, memory: Array, adapted: Network, x: Array, key: PRNGKeyArray | None
    ) -> Categorical:
        return Categorical.masked(_logits(adapted, self.features(x, key)), memory)


def _logits(network: Network, x: Float[Array, "points width"]) -> Float[Array, "points ways"]:
    """embedding(x) @ head, in the order that is cheaper with fewer classes than points."""
    embedding, head = network
    assert embedding.bias is not None
    return x @ (embedding.kernel[...] @ head) + (embedding.bias[...] @ head)[None]
