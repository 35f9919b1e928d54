"""All the help that XLA's CPU compiler gets. Other platforms get the plain operations."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from metafun_jax.core.precision import chosen_precision

Images = Float[Array, "images height width channels"]
Kernel = Float[Array, "9*channels filters"]  # It has a row for each channel of 3x3 pixels.
Maps = Float[Array, "images rows columns filters"]


def computed_once(tree: PyTree) -> PyTree:
    """Stops the CPU compiler from working these arrays out again inside each of their uses."""
    return jax.lax.platform_dependent(tree, cpu=jax.lax.optimization_barrier, default=lambda x: x)


def narrow_product(x: Array, kernel: Array, *unused: Any, **options: Any) -> Array:
    """A `dot_general` for an `nnx.Linear` with many rows and few columns."""
    return jax.lax.platform_dependent(x, kernel, cpu=_narrow_product, default=jnp.matmul)


# The kernel's gradient is faster if it is worked out transposed.
_narrow_product = jax.custom_jvp(lambda x, kernel: x @ kernel)
_narrow_product.defjvps(
    lambda change, _, x, kernel: change @ kernel,
    lambda change, _, x, kernel: jnp.inner(x, jax.lax.optimization_barrier(change.T)),
)


def cos_and_sin(angles: Array) -> tuple[Array, Array]:
    """Each is the other's derivative, so the CPU need not work them out again for a gradient."""
    return jax.lax.platform_dependent(angles, cpu=_kept_cos_and_sin, default=_plain_cos_and_sin)


def _plain_cos_and_sin(angles: Array) -> tuple[Array, Array]:
    return jnp.cos(angles), jnp.sin(angles)


_kept_cos_and_sin = jax.custom_jvp(lambda angles: computed_once(_plain_cos_and_sin(angles)))
_kept_cos_and_sin.defjvps(lambda change, result, _: (-result[1] * change, result[0] * change))


def convolve_and_pool(x: Images, kernel: Kernel) -> Maps:
    """A 3x3 convolution with zero padding, then 2x2 max-pooling."""
    return jax.lax.platform_dependent(
        cpu=lambda: _max_pool(_convolve_on_cpu(x, kernel)),
        default=lambda: functools.reduce(_larger, _corners(_plain_convolve(x, kernel))),
    )


def _larger(first: Array, second: Array) -> Array:
    """Of equal values, the first gets the whole gradient."""
    return jnp.where(second > first, second, first)


def _corners(x: Images) -> list[Array]:
    n, height, width, channels = x.shape
    windows = x.reshape(n, height // 2, 2, width // 2, 2, channels)
    return [windows[:, :, i, :, j] for i in range(2) for j in range(2)]


def _convolve_on_cpu(x: Images, kernel: Kernel) -> Maps:
    _, height, width, _ = x.shape
    if min(height, width) > 4:
        return _convolve(x, kernel)
    # On so few pixels, a product with the patches has a much faster gradient.
    return _shifts(_shifts(x, 2, width - width % 2), 1, height - height % 2) @ kernel


def _shifts(x: Array, axis: int, size: int, channel_axis: int = -1) -> Array:
    """Each of the first `size` pixels along `axis` beside its two neighbours, as more channels."""
    ends = (1, size + 1 - x.shape[axis])
    padded = jnp.pad(x, [ends if each == axis else (0, 0) for each in range(x.ndim)])
    parts = [jax.lax.slice_in_dim(padded, start, start + size, axis=axis) for start in range(3)]
    return jnp.concatenate(parts, channel_axis)


def _plain_convolve(x: Images, kernel: Kernel) -> Maps:
    """It leaves out an odd last row or column, which pooling would drop."""
    _, height, width, channels = x.shape
    return jax.lax.conv_general_dilated(
        x,
        kernel.reshape(3, 3, channels, -1),
        window_strides=(1, 1),
        padding=[(1, 1 - height % 2), (1, 1 - width % 2)],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=chosen_precision(),
    )


def _convolve_backward(inputs: tuple[Images, Kernel], gradient: Maps) -> tuple[Images, Kernel]:
    x, _ = inputs
    _, derived = jax.vjp(_plain_convolve, *inputs)
    return derived(gradient)[0], _kernel_gradient(x, gradient)


def _kernel_gradient(x: Images, gradient: Maps) -> Kernel:
    """Takes one product, where the derived gradient transposes both arrays and convolves them."""
    channels, (_, height, width, filters) = x.shape[-1], gradient.shape
    if channels <= 4:
        planes = _shifts(_shifts(jnp.moveaxis(x, -1, 0), 3, width, 0), 2, height, 0)
        return planes.reshape(9 * channels, -1) @ gradient.reshape(-1, filters)
    # Shifting one factor by rows and the other by columns copies 6 arrays, where patches take 9.
    rows = _shifts(x, 1, height).reshape(-1, 3 * channels)
    columns = _shifts(gradient, 2, x.shape[2]).reshape(-1, 3 * filters)
    product = (rows.T @ columns).reshape(3, channels, 3, filters)
    return product[:, :, ::-1].swapaxes(1, 2).reshape(9 * channels, filters)


_convolve = jax.custom_vjp(_plain_convolve)
_convolve.defvjp(lambda *inputs: (_plain_convolve(*inputs), inputs), _convolve_backward)


def _pool_forward(x: Array) -> tuple[Array, Array]:
    a, b, c, d = _corners(x)
    top = jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))
    winner = jnp.where(a == top, 0, jnp.where(b == top, 1, jnp.where(c == top, 2, 3)))
    return top, winner.astype(jnp.int8)


def _pool_backward(winner: Array, gradient: Array) -> tuple[Array]:
    """Makes one pass over the large array, where the derived gradient makes several."""
    n, height, width, channels = gradient.shape
    won = winner[:, :, None, :, None] == jnp.arange(4, dtype=jnp.int8).reshape(1, 1, 2, 1, 2, 1)
    spread = jnp.where(won, gradient[:, :, None, :, None], 0)
    return (spread.reshape(n, 2 * height, 2 * width, channels),)


_max_pool = jax.custom_vjp(lambda x: _pool_forward(x)[0])
_max_pool.defvjp(_pool_forward, _pool_backward)
