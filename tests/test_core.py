"""The pure functions, with no Flax."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close
from rounding import rounding_like

from metafun_jax.core import Loop, iterate, pool_with, represent, squared_distances
from metafun_jax.core.whitening import fit_metric
from metafun_jax.models.objective import anytime_weights, sample_iterations


def test_own_update_and_pooling_functions():
    y = jnp.array([[1.0], [3.0]])

    def pool(values):
        return jnp.broadcast_to(values.mean(0), values.shape)

    totals = iterate(lambda r: r - y, pool, jnp.zeros((1, 1)), 0.5, 3, history=True)
    r = [represent(pool, 0, total, 0.5)[0, 0] for total in totals]
    assert r == [0, 1, 1.5, 1.75]  # Half way to the mean each time.


def test_a_warm_start_continues_the_iteration_but_not_its_gradient():
    pool, start = pool_with(jnp.array([[1.0, 0.5], [0.5, 1.0]])), jnp.zeros((2, 1))

    def total(y, count, warm_start=None):
        return iterate(
            lambda r: r - y,
            pool,
            start,
            0.3,
            count,
            retention=0.9,
            loop=Loop(warm_start=warm_start),
        ).sum()

    assert_close(total(1.0, 2, jnp.array(3)), total(1.0, 5))
    assert_close(jax.grad(total)(1.0, 2, jnp.array(3)), jax.grad(total)(1.0, 2))


def test_the_program_does_not_grow_with_the_iterations():
    def size(count):
        program = jax.make_jaxpr(lambda r: iterate(jnp.tanh, lambda v: v, r, 0.1, count))
        return len(program(jnp.ones((3, 2))).eqns)

    assert size(3) == size(300)


def test_sampled_iterations_are_unbiased():
    keys = jax.random.split(jax.random.key(0), 20_000)
    iterations, weights = jax.vmap(lambda key: sample_iterations(5, key))(keys)
    mean = np.bincount(iterations.ravel(), weights.ravel()) / len(keys)
    np.testing.assert_allclose(mean, [0, *anytime_weights(5)], atol=0.005)


@pytest.mark.parametrize("width", [2, 16])
def test_distances_stay_accurate_far_from_the_origin_and_under_bfloat16(width):
    points = (1000 + 0.1 * np.random.default_rng(0).normal(size=(6, width))).astype(np.float32)
    exact = ((points[:, None].astype(float) - points) ** 2).sum(-1)
    with rounding_like("tpu"), jax.default_matmul_precision("BF16_BF16_F32"):
        distances = jax.jit(lambda x: squared_distances(x, x))(points)
    assert_close(distances, exact, 1e-5)
    assert distances.min() >= 0


def test_the_fitted_metric_shrinks_what_varies_within_a_class():
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(24, 4)) * [1, 1, 0, 0]
    classes = [centre + rng.normal(size=(30, 4)) * [0.2, 0.2, 2, 2] for centre in centres]
    _, matrix = fit_metric(classes, lambda z: z / np.linalg.norm(z, axis=-1, keepdims=True))
    gains = np.linalg.norm(matrix, axis=1)
    assert gains[:2].min() > 2 * gains[2:].max()


def test_importing_has_no_side_effects():
    program = """
import sys
import metafun_jax, metafun_jax.cli.main
metafun_jax.cli.main.main(["train", "--help"])
metafun_jax.cli.main.main(["--help"])
assert "jax" not in sys.modules

import metafun_jax.core
assert "flax" not in sys.modules

import jax, flax.nnx, optax, orbax.checkpoint.experimental.v1
from absl import flags
before = dict(jax.config.values), set(flags.FLAGS)
for name in metafun_jax.__all__:
    getattr(metafun_jax, name)
assert (dict(jax.config.values), set(flags.FLAGS)) == before
assert not jax._src.xla_bridge.backends_are_initialized()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
