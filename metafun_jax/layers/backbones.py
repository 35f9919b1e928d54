"""Conv-4, which turns images into features. Each image is processed on its own."""

import itertools
import math
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray, Real

from metafun_jax.core.cpu import convolve_and_pool
from metafun_jax.layers.augmentation import augment

_BLOCKS = 4
_LARGEST_GRID = 5  # That of 84-pixel images. Larger ones are averaged down to it.


class Conv4(nnx.Module):
    """Four blocks of a 3x3 convolution, 2x2 max-pooling, normalisation and ReLU.

    It reads pixels from 0 to 255, and augments them when it is given a key. Unlike the network of
    Vinyals et al. (2016), it normalises each image by its own statistics, so that no prediction
    depends on another target; it pools first, which quarters that work; and it has no last ReLU.

    >>> Conv4((28, 28, 1), rngs=nnx.Rngs(0))(jnp.zeros((3, 28, 28, 1), jnp.uint8)).shape
    (3, 64)
    """

    reads_each_alone = True

    def __init__(
        self,
        image_shape: tuple[int, ...],
        width: int = 64,
        augmentation: Literal["none", "warp", "warp_mirror"] = "warp",
        *,
        rngs: nnx.Rngs,
    ):
        *sides, channels = image_shape
        sizes = itertools.pairwise([channels] + [width] * _BLOCKS)
        self.blocks = nnx.List([_Block(before, after, rngs) for before, after in sizes])
        self.augmentation = augmentation
        self.grid = (*(min(side >> _BLOCKS, _LARGEST_GRID) for side in sides), width)
        self.out_dim = math.prod(self.grid)

    def __call__(
        self, images: Real[Array, "images height width channels"], key: PRNGKeyArray | None = None
    ) -> Float[Array, "images features"]:
        x = jnp.asarray(images, jnp.float32)
        if key is not None and self.augmentation != "none":
            x = augment(x, key, mirror=self.augmentation == "warp_mirror")
        # Centring makes a plain background look like the convolutions' zero padding.
        x = self.blocks[0]((x - x.mean((1, 2, 3), keepdims=True)) / 64)
        for block in self.blocks[1:]:
            x = block(jax.nn.relu(x))
        if x.shape[1:] != self.grid:
            x = jax.image.resize(x, (x.shape[0], *self.grid), "linear")
        return x.reshape(x.shape[0], self.out_dim)


class _Block(nnx.Module):
    def __init__(self, in_dim: int, out_dim: int, rngs: nnx.Rngs):
        # Kept as a matrix, which is what Muon orthogonalises.
        shape = (9 * in_dim, out_dim)
        self.kernel = nnx.Param(nnx.initializers.lecun_normal()(rngs.params(), shape))
        self.scale = nnx.Param(jnp.ones(out_dim))
        self.bias = nnx.Param(jnp.zeros(out_dim))

    def __call__(self, x: Float[Array, "n h w in"]) -> Float[Array, "n h//2 w//2 out"]:
        x = convolve_and_pool(x, self.kernel[...])
        x -= x.mean((1, 2, 3), keepdims=True)
        x *= jax.lax.rsqrt(jnp.mean(x**2, (1, 2, 3), keepdims=True) + 1e-5)
        return x * self.scale[...][None, None, None] + self.bias[...][None, None, None]
