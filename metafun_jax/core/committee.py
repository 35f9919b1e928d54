"""A process on a context of any size, in linear time and memory.

Solving for n points together costs n^3. So a large context is cut into blocks of neighbours. Each
block is solved exactly, and a target takes a weighted mean of their predictions.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from metafun_jax.core.context import masked_mean
from metafun_jax.core.process import Estimate, Posterior, Prior, condition

BLOCK = 128
_SHARPNESS = 32  # A block whose scale is 10% wider than another's gets a twentieth of its weight.


class Blocks(NamedTuple):
    """A division of a context's points.

    Attributes:
      rows: the points of each block.
      mask: which of those are real.
      place: where each point is, among the blocks laid end to end. For a context that is one block,
        it is None, and so is `rows`.
    """

    rows: Int[Array, "blocks size"] | None
    mask: Bool[Array, "blocks size"]
    place: Int[Array, " points"] | None

    @classmethod
    def of(cls, position: Float[Array, "points inputs"], mask: Bool[Array, " points"]) -> "Blocks":
        """As few as will hold the real points, and of even sizes, however much padding there is."""
        points = mask.shape[0]
        if not jax.export.is_symbolic_dim(points) and points <= BLOCK:
            return cls(None, mask[None], None)
        # Ties are shuffled, or a table sorted by its output would give each block a narrow view.
        shuffled = jnp.arange(points, dtype=jnp.uint32) * jnp.uint32(2654435761)
        order = jnp.lexsort((shuffled, position.sum(-1), ~mask))
        count = mask.sum()
        used = jnp.maximum(-(-count // BLOCK), 1)
        edges = jnp.minimum(jnp.arange((points + BLOCK - 1) // BLOCK + 1), used) * count // used
        rank = edges[:-1, None] + jnp.arange(BLOCK)[None]
        real = rank < edges[1:, None]
        rows = order[jnp.where(real, rank, 0)]
        place = jnp.zeros(points, int).at[jnp.where(real, rows, points).ravel()]
        return cls(rows, real, place.set(jnp.arange(real.size), mode="drop"))

    def split(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda values: values[self.rows], tree)  # None adds the axis too.

    def mean(self, values: Float[Array, " blocks"]) -> Float[Array, ""]:
        """Over the blocks that have points."""
        return masked_mean(values, self.mask.any(-1))

    def join(self, tree: PyTree) -> PyTree:
        """The inverse of `split`, for one number at each point."""
        return jax.tree.map(lambda v: v[0] if self.place is None else v.ravel()[self.place], tree)


def each_block(function: Callable[..., PyTree], *blocks: PyTree) -> PyTree:
    """Maps over the blocks one at a time, which bounds the memory."""
    if jax.tree.leaves(blocks)[0].shape[0] == 1:
        return jax.vmap(function)(*blocks)
    return jax.lax.map(lambda block: function(*block), blocks)


class Committee(NamedTuple):
    """A posterior for each block of a context."""

    blocks: Blocks
    members: Posterior

    @classmethod
    def of(
        cls,
        prior: Prior,
        y: Float[Array, " points"],
        mask: Bool[Array, " points"],
        df: Float[Array, ""],
    ) -> "Committee":
        """As `condition`, to which it is equal for up to `BLOCK` points."""
        blocks = Blocks.of(prior.position, mask)
        parts = *blocks.split((prior, y)), blocks.mask
        return cls(blocks, each_block(functools.partial(condition, df=df), *parts))

    def predict(self, prior: Prior) -> Estimate:
        """Averages the members. The mean's error is then no greater than the scale says."""
        members = self.members
        estimates = each_block(lambda member: member.predict(prior), members)
        # Leaving out a member's own factor makes its weight depend on where its points are alone.
        logits = -_SHARPNESS * jnp.log(estimates.scale / members.scale[:, None])
        counts = members.mask.any(-1, keepdims=True) | ~members.mask.any()
        weights = jax.nn.softmax(logits, 0, where=counts)
        return jax.tree.map(lambda values: jnp.sum(weights * values, 0), estimates)

    def evidence(self) -> Float[Array, ""]:
        """The members' mean."""
        return self.blocks.mean(self.members.evidence)

    def surprises(self) -> Float[Array, " points"]:
        """The leave-one-out residuals, in units of what is usual across all tasks."""
        residual, scale = jax.vmap(Posterior.left_out)(self.members)
        return self.blocks.join(residual / scale * self.members.scale[:, None])

    def left_out(self) -> tuple[Float[Array, " points"], Float[Array, " points"]]:
        return self.blocks.join(jax.vmap(Posterior.left_out)(self.members))
