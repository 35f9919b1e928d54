"""The default poolings, which look at several scales at once."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from metafun_jax.core import Context, Pool, squared_distances
from metafun_jax.core.cpu import computed_once, cos_and_sin
from metafun_jax.core.pooling import Weights, operator
from metafun_jax.errors import MetaFunError
from metafun_jax.layers.pooling import Pooling

_FARTHEST = 60.0  # Squared distances are capped, as denormal kernel values are slow.
_CROWD = 8.0  # The density feature levels off beyond about this many neighbours.


class RotaryPooling(Pooling):
    """SE kernels with a learned lengthscale for each head and input, from wide to narrow.

    Each pair of channels also turns by an angle linear in x - x_i, so a query learns in which
    direction a point lies, and not only how far. Weights are k / (sum k + 1), which fades to the
    prior far from the data. The density features are bounded, so large contexts stay familiar.
    """

    tasks = ("regression",)

    def __init__(self, x_dim: int, repr_dim: int, heads: int = 4, *, rngs: nnx.Rngs):
        if repr_dim % (2 * heads):
            raise MetaFunError(f"repr_dim={repr_dim} must be a multiple of twice heads={heads}")
        self.heads = self.density_dim = heads
        lengthscales = math.sqrt(x_dim) * jnp.geomspace(2.0, 0.1, heads)
        self.log_lengthscale = nnx.Param(jnp.tile(jnp.log(lengthscales)[:, None], x_dim))
        self.frequency = nnx.Param(rngs.params.normal((heads, x_dim, repr_dim // (2 * heads))))

    def keys(self, embedded: Array) -> tuple[Array, tuple[Array, Array]]:
        """Each head's coordinates, and the cosine and sine of each pair's angle."""
        z = embedded[None] * jnp.exp(-self.log_lengthscale[...])[:, None]
        angles = jnp.einsum("hpd,hdf->hpf", z, self.frequency[...], precision="highest")
        return z, cos_and_sin(angles)

    def weigh(
        self, queries: Array, keys: tuple[Array, tuple[Array, Array]], mask: Array
    ) -> Weights:
        (z, (cos, sin)), (z_context, turn_in) = self.keys(queries), keys
        distances = jax.vmap(squared_distances, (0, 0, None))(z, z_context, mask)
        kernel = jnp.where(mask[None, None], jnp.exp(-0.5 * jnp.minimum(distances, _FARTHEST)), 0)
        mass = kernel.sum(-1, keepdims=True)
        density = (jnp.log1p(mass) - jnp.log1p(mass / _CROWD))[..., 0].T
        kernel, turns = computed_once((kernel, (turn_in, (cos / (mass + 1), -sin / (mass + 1)))))
        return Weights(kernel, density, turns)


class SpherePooling(Pooling):
    """For unit vectors: a learned mix of the cosine and of SE kernels at three scales."""

    tasks = ("classification",)
    self_discount = 0.75

    def __init__(self) -> None:
        self.mix = nnx.Param(jnp.log(jnp.array([1, 0.1, 0.1, 0.1])))
        self.log_sharpness = nnx.Param(jnp.log(jnp.array([2.0, 8.0, 32.0])))

    def weigh(self, queries: Array, keys: Array, mask: Array) -> Array:
        cosine = jnp.einsum("qd,cd->qc", queries, keys, precision="highest")
        linear, *shares = jax.nn.softmax(self.mix[...])
        kernel = linear * cosine
        for share, sharpness in zip(shares, jnp.exp(self.log_sharpness[...]), strict=True):
            kernel += share * jnp.exp(sharpness * (cosine - 1))
        return jnp.where(mask[None], kernel, 0)

    def context_operator(
        self, embedded: Array, keys: Array, context: Context
    ) -> tuple[Pool, Array]:
        """Keeps large classes from swamping small ones.

        A point of a small class mostly fits itself, and then stops pulling. So its similarity to
        itself is lowered towards that to its nearest neighbour. Even classes see no change.
        """

        def weigh(block: Array) -> Weights:
            matrix = self.weigh(block, keys, context.mask)
            itself = jax.nn.one_hot(matrix.argmax(-1), matrix.shape[-1], dtype=bool)
            return Weights(matrix[None], jnp.where(itself, 0, matrix).max(-1, keepdims=True))

        pool, nearest = operator(weigh, embedded, context.mask.shape[0])
        y = context.one_hot()
        sizes = y.sum(0)
        rarity = 1 - y @ sizes[:, None] / jnp.maximum(sizes.max(), 1)
        discount = (self.self_discount * rarity * (1 - nearest))[..., None]
        return lambda values: pool(values) - discount * values, nearest[:, :0]
