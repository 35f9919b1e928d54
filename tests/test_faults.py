"""Kills, signals, damage and full disks, with real processes and files."""

import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import REGRESSION, as_flags, metrics, saved, start

from metafun_jax import MetaFunError, configure, evaluate, load, train
from metafun_jax.errors import Diverged
from metafun_jax.runs.checkpoints import saved_steps

KILLS = int(os.environ.get("METAFUN_TEST_KILLS", 3))


def trainer(workdir, *flags, **popen):
    return start("train", f"--workdir={workdir}", *as_flags(REGRESSION), *flags, **popen)


def wait_for(process, condition):
    while process.poll() is None and not condition():
        time.sleep(0.001)


def wait_for_training(process):
    while (line := process.stderr.readline()) and not line.startswith(("step ", "Resuming")):
        assert "Traceback" not in line


def wait_for_a_save(process, workdir):
    wait_for_training(process)
    left = set(workdir.glob("checkpoints/*-tmp*"))  # By the last kill, until the next save.
    wait_for(process, lambda: set(workdir.glob("checkpoints/*-tmp*")) - left)


def assert_same_run(workdir, reference):
    np.testing.assert_equal(saved(workdir), saved(reference))
    assert metrics(workdir) == metrics(reference)


def test_after_sigkill_the_same_command_ends_bit_identical(regression_run, tmp_path):
    rng, kills, runs = random.Random(0), 0, 0
    while kills < KILLS:
        workdir = tmp_path / str(runs := runs + 1)
        while kills < KILLS:
            # Half of the kills aim at a save and the deletion that follows it.
            saving, process = kills % 2, trainer(workdir)
            if saving:
                wait_for_a_save(process, workdir)
            else:
                wait_for_training(process)
            time.sleep(rng.uniform(0, 0.08 if saving else 2))
            process.kill()
            assert "Traceback" not in process.communicate()[1]
            if process.returncode == 0:
                break
            kills += 1
        train(configure(workdir=workdir, **REGRESSION))
        assert_same_run(workdir, regression_run)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_reports_an_unfinished_run(regression_run, tmp_path, number):
    process = trainer(tmp_path, "--checkpoint_every=100000")
    while "step 50/" not in process.stderr.readline():
        assert process.poll() is None
    process.send_signal(number)
    _, err = process.communicate()
    (step,) = saved_steps(tmp_path)
    assert process.returncode == 75 and f"saved at step {step}" in err and 50 <= step < 600
    train(configure(workdir=tmp_path, **REGRESSION))
    assert_same_run(tmp_path, regression_run)


def test_readers_work_beside_a_trainer_and_a_second_trainer_is_refused(tmp_path, cli):
    flags = "--steps=1000000", "--checkpoint_every=5", "--schedule=constant"
    process = trainer(tmp_path, *flags)
    try:
        wait_for(process, lambda: saved_steps(tmp_path))
        code, _, err = cli("train", f"--workdir={tmp_path}", *as_flags(REGRESSION), *flags)
        assert code == 1 and "another process is training" in err
        steps = [load(tmp_path, checkpoint="latest").step for _ in range(10)]
        assert steps == sorted(steps) and steps[0] < steps[-1]
        wait_for(process, lambda: max(saved_steps(tmp_path), default=0) >= 200)
        result = evaluate(tmp_path, split="val", episodes=32)
        assert process.poll() is None
    finally:
        process.kill()
        process.communicate()
    # The reader scored the very weights that the trainer had, and those had learned.
    scores = {row["step"]: row["val_mse"] for row in metrics(tmp_path)}
    assert result["mse"] == pytest.approx(scores[result["step"]]) and result["mse"] < scores[0] / 2


_WITHOUT_FLOCK = """
import errno, fcntl, pathlib, socket, sys, time
from metafun_jax.errors import RunBusy
from metafun_jax.runs import lock

def flock(*_):
    raise OSError(errno.ENOSYS, "not on this file system")

workdir, node = sys.argv[1:]
fcntl.flock, socket.gethostname, lock.LEASE_SECONDS = flock, lambda: node, 3
try:
    with lock.locked(pathlib.Path(workdir)):
        print("held", flush=True)
        time.sleep(100)
except RunBusy:
    print("busy")
"""


def test_without_flock_a_living_job_keeps_its_lock_and_a_killed_one_loses_it(tmp_path):
    first = start(tmp_path, "node1", script=_WITHOUT_FLOCK)
    assert first.stdout.readline() == "held\n" and (tmp_path / ".lease").exists()
    assert start(tmp_path, "node2", script=_WITHOUT_FLOCK).communicate()[0] == "busy\n"
    first.kill()
    second = start(tmp_path, "node2", script=_WITHOUT_FLOCK)
    answer = second.stdout.readline()
    second.kill()
    assert answer == "held\n", (first.communicate(), second.communicate())


def test_a_truncated_entry_of_the_compilation_cache_is_written_anew(tmp_path):
    def compile_it():
        script = "from metafun_jax.cli import runtime; runtime.prepare(); import jax; "
        script += "print(jax.jit(jax.numpy.square)(3))"
        env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
        assert start(script=script, env=env).communicate() == ("9\n", "")

    compile_it()
    (entry,) = tmp_path.glob("*square*-cache")
    os.truncate(entry, 100)
    compile_it()
    assert entry.stat().st_size > 100


def _flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [_flip_a_byte, lambda path: os.truncate(path, 10), os.remove])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(
    regression_run, tmp_path, capsys, damage
):
    def spoil(step):
        files = [
            path for path in (workdir / f"checkpoints/{step}/latest").rglob("*") if path.is_file()
        ]
        damage(max(files, key=lambda path: path.stat().st_size))

    workdir = shutil.copytree(regression_run, tmp_path / "moved")
    spoil(600)
    assert load(workdir, checkpoint="latest").step == 500
    assert "600 is damaged" in capsys.readouterr().err
    if damage is _flip_a_byte:
        train(configure(workdir=workdir, **REGRESSION))
        assert_same_run(workdir, regression_run)
        spoil(600)
    spoil(500)
    with pytest.raises(MetaFunError, match="every checkpoint"):
        train(configure(workdir=workdir, **REGRESSION))
    assert saved_steps(workdir) == [600, 500]


def test_a_full_disk_is_a_clear_error_and_loses_nothing(regression_run, tmp_path):
    workdir = shutil.copytree(regression_run, tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints/600")
    before = saved(workdir)
    # A limit on the size of files fails writes as a full disk does, and needs no privileges.
    process = trainer(workdir, env=os.environ | {"JAX_COMPILATION_CACHE_DIR": ""})
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
    _, err = process.communicate()
    assert process.returncode == 1 and "Traceback" not in err
    assert "error: cannot write a checkpoint" in err.splitlines()[-1]
    np.testing.assert_equal(saved(workdir), before)
    train(configure(workdir=workdir, **REGRESSION))
    assert_same_run(workdir, regression_run)


_FAILING_SAVES = """
import contextlib, pathlib, resource, sys
import numpy as np
from metafun_jax.cli import runtime
runtime.prepare()
from metafun_jax.runs import checkpoints

arrays = {str(name): np.random.rand(40, 40) for name in range(160)}
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
for _ in range(10):
    with contextlib.suppress(checkpoints.MetaFunError):
        checkpoints.save(pathlib.Path(sys.argv[1]), {"latest": arrays}, checkpoints.Progress(1))
"""


def test_writes_that_fail_beside_the_first_print_nothing(tmp_path):
    # Whether one fails before it is cancelled is a race, so this takes many arrays and many saves.
    command = [sys.executable, "-c", _FAILING_SAVES, tmp_path]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stderr, saved_steps(tmp_path)) == (0, "", [])


def test_divergence_stops_the_run_and_reaches_no_checkpoint(tmp_path):
    options = {
        "preset": "paper",
        "hidden_dim": 8,
        "repr_dim": 8,
        "eval_episodes": 8,
        "checkpoint_every": 1,
    }
    with pytest.raises(Diverged, match=r"not finite at step 2: --learning_rate=1e\+09"):
        train(configure(workdir=tmp_path, learning_rate=1e9, **options))
    items, best_step = saved(tmp_path)
    assert saved_steps(tmp_path) == [1] and best_step == 0
    assert all(np.isfinite(array).all() for item in items.values() for array in item.values())
