"""The method: a function r, improved T times by a local update and a functional pooling."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from metafun_jax.core.loops import Loop

Pool = Callable[[Float[Array, "context ..."]], Float[Array, "queries ..."]]


def iterate(
    update: Callable[[Float[Array, "#context ..."]], Float[Array, "context ..."]],
    pool: Pool,
    initial: Float[Array, "#context ..."],
    step_size: ArrayLike,
    num_iters: int,
    *,
    retention: ArrayLike = 1.0,
    history: bool = False,
    loop: Loop = Loop(),
) -> Float[Array, "..."]:
    """Runs MetaFun's iterations on a context. From r = r0, the paper repeats

        u_i  = u(x_i, y_i, r(x_i))
        r(x) = r(x) - alpha sum_i k(x, x_i) u_i.

    Pooling is linear, so r(x) = r0(x) - alpha sum_i k(x, x_i) S_i, where S is the total of the
    updates. Only S is iterated, and a target then costs one pooling, whatever T is.

    Args:
      update: the local update, from r at the context points to u there.
      pool: the functional pooling, from the context to itself.
      initial: r0 at the context points. An axis along which it does not vary may have length 1.
      step_size: alpha.
      num_iters: T.
      retention: the share of S that each iteration keeps. The paper keeps all of it.
      history: whether to return S after 0, 1, ..., T iterations, along a new first axis.
      loop: how the iterations are compiled and differentiated.

    Returns:
      S, which `represent` turns into r at any points.
    """

    def iteration(total: Array) -> Array:
        r = initial - step_size * pool(total)  # The functional pooling.
        u = update(r)  # The local update.
        return jnp.broadcast_to(retention, total.shape) * total + u

    first = update(initial)  # The first iteration reads r0, as there is nothing to pool yet.
    return loop.run(iteration, first, num_iters, history)


def represent(
    pool: Pool,
    initial: Float[Array, "..."] | float | int,
    total: Float[Array, "context ..."],
    step_size: ArrayLike,
) -> Float[Array, "queries ..."]:
    """Returns r at the points that `pool` pools to, from r0 there and the `total` of `iterate`.

    This is kernel regression by functional gradient descent:

    >>> from metafun_jax.core import pool_with, se_kernel
    >>> x, y = jnp.array([[0.0], [2.0]]), jnp.array([[1.0], [-1.0]])
    >>> pool, zero = pool_with(se_kernel(x, x)), jnp.zeros((1, 1))
    >>> total = iterate(lambda r: r - y, pool, zero, step_size=0.5, num_iters=50)
    >>> represent(pool, zero, total, step_size=0.5).round(3).tolist()
    [[1.0], [-1.0]]
    """
    return jnp.subtract(initial, step_size * pool(total))
