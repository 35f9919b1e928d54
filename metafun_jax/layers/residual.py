"""The network of the default regressor's update and decoder."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float


class ResidualNetwork(nnx.Module):
    """A SiLU network with skip connections, of r, of x and of a few `side` inputs.

    The weights on x start at zero and `input_decay` draws them back to it, so the network
    depends on where it is only as far as the tasks keep rewarding that.
    """

    def __init__(
        self,
        repr_dim: int,
        x_dim: int,
        side_dim: int,
        hidden: list[int],
        out_dim: int,
        input_decay: float = 0.0,
        *,
        rngs: nnx.Rngs,
    ):
        def dense(in_dim: int, out_dim: int, gain: float = 1.0) -> nnx.Linear:
            init = nnx.initializers.variance_scaling(gain**2, "fan_in", "uniform")
            return nnx.Linear(in_dim, out_dim, kernel_init=init, rngs=rngs)

        width = hidden[0]
        self.first = nnx.Linear(repr_dim, width, use_bias=False, rngs=rngs)
        self.x_weights = nnx.Param(jnp.zeros((x_dim, width)), decay=input_decay)
        # The last row is the bias. A random one spreads the units over the activation's bend.
        self.side_weights = nnx.Param(
            rngs.params.uniform((side_dim + 1, width), minval=-0.6, maxval=0.6)
        )
        self.hidden = nnx.List([dense(width, width) for _ in hidden[1:]])
        self.last = dense(width, out_dim, gain=0.3)

    def __call__(
        self,
        r: Float[Array, "#points channels"],
        x: Float[Array, "points inputs"],
        side: Float[Array, "points side"],
    ) -> Float[Array, "points out"]:
        inputs = jnp.concatenate([x, side, jnp.ones_like(x[:, :1])], -1)
        weights = jnp.concatenate([self.x_weights[...], self.side_weights[...]])
        hidden = jax.nn.silu(self.first(r) + inputs @ weights)
        for layer in self.hidden:
            hidden += jax.nn.silu(layer(hidden))
        return self.last(hidden)
