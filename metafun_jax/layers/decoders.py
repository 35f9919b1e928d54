"""Decoders: `decoder(representation, key)` gives logits, or what a likelihood reads."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from metafun_jax.layers.mlp import MLP, dense, dropout
from metafun_jax.layers.representation import Representation
from metafun_jax.layers.residual import ResidualNetwork

Key = PRNGKeyArray | None
Raw = Float[Array, "points raw"]
Decoder = Callable[[Representation, Key], Raw]

_MIN_STD = 1e-10

_BUMPS = np.linspace(-2, 2, 16, dtype=np.float32)  # Their centres, in standardised units.


class ResidualDecoder(nnx.Module):
    """A `ResidualNetwork` of r, x and the pooling's density features."""

    def __init__(self, network: ResidualNetwork):
        self.network = network

    def __call__(self, representation: Representation, key: Key) -> Raw:
        return self.network(representation.value(), representation.x, representation.density)


class PriorHead(nnx.Module):
    """What to add to a decoder's output if the context is empty: a sum of bumps along each input.

    r is then the same everywhere, and a decoder that `input_decay` holds back can hardly see x.
    """

    def __init__(self, x_dim: int, raw_dim: int):
        self.heights = nnx.Param(jnp.zeros((x_dim * len(_BUMPS), raw_dim)))

    def __call__(self, x: Float[Array, "points inputs"], mask: Bool[Array, " context"]) -> Raw:
        bumps = jnp.exp(-jnp.minimum(((x[..., None] - _BUMPS[None, None]) / 0.4) ** 2, 30))
        heights = jnp.where(mask.any(), 0, self.heights[...])
        return bumps.reshape(x.shape[0], len(heights)) @ heights


class ConditionedDecoder(nnx.Module):
    """An MLP of x, and of any density features, whose every layer also reads r."""

    def __init__(self, in_dim: int, repr_dim: int, widths: list[int], *, rngs: nnx.Rngs):
        sizes = itertools.pairwise((in_dim, *widths))
        self.layers = nnx.List([dense(before + repr_dim, after, rngs) for before, after in sizes])

    def __call__(self, representation: Representation, key: Key) -> Raw:
        r = representation.value()
        hidden = self.layers[0](jnp.concatenate([r, representation.x, representation.density], -1))
        for layer in self.layers[1:]:
            hidden = layer(jnp.concatenate([jax.nn.relu(hidden), r], -1))
        return hidden


class HypernetworkDecoder(nnx.Module):
    """An MLP of r(x) gives the weights of a predictor, of the given widths, that reads x."""

    def __init__(
        self, x_dim: int, repr_dim: int, hidden: list[int], widths: list[int], *, rngs: nnx.Rngs
    ):
        self.sizes = tuple(itertools.pairwise((x_dim, *widths)))
        count = sum((before + 1) * after for before, after in self.sizes)
        self.mlp = MLP(repr_dim, [*hidden, count], rngs=rngs)

    def __call__(self, representation: Representation, key: Key) -> Raw:
        ends = list(itertools.accumulate((before + 1) * after for before, after in self.sizes))
        layers = jnp.split(self.mlp(representation.value()), ends[:-1], axis=-1)
        hidden = representation.x
        for index, (weights, (before, after)) in enumerate(zip(layers, self.sizes, strict=True)):
            # The matrix comes row by row and then the bias, which is the row of a constant input.
            inputs = jnp.pad(
                jax.nn.relu(hidden) if index else hidden, ((0, 0), (0, 1)), constant_values=1
            )
            hidden = jnp.einsum("pi,pio->po", inputs, weights.reshape(-1, before + 1, after))
        return hidden


class IdentityDecoder(nnx.Module):
    """r(x) is the prediction itself. For classes it has one channel each."""

    def __call__(self, representation: Representation, key: Key) -> Raw:
        r = representation.value()
        return r if representation.class_mask is None else r[..., 0]


class ScaledDecoder(nnx.Module):
    """Logits are r(x) times a learned scale, which calibrates the probabilities."""

    def __init__(self) -> None:
        self.log_scale = nnx.Param(jnp.log(jnp.float32(1.75)))

    def __call__(self, representation: Representation, key: Key) -> Raw:
        return jnp.exp(self.log_scale[...]) * representation.value()[..., 0]


class LinearWeightsDecoder(nnx.Module):
    """r_c(x) gives the mean and the spread of a weight vector w_c, and logit_c = x . w_c.

    The weights themselves are never formed. With a key, x gets dropout and w_c Gaussian noise,
    which reaches the logit as a single Gaussian.
    """

    def __init__(self, x_dim: int, repr_dim: int, dropout: float, *, rngs: nnx.Rngs):
        self.layer = dense(repr_dim, 2 * x_dim, rngs)
        self.dropout = dropout

    def __call__(self, representation: Representation, key: Key) -> Raw:
        assert self.layer.bias is not None and representation.class_mask is not None
        mean_kernel, spread_kernel = jnp.split(self.layer.kernel[...], 2, axis=1)
        mean_bias, spread_bias = jnp.split(self.layer.bias[...], 2)
        x = representation.x
        if key is not None:
            key, dropout_key = jax.random.split(key)
            x = dropout(x, self.dropout, dropout_key)
        logits = representation.dot(mean_kernel, x) + (x @ mean_bias)[:, None]
        if key is None:
            return logits

        spread = representation.times(spread_kernel) + spread_bias[None, None]
        offset = jnp.sqrt(2 / (x.shape[-1] + representation.class_mask.sum()))
        std = jnp.maximum(jnp.exp(spread) - 1 + offset, _MIN_STD)
        variance = jnp.sum((x[:, None] * std) ** 2, -1)
        # Padding has no variance, and the square root has no gradient at 0.
        noise = jnp.sqrt(jnp.maximum(variance, 1e-30)) * jax.random.normal(key, logits.shape)
        return logits + noise
