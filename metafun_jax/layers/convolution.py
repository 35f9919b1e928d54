"""Conv-4's convolution and pooling, with gradients that XLA runs fast on a CPU."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from metafun_jax.core.precision import chosen_precision

Images = Float[Array, "images height width channels"]
Kernel = Float[Array, "9*channels filters"]


def convolve(x: Images, kernel: Kernel) -> Images:
    """A 3x3 convolution with zero padding, less the odd row and column that pooling would drop."""
    return jax.lax.platform_dependent(x, kernel, cpu=_convolve_on_cpu, default=_plain_convolve)


def _convolve_on_cpu(x: Images, kernel: Kernel) -> Images:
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


def _plain_convolve(x: Images, kernel: Kernel) -> Images:
    _, height, width, channels = x.shape
    return jax.lax.conv_general_dilated(
        x,
        kernel.reshape(3, 3, channels, -1),
        window_strides=(1, 1),
        padding=[(1, 1 - height % 2), (1, 1 - width % 2)],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=chosen_precision(),
    )


def _convolve_backward(inputs: tuple[Images, Kernel], gradient: Images) -> tuple[Images, Kernel]:
    x, _ = inputs
    _, derived = jax.vjp(_plain_convolve, *inputs)
    return derived(gradient)[0], _kernel_gradient(x, gradient)


def _kernel_gradient(x: Images, gradient: Images) -> Kernel:
    """One matrix product, where the derived gradient transposes both arrays and convolves them."""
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


@jax.custom_vjp
def max_pool(x: Images) -> Images:
    """2x2 max-pooling of even sides. The gradient goes to the first of equal values."""
    return _pool_forward(x)[0]


def _pool_forward(x: Array) -> tuple[Array, Array]:
    n, height, width, channels = x.shape
    windows = x.reshape(n, height // 2, 2, width // 2, 2, channels)
    a, b, c, d = (windows[:, :, i, :, j] for i in range(2) for j in range(2))
    top = jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))
    winner = jnp.where(a == top, 0, jnp.where(b == top, 1, jnp.where(c == top, 2, 3)))
    return top, winner.astype(jnp.int8)


def _pool_backward(winner: Array, gradient: Array) -> tuple[Array]:
    """One pass over the large array, where the derived gradient takes several."""
    n, height, width, channels = gradient.shape
    won = winner[:, :, None, :, None] == jnp.arange(4, dtype=jnp.int8).reshape(1, 1, 2, 1, 2, 1)
    spread = jnp.where(won, gradient[:, :, None, :, None], 0)
    return (spread.reshape(n, 2 * height, 2 * width, channels),)


max_pool.defvjp(_pool_forward, _pool_backward)
