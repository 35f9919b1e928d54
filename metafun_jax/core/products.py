"""Two matrix products whose gradients take XLA's fast CPU kernel.

It is fast only if the left factor is summed over its last axis. Each derivative here is the usual
one, written with one factor transposed behind a barrier, so that its gradient has that form.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# With this many times fewer rows in a task than inputs, a transposed gradient of the weights costs
# more to read than the fast kernel saves.
_FEW_ROWS = 32


@jax.custom_jvp
def project(x: Float[Array, "... in"], weights: Float[Array, "in out"]) -> Float[Array, "... out"]:
    """x @ weights, for weights that a whole batch shares."""
    return x @ weights


@jax.custom_jvp
def mix(
    matrix: Float[Array, "*heads rows points"], values: Float[Array, "*heads points width"]
) -> Float[Array, "*heads rows width"]:
    """matrix @ values, for a matrix of one task."""
    return matrix @ values


def _transposed(matrix: Array) -> Array:
    return jax.lax.optimization_barrier(matrix.mT)


def _project_tangent(dweights: Array, _: Array, x: Array, weights: Array) -> Array:
    rows = math.prod(x.shape[:-1])
    if jax.export.is_symbolic_dim(rows) or rows * _FEW_ROWS <= len(weights):
        return x @ dweights
    return jnp.einsum("...i,oi->...o", x, _transposed(dweights))


project.defjvps(lambda dx, _, x, weights: dx @ weights, _project_tangent)
mix.defjvps(
    lambda dmatrix, _, matrix, values: dmatrix @ values,
    lambda dvalues, _, matrix, values: _mix_transposed(_transposed(matrix), dvalues),
)


def _mix_transposed(matrix: Array, values: Array) -> Array:
    heads = tuple(range(matrix.ndim - 2))
    return jax.lax.dot_general(matrix, values, (((len(heads),),) * 2, (heads, heads)))
