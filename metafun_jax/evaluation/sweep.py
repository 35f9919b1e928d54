"""Running a compiled function over every episode of a fixed sequence, or every row of a pool."""

import math
from collections.abc import Callable, Iterable

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree, Shaped

from metafun_jax.core.episode import Episode, is_image
from metafun_jax.core.precision import careful_products
from metafun_jax.data import sharding
from metafun_jax.data.feed import Feed, batch_of, episode_keys, episode_shapes
from metafun_jax.data.samplers import HostSampler, Sampler
from metafun_jax.models.structure import Variables

# The same for every run, whatever its seed, so that all are scored on the same episodes.
_SPLIT_SEEDS = {"train": 9001, "val": 9002, "test": 9003, "all": 9004}


class EpisodeSweep:
    """`function(weights, episode)` for each of the first `count` episodes of a split."""

    def __init__(
        self,
        function: Callable[[Variables, Episode], PyTree],
        sampler: Sampler | HostSampler,
        split: str,
        count: int,
    ):
        shapes = episode_shapes(sampler)
        self.count, self.points, self._seed = count, shapes.points, _SPLIT_SEEDS[split]
        self.batch_size = _batch_size(count, self.points, shapes.x_context.shape[2:])

        @careful_products()
        def run_batch(weights: Variables, item: Sampler | Episode, index: Array) -> PyTree:
            return jax.vmap(function, (None, 0))(weights, batch_of(item, self.keys(index)))

        self.run_batch = jax.jit(run_batch, out_shardings=sharding.replicated())

    def keys(self, index: ArrayLike) -> PRNGKeyArray:
        """The keys of the episodes in batch `index`."""
        return episode_keys(jax.random.key(self._seed), index * self.batch_size, self.batch_size)

    def __call__(self, weights: Variables, feed: Feed) -> PyTree:
        indices = range(math.ceil(self.count / self.batch_size))
        items = zip(indices, feed.inputs(indices), strict=True)
        return _joined(
            (self.run_batch(weights, item, np.int32(i)) for i, item in items), self.count
        )


class RowSweep:
    """`function(weights, rows)`, which treats each row alone, for all of `x`."""

    def __init__(
        self, function: Callable[[Variables, Array], Array], x: Shaped[np.ndarray, "rows ..."]
    ):
        self.x, self.batch_size = x, _batch_size(len(x), 1, x.shape[1:])
        self.run_batch = jax.jit(careful_products()(function), out_shardings=sharding.replicated())

    def __call__(self, weights: Variables) -> Shaped[np.ndarray, "rows ..."]:
        count, size = len(self.x), self.batch_size
        batches = (
            self.x.take(np.arange(start, start + size), 0, mode="clip")
            for start in range(0, count, size)
        )
        placed = (sharding.put(batch, sharding.by_episode()) for batch in batches)
        return _joined((self.run_batch(weights, batch) for batch in placed), count)


def _joined(batches: Iterable[PyTree], count: int) -> PyTree:
    """The first `count` results, on the host."""
    parts: list[PyTree] = []
    for batch in batches:
        # One batch ahead keeps the device busy. On a CPU, each further one holds scratch space.
        parts[-1:] = *jax.device_get(parts[-1:]), batch
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *jax.device_get(parts))


def _batch_size(count: int, points: int, x_shape: tuple[int, ...]) -> int:
    """Enough points to keep each device busy: on a CPU, few enough to stay near its cache."""
    budget = 4096 if jax.default_backend() == "cpu" else 65_536
    if is_image(x_shape):
        budget //= 16
    per_device = max(budget // points, 1)
    return sharding.padded_size(min(per_device * jax.device_count(), count))
