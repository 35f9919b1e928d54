"""Local updates: `update(r, local)` gives u at every context point.

r is (points, channels) in regression and (points, ways, channels) in classification. In the first
iteration, an axis along which r0 does not vary has length 1. u always has the full shape.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from metafun_jax.core import Categorical, Context, Pool, Prediction, masked_mean
from metafun_jax.core.cpu import narrow_product
from metafun_jax.layers.mlp import MLP
from metafun_jax.layers.residual import ResidualNetwork


@dataclasses.dataclass(frozen=True, eq=False)
class Local:
    """What an update may read besides r. An encoder used alone has no `decode` and no `loss`.

    Attributes:
      context: one task's points. A regressor's y is on the likelihood's link scale, less the trend.
      density: the pooling's features of how much data is near each point.
      effect: from an update u to the change that it would make to r at these points.
      decode: from r to the prediction at these points, less the trend.
      loss: from r to the mean loss on the context.
    """

    context: Context
    density: Float[Array, "points features"]
    effect: Callable[[Array], Array]
    decode: Callable[[Array], Prediction]
    loss: Callable[[Array], Float[Array, ""]]

    def expand(self, r: Array) -> Array:
        """r with its full shape."""
        classes = () if self.context.class_mask is None else self.context.class_mask.shape
        return jnp.broadcast_to(r, (*self.context.mask.shape, *classes, r.shape[-1]))


Update = Callable[[Array, Local], Array]


class RegressionUpdate(nnx.Module):
    """An MLP of r, y, x and the pooling's density features, if it has any."""

    def __init__(self, mlp: MLP):
        self.mlp = mlp

    def __call__(
        self, r: Float[Array, "#points channels"], local: Local
    ) -> Float[Array, "points channels"]:
        return _of_parts(self.mlp, r, self._side(local))

    def shortcut(self, iterate: Callable, local: Local, pool: Pool, initial: Array) -> Any:
        """Returns `iterate` of this update with a layer less in each iteration, if that pays.

        The last layer, the pooling and the next iteration's first layer are all linear. So the
        hidden units can be totalled in place of u, and those two layers multiplied into one.
        """
        first, *middle = self.mlp.layers
        if not middle or 2 * (last := middle.pop()).out_features <= last.in_features:
            return None
        read, shift = _first_layer(first, last.out_features, self._side(local))
        assert last.bias is not None
        write = jnp.concatenate([last.kernel[...], last.bias[None]])
        both = write @ read

        def hidden_units(from_r: Array) -> Array:
            hidden = self.mlp.activation(from_r + shift)
            for layer in middle:
                hidden = self.mlp.activation(layer(hidden))
            return jnp.pad(hidden, ((0, 0), (0, 1)), constant_values=1)  # The 1 is for the bias.

        parts = hidden_units, lambda total: pool(total @ both), initial @ read
        return lambda count, **options: iterate(*parts, num_iters=count, **options) @ write

    def _side(self, local: Local) -> Float[Array, "points side"]:
        return jnp.concatenate([local.context.y, local.context.x, local.density], -1)


class ResidualUpdate(nnx.Module):
    """A `ResidualNetwork` of r, x, y and the pooling's density features."""

    def __init__(self, network: ResidualNetwork):
        self.network = network

    def __call__(
        self, r: Float[Array, "#points channels"], local: Local
    ) -> Float[Array, "points channels"]:
        # Only y tells the update about the task, so it starts with more weight than the others.
        side = jnp.concatenate([3 * local.context.y, local.density], -1)
        return self.network(r, local.context.x, side)


class ClassificationUpdate(nnx.Module):
    """u_c = u+(h_c) for a point's own class and u-(h_c) for the others.

    h_c joins m_c = m(r_c) with the mean of m over the classes.
    """

    def __init__(self, repr_dim: int, hidden_dim: int, num_layers: int, *, rngs: nnx.Rngs):
        hidden = [hidden_dim] * num_layers
        self.message = MLP(repr_dim, hidden, rngs=rngs)
        self.positive = MLP(2 * hidden_dim, [*hidden, repr_dim], rngs=rngs)
        self.negative = MLP(2 * hidden_dim, [*hidden, repr_dim], rngs=rngs)

    def __call__(
        self, r: Float[Array, "#points #ways channels"], local: Local
    ) -> Float[Array, "points ways channels"]:
        class_mask = local.context.class_mask
        assert class_mask is not None
        own = local.context.one_hot()[..., None] > 0
        messages = self.message(r)
        if jax.export.is_symbolic_dim(r.shape[1]) or r.shape[1] > 1:
            mean = masked_mean(messages.swapaxes(0, 1), class_mask)[:, None]
            own_message = jnp.where(own, messages, 0).sum(1, keepdims=True)
        else:
            mean = own_message = messages
        positive = _of_parts(self.positive, own_message, mean)
        return jnp.where(own, positive, _of_parts(self.negative, messages, mean))


def _of_parts(mlp: MLP, main: Array, side: Array) -> Array:
    """mlp(concat(main, side)). Each part is multiplied before it is broadcast against the other."""
    matrix, shift = _first_layer(mlp.layers[0], main.shape[-1], side)
    return mlp.after_first(jnp.asarray(main, mlp.layers[0].dtype) @ matrix + shift)


def _first_layer(layer: nnx.Linear, main_dim: int, side: Array) -> tuple[Array, Array]:
    """Returns the matrix and shift for which layer(concat(main, side)) = main @ matrix + shift."""
    assert layer.bias is not None
    side, kernel, bias = layer.promote_dtype(
        (side, layer.kernel[...], layer.bias[...]), dtype=layer.dtype
    )
    top, bottom = jnp.split(kernel, [main_dim])
    return top, side @ bottom + jnp.expand_dims(bias, range(side.ndim - 1))


class GradientUpdate(nnx.Module):
    """A learned scale times the gradient of the mean context loss."""

    def __init__(self, repr_dim: int):
        self.scale = nnx.Param(jnp.ones(repr_dim))

    def __call__(self, r: Array, local: Local) -> Array:
        gradient = jax.grad(local.loss)(local.expand(r))
        return jnp.broadcast_to(self.scale[...], gradient.shape) * gradient


class DescentUpdate(nnx.Module):
    """The class-balanced cross-entropy gradient of one logit a class, under a learned gate.

    The gate starts open, so the untrained model is kernel logistic regression. The step is the
    best of several lengths, which keeps the iteration stable on any context and at any T.
    """

    lengths = tuple(30 * 0.5**halvings for halvings in range(7))
    tolerance = 1e-5  # A smaller share of the loss is no gain over the shortest step.

    def __init__(self, hidden: list[int], *, rngs: nnx.Rngs):
        self.gate = MLP(4, [*hidden, 1], activation=jax.nn.silu, rngs=rngs)
        self.gate.layers[-1].kernel[...] *= 0
        self.gate.set_attributes(dot_general=narrow_product)

    def __call__(
        self, r: Float[Array, "#points #ways 1"], local: Local
    ) -> Float[Array, "points ways 1"]:
        context = local.context
        assert context.class_mask is not None
        y = context.one_hot()
        weight = jnp.sum(y / jnp.maximum(y.sum(0, keepdims=True), 1), -1, keepdims=True)
        logits = Categorical.masked(local.expand(r)[..., 0], context.class_mask).logits
        probs = jax.nn.softmax(logits)

        gap = jnp.tanh((logits - logits.max(-1, keepdims=True)) / 4)
        gate = self.gate(jnp.stack(jnp.broadcast_arrays(probs, y, gap, weight), -1))[..., 0]
        residual = (probs - y) * (1 + jnp.tanh(gate))
        update = (weight * (residual - probs * residual.sum(-1, keepdims=True)))[..., None]

        lengths = jnp.array(self.lengths)
        trials = logits[None] + lengths[:, None, None] * local.effect(update)[None, ..., 0]
        fits = jnp.sum((weight * y)[None] * jax.nn.log_softmax(trials), (1, 2))
        best = jnp.max(lengths, where=fits == fits.max(), initial=0)
        # Near the optimum, rounding would choose a long step, which then amplifies the rounding.
        settled = fits.max() <= fits[-1] * (1 - self.tolerance)
        return jnp.where(settled, lengths[-1], best) * update
