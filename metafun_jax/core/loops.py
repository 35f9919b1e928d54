"""Ways to repeat a step."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from metafun_jax.core.precision import at_least_float32


class Loop(NamedTuple):
    """How `iterate` compiles and differentiates its iterations.

    Attributes:
      remat: recompute each iteration in the backward pass instead of storing it.
      inline: compile each iteration on its own, which speeds up the gradient for a small T.
      warm_start: a number of iterations to run first, without gradients. It may be traced, and
        is at most 2T. Training from there teaches the update to be stable past T.
    """

    remat: bool = False
    inline: bool = False
    warm_start: ArrayLike | None = None

    def run(self, step: Callable[[Array], Array], first: Array, count: int, history: bool) -> Array:
        """Applies `step` to zeros `count` times. `first` is what the first of those gives."""
        first = at_least_float32(first)  # In fewer bits, a total would lose its small updates.
        start = jnp.zeros_like(first)
        if self.remat:
            step = jax.checkpoint(step, prevent_cse=False)
        if count and self.warm_start is None:
            later = unroll(step, first, count - 1, history=history, inline=self.inline)
            return jnp.concatenate([start[None], later]) if history else later
        if count and self.warm_start is not None:
            start = jax.lax.stop_gradient(self._warm_up(step, start, self.warm_start, 2 * count))
        return unroll(step, start, count, history=history, inline=self.inline)

    def _warm_up(self, step: Callable, start: Array, count: ArrayLike, most: int) -> Array:
        def step_if_due(done: Array, value: Array) -> Array:
            return jnp.where(done < count, step(value), value)

        # In a loop of unknown length, a GPU would wait for the host after every step.
        return jax.lax.platform_dependent(
            cuda=lambda: jax.lax.fori_loop(0, most, step_if_due, start, unroll=self.inline),
            default=lambda: jax.lax.fori_loop(0, count, lambda _, value: step(value), start),
        )


def unroll[Carry](
    step: Callable[[Carry], Carry],
    start: Carry,
    count: int,
    *,
    history: bool = False,
    inline: bool = False,
) -> Carry:
    """Applies `step` `count` times in a scan. With `history`, stacks all count + 1 values."""
    last, earlier = jax.lax.scan(
        lambda carry, _: (step(carry), carry if history else None),
        start,
        length=count,
        unroll=inline,
    )
    if not history:
        return last
    return jax.tree.map(lambda stack, end: jnp.concatenate([stack, end[None]]), earlier, last)
