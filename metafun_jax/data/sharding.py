"""Episodes are spread over all devices; weights and data are copied to each."""

import functools

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree


@functools.cache
def _mesh() -> Mesh:
    return Mesh(np.array(jax.devices()), "episodes")


def platform() -> str:
    """cpu, gpu or tpu."""
    return _mesh().devices[0].platform


def replicated() -> NamedSharding:
    return NamedSharding(_mesh(), PartitionSpec())


def by_episode() -> NamedSharding:
    return NamedSharding(_mesh(), PartitionSpec("episodes"))


def padded_size(batch_size: int) -> int:
    """The next size that the devices share evenly."""
    return batch_size + -batch_size % _mesh().size


def put(tree: PyTree, sharding: NamedSharding) -> PyTree:
    """Places arrays that every process holds in full, with no traffic between processes."""

    def place(leaf: np.ndarray) -> jax.Array:
        array = np.asarray(leaf)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    return jax.tree.map(place, tree)


def fetch(tree: PyTree) -> PyTree:
    """Copies of replicated arrays on the host, which outlive the donation of the originals."""
    return jax.tree.map(np.array, jax.device_get(tree))


def is_writer() -> bool:
    """Whether this is the one process that writes files and messages."""
    return jax.process_index() == 0


def largest(*values: int) -> list[int]:
    """Each value's maximum over the processes, so that all of them take the same decision."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()
