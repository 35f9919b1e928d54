"""The functional update, in factored form.

The paper improves a function r, T times, by r(x) <- r(x) - alpha sum_i k(x, x_i) u_i. Pooling is
linear and k does not depend on r, so with S the running total of the updates u,

    r(x) = r0(x) - alpha sum_i k(x, x_i) S_i.

Only S is iterated, at the context points. Any target then costs one pooling, whatever T is.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

Pool = Callable[[Float[Array, "context ..."]], Float[Array, "queries ..."]]


def represent(
    pool: Pool,
    initial: Float[Array, "#queries ..."],
    total: Float[Array, "context ..."],
    step_size: ArrayLike,
) -> Float[Array, "queries ..."]:
    """r at the points that `pool` pools to, from r0 there and the `total` of `iterate`."""
    return initial - step_size * pool(total)


def iterate(
    update: Callable[[Float[Array, "#context ..."]], Float[Array, "context ..."]],
    pool: Pool,
    initial: Float[Array, "#context ..."],
    step_size: ArrayLike,
    num_iters: int,
    *,
    retention: ArrayLike = 1.0,
    warm_start: ArrayLike | None = None,
    longest_warm_start: int | None = None,
    history: bool = False,
    remat: bool = False,
    inline: bool = False,
) -> Float[Array, "..."]:
    """Runs `num_iters` functional updates on the context, and returns their total S.

    Args:
      update: the local update, from r at the context points to u there.
      pool: functional pooling from the context to itself. It must be linear.
      initial: r0 at the context points. The first update reads it as it is, so an r0 that is the
        same everywhere can have axes of length 1 and be updated once, not once a point.
      step_size: alpha.
      num_iters: T.
      retention: S <- retention S + u. The paper has 1; less draws r back towards r0.
      warm_start: a number of iterations, which may be traced, to run first and without
        gradients. Training from there teaches the update to be stable past T.
      longest_warm_start: a bound on `warm_start`. With it, a GPU runs a loop of known length.
      history: return S after 0, 1, ..., T iterations, along a new first axis.
      remat: recompute each iteration in the backward pass instead of storing it.
      inline: compile each iteration on its own, which spares the gradient its copies into and out
        of a stack. It suits training with a small T.

    Kernel regression by functional gradient descent:

    >>> from metafun_jax.core import pool_with, se_kernel
    >>> x, y = jnp.array([[0.0], [2.0]]), jnp.array([[1.0], [-1.0]])
    >>> pool, zero = pool_with(se_kernel(x, x)), jnp.zeros((1, 1))
    >>> total = iterate(lambda r: r - y, pool, zero, step_size=0.5, num_iters=50)
    >>> represent(pool, zero, total, step_size=0.5).round(3).tolist()
    [[1.0], [-1.0]]
    """
    first = update(initial)
    start = jnp.zeros_like(first)

    def step(total: Array) -> Array:
        kept = jnp.broadcast_to(retention, total.shape) * total
        return kept + update(represent(pool, initial, total, step_size))

    run = functools.partial(unroll, step, history=history, remat=remat, inline=inline)
    if warm_start is not None:
        start = jax.lax.stop_gradient(_repeat(step, start, warm_start, longest_warm_start, inline))
    if warm_start is not None or num_iters == 0:
        return run(start, num_iters)
    totals = run(first, num_iters - 1)
    return jnp.concatenate([start[None], totals]) if history else totals


def _repeat(
    step: Callable[[Array], Array], start: Array, count: ArrayLike, most: int | None, inline: bool
) -> Array:
    """Applies `step` a traced number of times. A GPU would wait for the host after each of them."""

    def until_done() -> Array:
        return jax.lax.fori_loop(0, count, lambda _, value: step(value), start)

    def masked() -> Array:
        def step_if_due(done: Array, value: Array) -> Array:
            return jnp.where(done < count, step(value), value)

        return jax.lax.fori_loop(0, most, step_if_due, start, unroll=inline)

    return jax.lax.platform_dependent(cuda=masked, default=until_done) if most else until_done()


def unroll[Carry](
    step: Callable[[Carry], Carry],
    start: Carry,
    count: int,
    *,
    history: bool = False,
    remat: bool = False,
    inline: bool = False,
) -> Carry:
    """Applies `step` `count` times in a scan. With `history`, stacks all count + 1 values."""
    if remat:
        step = jax.checkpoint(step, prevent_cse=False)
    last, earlier = jax.lax.scan(
        lambda carry, _: (step(carry), carry if history else None),
        start,
        length=count,
        unroll=inline,
    )
    if not history:
        return last
    return jax.tree.map(lambda stack, end: jnp.concatenate([stack, end[None]]), earlier, last)
