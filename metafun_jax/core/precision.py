"""The precision of matrix products.

Left to itself, a GPU rounds their float32 factors to 10 bits, and a TPU to 7. That is too few for
a regressor that is sure of its answer, so models ask for all of them unless the caller has chosen
otherwise, with `jax.default_matmul_precision`.
"""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp


def at_least_float32(values: jax.Array) -> jax.Array:
    return values.astype(jnp.promote_types(values.dtype, jnp.float32))


def chosen_precision() -> str:
    return jax.config.values["jax_default_matmul_precision"] or "float32"


@contextlib.contextmanager
def careful_products() -> Iterator[None]:
    """A context, or a decorator, that gives every product and convolution the chosen precision."""
    with jax.default_matmul_precision(chosen_precision()):
        yield
