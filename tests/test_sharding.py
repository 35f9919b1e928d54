"""Several devices and several hosts, simulated on the CPU."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import CLASSIFICATION, as_flags, assert_close, metrics, saved, start

from metafun_jax import configure, load, train
from metafun_jax.runs.checkpoints import saved_steps

# The paper's classifier has noise and dropout, whose keys must not depend on the devices either.
# With a metric, validation also shares out the rows that it encodes.
NOISY = CLASSIFICATION | {
    "preset": "paper",
    "hidden_dim": 8,
    "repr_dim": 8,
    "num_layers": 1,
    "dropout": 0.2,
    "metric": True,
}


def devices(count):
    return os.environ | {"JAX_NUM_CPU_DEVICES": str(count), "JAX_PLATFORMS": "cpu"}


@pytest.fixture(scope="module")
def options(features_file):
    return NOISY | {"data": features_file}


@pytest.fixture(scope="module")
def alone(options, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("alone")
    train(configure(workdir=workdir, **options))
    return workdir


# As on a TPU slice, JAX's number for each process is not that of the distributed client.
SWAPPED = """
import jax
from jax._src.distributed import global_state
from metafun_jax.cli import main, runtime

def join(cluster, join=runtime.Cluster.join):
    join(cluster)
    global_state.process_id = 1 - cluster.process_id
    assert jax.process_index() != cluster.process_id
    global_state.process_id = cluster.process_id

runtime.Cluster.join = join
main.main()
"""


def two_hosts(workdir, options, **popen):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--num_processes=2"]
    flags = [f"--workdir={workdir}", *as_flags(options), *cluster]
    return [start("train", *flags, f"--process_id={i}", env=devices(1), **popen) for i in range(2)]


def ends(hosts):
    """Their exit codes and what they said."""
    try:
        errors = [host.communicate(timeout=240)[1] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    return [host.returncode for host in hosts], errors


@pytest.mark.parametrize("count", [2, 4])  # 4 does not divide the batch of 6.
def test_any_number_of_devices_takes_the_same_steps(options, alone, tmp_path, count):
    process = start("train", f"--workdir={tmp_path}", *as_flags(options), env=devices(count))
    assert process.communicate() and process.returncode == 0
    assert_close(metrics(tmp_path), metrics(alone))
    ours, theirs = (saved(workdir)[0]["latest"] for workdir in (tmp_path, alone))
    # A softmax cancels what all its inputs share, so the mean bias has rounding for a gradient.
    for weights in (ours, theirs):
        weights["decoder.layer.bias"] = np.split(weights["decoder.layer.bias"], 2)[1]
    assert_close(ours, theirs, 1e-3)


def test_two_hosts_match_one_stop_together_and_resume_in_one(options, alone, tmp_path):
    hosts = two_hosts(tmp_path, options | {"steps": 10**6, "checkpoint_every": 10**6})
    while "step 20/" not in hosts[0].stderr.readline() and hosts[0].poll() is None:
        pass
    hosts[1].send_signal(signal.SIGTERM)
    codes, errors = ends(hosts)
    assert codes == [75, 75], errors
    assert "loss" not in errors[1]
    assert_close(metrics(tmp_path)[:3], metrics(alone))
    (step,) = saved_steps(tmp_path)
    train(configure(workdir=tmp_path, **options | {"steps": step + 5}))
    assert load(tmp_path, checkpoint="latest").step == step + 5


def test_hosts_stop_at_their_start_and_resume_under_swapped_numbers(options, alone, tmp_path):
    hosts = two_hosts(tmp_path, options, script=SWAPPED)
    while not (tmp_path / ".lock").exists() and hosts[1].poll() is None:
        time.sleep(0.01)
    hosts[1].send_signal(signal.SIGTERM)
    codes, errors = ends(hosts)
    assert codes == [75, 75] and saved_steps(tmp_path) == [1], errors
    codes, errors = ends(two_hosts(tmp_path, options, script=SWAPPED))
    assert codes == [0, 0] and "damaged" not in "".join(errors), errors
    assert_close(metrics(tmp_path), metrics(alone))


def test_hosts_refuse_a_folder_that_they_cannot_save_in(options, tmp_path):
    codes, errors = ends(two_hosts(tmp_path / "run[1]", options))
    assert codes == [1, 1] and all("has '[' in it" in error for error in errors)
    assert not os.listdir(tmp_path)


def test_layers_work_inside_pmap_shard_map_and_an_explicit_mesh():
    script = Path(__file__).with_name("user_parallelism.py")
    result = subprocess.run(
        [sys.executable, script], env=devices(2), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
