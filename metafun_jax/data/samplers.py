"""Samplers turn a random key into an episode."""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray, Shaped

from metafun_jax.config import Range
from metafun_jax.core.episode import Episode
from metafun_jax.core.precision import careful_products
from metafun_jax.data.host import on_host


class Sampler(struct.PyTreeNode, abc.ABC):
    """Draws episodes inside the compiled step. Its arrays live on the device."""

    @abc.abstractmethod
    def sample(self, key: PRNGKeyArray) -> Episode:
        """One episode, padded to the same shapes whatever the key."""

    def facts(self) -> dict[str, int]:
        """What evaluation reports about the pool of episodes, such as its number of classes."""
        return {}


class HostSampler(NamedTuple):
    """Draws a batch of episodes on the host, as NumPy arrays: one for each key.

    Call `batch`, and make its keys, inside `on_host()`.
    """

    batch: Callable[[PRNGKeyArray], Episode]


class FunctionSampler(Sampler):
    function: Callable[[PRNGKeyArray], Episode] = struct.field(pytree_node=False)

    def sample(self, key: PRNGKeyArray) -> Episode:
        return self.function(key)


class RowSampler(Sampler):
    """Looks up the inputs of a `picker`, whose episodes hold row numbers in their place."""

    picker: Sampler
    x: Shaped[Any, "rows ..."]  # A NumPy array until the sampler is put on a device.

    def sample(self, key: PRNGKeyArray) -> Episode:
        return self._look_up(self.picker.sample(key))

    def facts(self) -> dict[str, int]:
        return self.picker.facts()

    def on_host(self) -> HostSampler:
        """The same episodes, with `x` left in the host's memory."""
        with on_host():
            picker = jax.tree.map(jnp.asarray, self.picker)
        return HostSampler(lambda keys: self._look_up(jax.device_get(sample_batch(picker, keys))))

    def _look_up(self, rows: Episode) -> Episode:
        return rows._replace(x_context=self.x[rows.x_context], x_target=self.x[rows.x_target])


@jax.jit
@careful_products()
def sample_batch(sampler: Sampler, keys: PRNGKeyArray) -> Episode:
    return jax.vmap(sampler.sample)(keys)


def first_episodes(sampler: Sampler | HostSampler, count: int) -> Episode:
    """A fixed batch of episodes, as NumPy arrays."""
    draw: Any = (
        sampler.batch
        if isinstance(sampler, HostSampler)
        else functools.partial(sample_batch, sampler)
    )
    with on_host():
        return jax.tree.map(np.asarray, draw(jax.random.split(jax.random.key(0), count)))


def draw_size(key: PRNGKeyArray, sizes: Range) -> Int[Array, ""]:
    if sizes.low == sizes.high:
        return jnp.asarray(sizes.low)
    return jax.random.randint(key, (), sizes.low, sizes.high + 1)


def draw_distinct(key: PRNGKeyArray, population: ArrayLike, count: int) -> Int[Array, " count"]:
    """`count` of range(population), without replacement and in uniformly random order.

    Entries past the population are 0. The cost is count^2 whatever the population is: draw j is a
    rank among the numbers still free, and the ranks are then turned into numbers.
    """
    position = jnp.arange(count)
    ranks = jax.random.randint(key, (count,), 0, jnp.maximum(population - position, 1))
    numbers = jax.lax.platform_dependent(ranks, cpu=numbers_in_turn, default=numbers_in_rounds)
    return jnp.where(position < population, numbers, 0)


def numbers_in_turn(ranks: Int[Array, " count"]) -> Int[Array, " count"]:
    """From the last draw back, each moves the later ones past the number that it took."""
    position = jnp.arange(len(ranks))

    def skip_taken(numbers: Array, draw: tuple[Array, Array]) -> tuple[Array, None]:
        index, rank = draw
        return numbers + ((position > index) & (numbers >= rank)), None

    return jax.lax.scan(skip_taken, ranks, (position, ranks), reverse=True)[0]


def numbers_in_rounds(ranks: Int[Array, " count"]) -> Int[Array, " count"]:
    """The same numbers in log(count) rounds, each of which joins neighbouring runs of draws.

    Few rounds mean few kernel launches on an accelerator. A CPU does not use this form, as it
    would hold all count^2 comparisons in memory.
    """
    rounds = max(len(ranks) - 1, 0).bit_length()
    # For each number, `free` counts the smaller ones that no draw of its run has taken.
    numbers = free = jnp.pad(ranks, (0, 2**rounds - len(ranks)))
    for level in range(rounds):
        (early, late), (early_free, late_free) = (
            jnp.unstack(each.reshape(-1, 2, 2**level), axis=1) for each in (numbers, free)
        )
        passes = early_free[:, :, None] <= late[:, None]
        numbers = jnp.concatenate([early, late + passes.sum(1)], 1)
        free = jnp.concatenate([early_free - (~passes).sum(2), late_free], 1)
    return numbers.ravel()[: len(ranks)]


def split_rows(
    key: PRNGKeyArray,
    size: ArrayLike,
    shots: ArrayLike,
    queries: ArrayLike,
    max_shots: int,
    max_queries: int,
) -> tuple[Array, Array, Array, Array]:
    """Disjoint context and target rows of a group of `size`, then the mask of each.

    A group too small for all of them keeps at least one target.
    """
    order = draw_distinct(key, size, max_shots + max_queries)
    shots = jnp.clip(jnp.asarray(size) - 1, 0, shots)
    target_mask = jnp.arange(max_queries) < jnp.minimum(queries, size - shots)
    targets = order[shots + jnp.arange(max_queries)]
    return order[:max_shots], targets, jnp.arange(max_shots) < shots, target_mask
