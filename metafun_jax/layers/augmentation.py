"""Random changes to training images that keep their class."""

import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float, PRNGKeyArray

_DISTORTION = 0.15  # Largest change to each entry of the identity: zoom, rotation and shear.
_SHIFT = 0.08  # Largest shift, as a share of the side.


def augment(
    images: Float[Array, "images height width channels"], key: PRNGKeyArray, mirror: bool
) -> Float[Array, "images height width channels"]:
    """Gives each image a small affine warp of its own and, with `mirror`, flips half of them."""
    _, height, width, _ = images.shape

    def warp(image: Array, noise: Array) -> Array:
        a, b, c, d = _DISTORTION * noise[:4]
        rows = jnp.arange(height)[:, None] - (height - 1) / 2
        columns = jnp.arange(width)[None] - (width - 1) / 2
        if mirror:
            columns = jnp.where(noise[6] < 0, -columns, columns)
        source = [
            (1 + a) * rows + b * columns + (height - 1) / 2 + _SHIFT * height * noise[4],
            c * rows + (1 + d) * columns + (width - 1) / 2 + _SHIFT * width * noise[5],
        ]
        return jax.vmap(lambda plane: map_coordinates(plane, source, 1, "nearest"), 2, 2)(image)

    return jax.vmap(warp)(images, jax.random.uniform(key, (len(images), 7), minval=-1))
