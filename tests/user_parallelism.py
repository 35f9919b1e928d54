"""Run by test_sharding.py on two devices: the layers inside a user's own parallel code."""

import jax
import numpy as np
from helpers import assert_close, random_weights, structure
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from metafun_jax import Episode

rng = np.random.default_rng(0)
x, targets = rng.normal(size=(2, 4, 6, 5)).astype(np.float32)

for task, y, ways in (
    ("regression", x[..., :1], None),
    ("classification", rng.integers(3, size=(4, 6)), 3),
):
    build = structure(task, 5, 1, paper=False, num_iters=3)
    weights = random_weights(build)

    def predict(x, y, targets, build=build, weights=weights, ways=ways):
        return build(weights)(x, y, targets, ways=ways)

    expected = jax.jit(predict)(x, y, targets)
    halves = jax.pmap(predict)(*(a.reshape(2, 2, *a.shape[1:]) for a in (x, y, targets)))
    assert_close(jax.tree.map(np.concatenate, jax.device_get(halves)), expected)

    mesh = jax.make_mesh((2,), ("tasks",), axis_types=(AxisType.Explicit,))
    sharded = jax.device_put((x, y, targets), NamedSharding(mesh, P("tasks")))
    mapped = jax.shard_map(predict, mesh=mesh, in_specs=P("tasks"), out_specs=P("tasks"))
    assert_close(jax.jit(mapped)(*sharded), expected)
    with jax.set_mesh(mesh):
        result = jax.jit(predict)(*sharded)
    assert len(jax.tree.leaves(result)[0].sharding.device_set) == 2
    assert_close(result, expected)

    def loss(weights, *task, build=build, ways=ways):
        return build(weights)(*task, ways=ways, key=jax.random.key(0)).loss(task[1]).mean()

    gradients = jax.jit(jax.grad(loss))(weights, x, y, targets)
    with jax.set_mesh(mesh):
        assert_close(jax.jit(jax.grad(loss))(weights, *sharded), gradients, 1e-3)

    def objective(weights, x, y, targets, build=build):
        return build(weights).loss(Episode(x, y, targets, y), jax.random.key(0))

    expected = jax.jit(objective)(weights, x, y, targets), jax.jit(predict)(x, y, targets[0])
    with jax.set_mesh(mesh):
        found = jax.jit(objective)(weights, *sharded), jax.jit(predict)(*sharded[:2], targets[0])
    assert_close(found, expected, 1e-3)
