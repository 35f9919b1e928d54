"""Small pieces that several baselines use."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PyTree

from metafun_jax.core import unroll
from metafun_jax.layers.mlp import MLP


def descend(
    loss: Callable[[PyTree], Float[Array, ""]],
    start: PyTree,
    step_sizes: PyTree,
    count: int,
    history: bool = False,
) -> PyTree:
    """`count` steps of gradient descent, which an outer gradient passes through."""

    def step(weights: PyTree) -> PyTree:
        gradients = jax.grad(loss)(weights)
        return jax.tree.map(lambda w, size, g: w - size * g, weights, step_sizes, gradients)

    return unroll(step, start, count, history=history)


def input_mlp(in_dim: int, widths: Sequence[int], rngs: nnx.Rngs) -> MLP:
    """An MLP for a few standardised inputs, whose first units bend all over their range.

    With zero biases all would bend at the origin, and training is slow to move them apart.
    """
    mlp = MLP(in_dim, widths, activation=jax.nn.silu, rngs=rngs)
    mlp.layers[0] = nnx.Linear(in_dim, widths[0], bias_init=nnx.initializers.normal(1.0), rngs=rngs)
    return mlp


def identity_layer(width: int, rngs: nnx.Rngs) -> nnx.Linear:
    """A linear embedding that starts by keeping the features, which are already good."""
    return nnx.Linear(width, width, kernel_init=lambda *_: jnp.eye(width), rngs=rngs)
