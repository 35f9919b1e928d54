"""Getting batches of episodes to a compiled function, from the device or from the host."""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, PRNGKeyArray

from metafun_jax.core.episode import Episode, is_image
from metafun_jax.data import sharding
from metafun_jax.data.host import on_host
from metafun_jax.data.samplers import HostSampler, RowSampler, Sampler, first_episodes
from metafun_jax.errors import MetaFunError

_PREFETCH = 2
_DEVICE_SHARE = 0.25  # Of a device's memory, for each split's data.
# One device's batch holds at most this many input values, and this many points times ways.
MAX_INPUTS = 2**30
MAX_PAIRS = 2**25
MAX_EPISODE_PIXELS = 2**24  # Each takes 256 bytes after the first convolution.


class Feed:
    """Batch i is the episodes of the keys `keys_of(i)`, wherever they are sampled.

    A compiled function takes an item of `inputs` and calls `batch_of` on it.
    """

    def __init__(
        self, sampler: Sampler | HostSampler, keys_of: Callable[[ArrayLike], PRNGKeyArray]
    ):
        if isinstance(sampler, RowSampler) and sampler.x.nbytes > device_budget():
            sampler = sampler.on_host()
        self.on_host = isinstance(sampler, HostSampler)
        self._sampler = sampler if self.on_host else sharding.put(sampler, sharding.replicated())
        self._keys_of = keys_of

    def inputs(self, indices: Iterable[int]) -> Iterator[Sampler | Episode]:
        sampler = self._sampler
        if not isinstance(sampler, HostSampler):
            yield from (sampler for _ in indices)
            return
        keys_of = jax.jit(self._keys_of)

        def draw(index: int) -> Episode:
            with on_host():
                episodes = sampler.batch(keys_of(index))
            return sharding.put(episodes, sharding.by_episode())

        with ThreadPoolExecutor(1) as thread:
            pending = (thread.submit(draw, index) for index in indices)
            ahead = collections.deque(itertools.islice(pending, _PREFETCH))
            while ahead:
                ahead.extend(itertools.islice(pending, 1))
                yield ahead.popleft().result()


def batch_of(item: Sampler | Episode, keys: PRNGKeyArray) -> Episode:
    """The episodes of `keys`, which the host may have drawn already."""
    if isinstance(item, Episode):
        return item
    keys = jax.lax.with_sharding_constraint(keys, sharding.by_episode())
    return jax.lax.with_sharding_constraint(jax.vmap(item.sample)(keys), sharding.by_episode())


def device_budget() -> float:
    """Bytes of data to keep on a device. A CPU reports no limit: its memory is the host's."""
    memory = jax.local_devices()[0].memory_stats() or {}
    return _DEVICE_SHARE * memory.get("bytes_limit", float("inf"))


def episode_keys(key: PRNGKeyArray, start: ArrayLike, count: int) -> PRNGKeyArray:
    """Keys that depend on each episode's index alone, not on the batch or the devices."""
    return jax.vmap(lambda index: jax.random.fold_in(key, index))(start + jnp.arange(count))


def episode_shapes(sampler: Sampler | HostSampler, batch_size: int = 1) -> Episode:
    """The shapes in a batch of one episode. A `batch_size` too large to hold is refused."""
    if isinstance(sampler, HostSampler):
        shapes = first_episodes(sampler, 1)
    else:
        shapes = jax.eval_shape(
            lambda sampler: jax.vmap(sampler.sample)(jax.random.split(jax.random.key(0), 1)),
            sampler,
        )
    count = sharding.padded_size(batch_size) // jax.device_count()
    points, x_shape = shapes.points, shapes.x_context.shape[2:]
    pairs = points * (1 if shapes.class_mask is None else shapes.class_mask.size)
    if (
        count * (shapes.x_context.size + shapes.x_target.size) > MAX_INPUTS
        or count * pairs > MAX_PAIRS
    ):
        raise MetaFunError(
            f"a batch of {count:,} episodes of {points:,} points is too large for a device; lower "
            "--batch_size, --ways, --shots or --queries"
        )
    if is_image(x_shape) and points * math.prod(x_shape[:-1]) > MAX_EPISODE_PIXELS:
        raise MetaFunError(
            f"an episode of {points:,} images has more than {MAX_EPISODE_PIXELS:,} pixels; lower "
            "--image_size, --ways, --shots or --queries"
        )
    return shapes
