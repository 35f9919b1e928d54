"""What a job needs on a GPU or a TPU, as far as any machine can show it."""

import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, start
from hypothesis import given
from hypothesis import strategies as st

from metafun_jax import configure
from metafun_jax.cli import runtime
from metafun_jax.core import Loop, iterate, pool_with
from metafun_jax.core.episode import Episode
from metafun_jax.data import samplers, sharding
from metafun_jax.data.feed import Feed, episode_keys
from metafun_jax.training import step
from metafun_jax.training.loop import Trainer
from metafun_jax.training.muon import scale_by_muon


def test_muon_takes_the_steps_of_optaxs():
    random = np.random.default_rng(0)
    shapes = {"a": (16, 16), "b": (24, 16), "c": (16, 16), "d": (16, 24)}
    axes = dict.fromkeys(shapes, optax.contrib.MuonDimensionNumbers())
    optimizers = scale_by_muon(), optax.contrib.scale_by_muon(weight_dimension_numbers=axes)
    gradients = [
        {n: np.float32(random.normal(size=s)) for n, s in shapes.items()} for _ in range(3)
    ]
    results = []
    for optimizer in optimizers:
        state, update = optimizer.init(gradients[0]), jax.jit(optimizer.update)
        with jax.default_matmul_precision("float32"):
            for gradient in gradients:
                change, state = update(gradient, state)
        results.append((change, state))
    assert jax.tree.structure(results[0]) == jax.tree.structure(results[1])
    assert_close(*results)


@given(st.sampled_from([1, 5, 16, 37]), st.integers(0, 60), st.integers(0, 2**31))
def test_an_accelerator_draws_the_same_rows(count, population, seed):
    ranks = np.random.default_rng(seed).integers(np.maximum(population - np.arange(count), 1))
    free = list(range(population + count))
    expected = [free.pop(rank) for rank in ranks]
    for numbers in (samplers.numbers_in_turn, samplers.numbers_in_rounds):
        assert jax.jit(numbers)(ranks).tolist() == expected


def test_rows_are_drawn_with_no_loop_on_an_accelerator():
    draw = jax.jit(lambda key: samplers.draw_distinct(key, 100, 50)).trace(jax.random.key(0))
    assert "stablehlo.while" not in draw.lower(lowering_platforms=("cuda",)).as_text()


def test_a_gpu_takes_the_same_steps_with_its_two_programs(tmp_path, monkeypatch):
    options = {"num_iters": 2, "warm_starts": 0.5, "batch_size": 2, "optimizer": "adam"}
    trainer, losses = Trainer(configure(workdir=tmp_path, **options), None, None), []
    monkeypatch.setattr(step, "GPU_OPTIONS", None)
    for platform in ("tpu", "gpu"):
        monkeypatch.setattr(sharding, "platform", lambda platform=platform: platform)
        stepper = step.Stepper(trainer.structure, trainer.sampler, trainer.options)
        state, inputs = jax.tree.map(jnp.copy, trainer.state), list(stepper.inputs(range(12)))
        losses.append(stepper.advance(state, iter(inputs), 12).loss_sum)
    assert_close(*losses, 1e-5)
    assert {each.program for each in inputs} == {stepper.one_step, stepper.cold_step}
    for program, warms_up in ((stepper.one_step, True), (stepper.cold_step, False)):
        assert ("while[" in str(program.trace(trainer.state, inputs[0].item).jaxpr)) == warms_up


@pytest.mark.parametrize("count", [0, 1, 4])
def test_a_gpus_masked_warm_start_is_the_plain_one(monkeypatch, count):
    def run():
        pool, zero = pool_with(jnp.array([[1.0, 0.5], [0.5, 1.0]])), jnp.zeros((2, 1))
        return iterate(lambda r: r - 1, pool, zero, 0.1, 2, loop=Loop(warm_start=count))

    plain = run()
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cuda, default: cuda())
    assert_close(run(), plain)


def test_prefetching_queues_nothing_on_the_training_devices():
    used = set()

    def batch(keys):
        used.update(keys.devices(), jnp.zeros(()).devices())
        return Episode(*np.zeros((4, len(keys), 1, 1), np.float32))

    def keys_of(index):
        return episode_keys(jax.random.key(0), index, jax.device_count())

    assert len(list(Feed(samplers.HostSampler(batch), keys_of).inputs(range(3)))) == 3
    assert [device.platform for device in used] == ["cpu"] and used.isdisjoint(jax.devices())


@pytest.mark.parametrize(("command", "takes_most"), [("train", True), ("eval", False)])
def test_only_a_trainer_reserves_a_gpus_memory(monkeypatch, command, takes_most):
    monkeypatch.setattr(os, "environ", {})
    runtime.share_devices(command)
    assert (os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") != "false") == takes_most


def test_eval_takes_the_cpu_when_the_tpu_will_not_start(regression_run, tmp_path):
    # JAX then behaves as on a TPU VM. With no libtpu, the TPU fails to start, as a busy one does.
    env = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    env["JAX_FORCE_TPU_INIT"] = "1"
    scorer = start("eval", f"--workdir={regression_run}", "--episodes=8", env=env)
    assert "mse" in scorer.communicate()[0] and scorer.returncode == 0
    trainer = start("train", f"--workdir={tmp_path}", env=env)
    assert "backend 'tpu'" in trainer.communicate()[1] and trainer.returncode == 1


def test_running_out_of_device_memory_is_one_line(cli, monkeypatch):
    def fail(options):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while\ntrying to ...")

    monkeypatch.setattr("metafun_jax.cli.train.run", fail)
    code, _, error = cli("train")
    assert code == 1 and error.count("\n") == 1 and "lower --batch_size" in error


@pytest.fixture
def joined(monkeypatch):
    """Joins a cluster that is not there. Gives the settings that JAX would have had."""
    settings = {}
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **given: settings.update(given))

    def join(**flags):
        runtime.Cluster(**flags).join()
        return settings

    return join


@pytest.mark.parametrize(
    ("host", "address", "bound"),
    [
        ("node0", "127.0.1.1", "[::]:1234"),
        ("node0", "10.0.0.5", "node0:1234"),
        ("localhost", "127.0.0.1", "localhost:1234"),
        ("127.0.0.1", "127.0.0.1", "127.0.0.1:1234"),
    ],
)
def test_other_hosts_can_reach_the_coordinator(joined, monkeypatch, host, address, bound):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", (address, 0))])
    assert joined(coordinator=f"{host}:1234", num_processes=2)["coordinator_bind_address"] == bound


def test_several_processes_use_only_a_cache_that_the_user_chose(joined, monkeypatch):
    assert "jax_enable_compilation_cache" not in joined(distributed=True)
    monkeypatch.setattr(runtime, "_own_cache", lambda: jax.config.jax_compilation_cache_dir)
    assert "jax_enable_compilation_cache" not in joined()
    assert joined(distributed=True)["jax_enable_compilation_cache"] is False


def test_flops_are_counted_with_no_cpu_backend():
    # As under JAX_PLATFORMS=cuda, the only backend has another name.
    script = """
import jax, jax.extend, numpy as np
from jaxlib import xla_client
from metafun_jax.studies.costs import count_flops
jax.extend.backend.register_backend_factory("other", xla_client.make_cpu_client)
jax.config.update("jax_platforms", "other")
print(count_flops(lambda a: a @ a, np.ones((4, 4), np.float32)))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "128.0\n", result.stderr
