"""Dense layers, and dropout."""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray


def dense(in_dim: int, out_dim: int, rngs: nnx.Rngs) -> nnx.Linear:
    """A dense layer that starts as the paper's do: Glorot-uniform weights and zero biases."""
    return nnx.Linear(in_dim, out_dim, kernel_init=nnx.initializers.glorot_uniform(), rngs=rngs)


class MLP(nnx.Module):
    """Dense layers of the given widths, with `activation` between them and none after the last."""

    def __init__(
        self,
        in_dim: int,
        widths: Sequence[int],
        *,
        activation: Callable[[Array], Array] = jax.nn.relu,
        rngs: nnx.Rngs,
    ):
        sizes = itertools.pairwise((in_dim, *widths))
        self.layers = nnx.List([dense(before, after, rngs) for before, after in sizes])
        self.activation = activation

    def __call__(self, x: Float[Array, "... in"]) -> Float[Array, "... out"]:
        return self.after_first(self.layers[0](x))

    def after_first(self, hidden: Float[Array, "... width"]) -> Float[Array, "... out"]:
        """The rest of the network, for callers with a cheaper way to the first layer's output."""
        for layer in self.layers[1:]:
            hidden = layer(self.activation(hidden))
        return hidden


def dropout(x: Float[Array, "..."], rate: float, key: PRNGKeyArray | None) -> Float[Array, "..."]:
    """Inverted dropout. With no key, as in evaluation, `x` itself."""
    if key is None or rate == 0:
        return x
    # Hashing is most of the cost, so each 32 random bits serve two inputs.
    bits = jax.random.bits(key, (*x.shape[:-1], (x.shape[-1] + 1) // 2), jnp.uint32)
    halves = jnp.concatenate([bits >> 16, bits & 0xFFFF], -1)[..., : x.shape[-1]]
    return jnp.where(halves >= round(rate * 2**16), x / (1 - rate), 0)


def split_key(key: PRNGKeyArray | None, count: int) -> list[PRNGKeyArray | None]:
    return [None] * count if key is None else list(jax.random.split(key, count))


def own_key(key: PRNGKeyArray | None) -> PRNGKeyArray | None:
    """For a step that passes `key` on as it is, so that a trainer can foresee the later draws."""
    return None if key is None else jax.random.fold_in(key, 2**31 - 1)
