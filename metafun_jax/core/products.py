"""Help for XLA's CPU compiler. On a GPU or a TPU, all of it comes to the plain operation.

A product is fast on a CPU only if its left factor is summed over its last axis. Each derivative
here is the usual one, with one factor transposed behind a barrier, so that its gradient has that
form. JAX may trace a derivative long after its product, so each is handed the product's precision.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from metafun_jax.core.precision import chosen_precision

# With this many times fewer rows in a task than inputs, a transposed gradient of the weights costs
# more to read than the fast kernel saves.
_FEW_ROWS = 32


def computed_once(tree: PyTree) -> PyTree:
    """Stops the CPU compiler from working these arrays out again inside each of their uses."""
    return jax.lax.platform_dependent(tree, cpu=jax.lax.optimization_barrier, default=lambda x: x)


def project(x: Float[Array, "... in"], weights: Float[Array, "in out"]) -> Float[Array, "... out"]:
    """x @ weights, for weights that a whole batch shares."""
    return _project(chosen_precision(), x, weights)


def mix(
    matrix: Float[Array, "*heads rows points"], values: Float[Array, "*heads points width"]
) -> Float[Array, "*heads rows width"]:
    """matrix @ values, for a matrix of one task."""
    return _mix(chosen_precision(), matrix, values)


def _product(precision: str, left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, precision=precision)


_project, _mix = (jax.custom_jvp(_product, nondiff_argnums=(0,)) for _ in range(2))


@_project.defjvp
def _project_jvp(precision: str, factors: tuple, changes: tuple) -> tuple[Array, Array]:
    (x, weights), (dx, dweights) = factors, changes
    product, rows = functools.partial(_product, precision), math.prod(x.shape[:-1])
    if jax.export.is_symbolic_dim(rows) or rows * _FEW_ROWS <= len(weights):
        by_weights = product(x, dweights)
    else:
        by_weights = jnp.einsum("...i,oi->...o", x, computed_once(dweights.mT), precision=precision)
    return _project(precision, x, weights), product(dx, weights) + by_weights


@_mix.defjvp
def _mix_jvp(precision: str, factors: tuple, changes: tuple) -> tuple[Array, Array]:
    (matrix, values), (dmatrix, dvalues) = factors, changes
    heads = tuple(range(matrix.ndim - 2))
    axes = (((len(heads),),) * 2, (heads, heads))
    by_values = jax.lax.dot_general(computed_once(matrix.mT), dvalues, axes, precision)
    return _mix(precision, matrix, values), _product(precision, dmatrix, values) + by_values
