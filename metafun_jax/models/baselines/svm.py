"""A differentiable multi-class SVM (Crammer and Singer, 2001), with no intercept.

    minimise  |W|^2 / 2 + C sum_n max_k (x_n . (w_k - w_y_n) + [k != y_n])

It is solved in the dual, where W = X^T A, each row of A sums to 0, and A <= C Y for one-hot Y:

    minimise  |X^T A|^2 / 2 - sum(A * Y)
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from metafun_jax.core import unroll
from metafun_jax.core.distributions import MASKED_LOGIT

Dual = Float[Array, "points ways"]
Gram = Callable[[Dual], Dual]  # A -> X X^T A.

# Repeated points, or more points than features, make the gradient's linear system singular.
_DAMPING = 1e-4
_GRADIENT_ITERS = 50

_matmul = functools.partial(jnp.matmul, precision="highest")


def fit_svm(
    x: Float[Array, "points width"],
    one_hot: Float[Array, "points ways"],
    class_mask: Bool[Array, " ways"],
    cost: float,
    num_iters: int,
    history: bool = False,
) -> Float[Array, "... width ways"]:
    """W after `num_iters` steps of accelerated projected gradient descent on the dual.

    Padding is zero in `x` and `one_hot`. With `history`, W after each of 0..num_iters steps.
    The gradient is that of the optimality conditions, so its cost does not grow with the steps.
    """
    gram, _ = _gram(x)
    fixed_gram, curvature = _gram(jax.lax.stop_gradient(x))
    bound = cost * one_hot
    real = one_hot.any(-1, keepdims=True) & class_mask[None]

    def step(carry: tuple[Dual, Dual, Array]) -> tuple[Dual, Dual, Array]:
        dual, previous, count = carry
        ahead = dual + count / (count + 3) * (dual - previous)
        moved = ahead - (fixed_gram(ahead) - one_hot) / curvature
        return bound - _onto_simplex(bound - moved, real, cost), dual, count + 1

    def weights(dual: Dual) -> Array:
        # A Newton step among the entries that are off their bounds. Its value is zero, and its
        # derivative is that of the solution, by the implicit function theorem.
        free = real & (dual < bound)

        def along(move: Dual) -> Dual:
            mean = move.sum(-1, where=free, keepdims=True) / free.sum(-1, keepdims=True).clip(1)
            return jnp.where(free, move - mean, 0)

        slope = along(gram(dual))
        newton, _ = jax.scipy.sparse.linalg.cg(
            lambda move: along(fixed_gram(along(move))) + _DAMPING * curvature * move,
            slope - jax.lax.stop_gradient(slope),
            maxiter=_GRADIENT_ITERS,
        )
        return _matmul(x.T, dual - along(newton))

    zero = jnp.zeros_like(one_hot)
    duals, _, _ = unroll(step, (zero, zero, zero.sum()), num_iters, history=history)
    return jax.vmap(weights)(duals) if history else weights(duals)


def _gram(x: Float[Array, "points width"]) -> tuple[Gram, Float[Array, ""]]:
    """X X^T as an operator that is never larger than X, and a bound on its eigenvalues."""
    few = not jax.export.is_symbolic_dim(x.shape[0]) and x.shape[0] <= x.shape[1]
    small = _matmul(x, x.T) if few else _matmul(x.T, x)

    def gram(dual: Dual) -> Dual:
        return _matmul(small, dual) if few else _matmul(x, _matmul(x.T, dual))

    # The 4-norm of the eigenvalues, which the two products share.
    return gram, jnp.maximum(jnp.sum(_matmul(small, small) ** 2) ** 0.25, 1e-3)


def _onto_simplex(values: Dual, real: Bool[Array, "points ways"], total: float) -> Dual:
    """The nearest rows whose `real` entries are non-negative and sum to `total`; 0 elsewhere."""
    descending = -jnp.sort(-jnp.where(real, values, MASKED_LOGIT), stable=False)
    shifts = (jnp.cumsum(descending, -1) - total) / (1 + jnp.arange(values.shape[-1]))[None]
    return jnp.where(real, jnp.maximum(values - shifts.max(-1, keepdims=True), 0), 0)
