"""Runs and data at gs:// paths, against an emulator. test_buckets.py isolates and starts these."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import bucket_emulator
import numpy as np
import pandas as pd
import pytest
from helpers import CLASSIFICATION, as_flags, assert_close, metrics, saved, start
from test_sharding import ends, two_hosts

from metafun_jax import MetaFunError, configure, evaluate, load, train
from metafun_jax.errors import RunBusy
from metafun_jax.files import any_path
from metafun_jax.runs import bucket, checkpoints, lock
from metafun_jax.runs.checkpoints import Progress, saved_steps
from metafun_jax.runs.metrics import MetricsLog

STORED = Path(__file__).with_name("stored_runs")
QUICK_LEASE = """
from metafun_jax.cli.main import main
from metafun_jax.runs import lock

lock.LEASE_SECONDS = 2
main()
"""


@pytest.fixture(scope="module", autouse=True)
def emulator(tmp_path_factory):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run test_buckets.py instead"
    address = f"127.0.0.1:{bucket_emulator.PORT}"
    settings = {
        "STORAGE_EMULATOR_HOST": f"http://{address}",
        "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "GCE_METADATA_ROOT": address,
        "GCE_METADATA_HOST": address,
        "GCE_METADATA_IP": address,
        "NO_GCE_CHECK": "true",
        "CLOUDSDK_CONFIG": str(tmp_path_factory.mktemp("no_credentials")),
        "FSSPEC_GCS": json.dumps({"token": "anon"}),
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # It asks over gRPC, which is not emulated.
        "no_proxy": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        import fsspec.config

        fsspec.config.set_conf_env(fsspec.config.conf)
        patch.setattr(lock, "LEASE_SECONDS", 2)
        command = [sys.executable, bucket_emulator.__file__]
        server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        try:
            assert server.stdout.readline()
            yield
        finally:
            server.kill()


def remote(name):
    return any_path(f"gs://bucket/{name}", "workdir")


def copy(local, name):
    for path in filter(Path.is_file, [local, *local.rglob("*")]):
        (remote(name) / path.relative_to(local)).write_bytes(path.read_bytes())
    return remote(name)


def items(value):
    return {name: {"w": np.full(3, value)} for name in ("initial", "latest")}


def test_a_killed_run_resumes_bit_identical_and_every_command_reads_it(
    classification_run, features_file, tmp_path, cli
):
    workdir, data = remote("a run/é"), copy(features_file, "features.npz")
    flags = f"--workdir={workdir}", f"--data={data}", *as_flags(CLASSIFICATION)
    process = start("train", *flags, "--checkpoint_every=2", script=QUICK_LEASE)
    while process.poll() is None and not (workdir / "checkpoints/4").exists():
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -signal.SIGKILL, process.stderr.read()
    assert 2 <= saved_steps(workdir)[0] < 20 and (workdir / ".lease").exists()

    code, _, errors = cli("train", *flags)
    assert code == 0 and "Resuming" in errors, errors
    np.testing.assert_equal(saved(workdir), saved(classification_run))
    assert metrics(workdir) == metrics(classification_run)
    assert {path.name for path in (workdir / "checkpoints").iterdir()} == {"initial", "10", "20"}
    assert (workdir / "learning_curve.png").read_bytes().startswith(b"\x89PNG")
    assert not (workdir / ".lease").exists()

    assert evaluate(str(workdir), episodes=8) == evaluate(classification_run, episodes=8)
    task, outputs = tmp_path / "task.npz", []
    np.savez(task, **{name: array[::50] for name, array in np.load(features_file).items()})
    for run in (workdir, classification_run):
        files = f"--context={task}", f"--target={task}", f"--output={tmp_path / 'out.csv'}"
        assert cli("predict", f"--workdir={run}", *files)[0] == 0
        outputs.append((tmp_path / "out.csv").read_text())
    assert outputs[0] == outputs[1]
    assert cli("export", f"--workdir={workdir}", f"--output={tmp_path / 'model.jax'}")[0] == 0

    train(configure(workdir=tmp_path / "tuned", data=data, init_from=workdir, **CLASSIFICATION))
    np.testing.assert_equal(saved(tmp_path / "tuned")[0]["initial"], saved(workdir)[0]["best"])


def test_two_hosts_save_in_a_bucket(classification_run, features_file):
    workdir = remote("hosts")
    options = CLASSIFICATION | {"data": features_file, "profile": True}
    codes, errors = ends(two_hosts(workdir, options, script=QUICK_LEASE))
    assert codes == [0, 0] and saved_steps(workdir) == [20, 10], errors
    assert_close(metrics(workdir), metrics(classification_run))
    assert load(workdir, checkpoint="latest").step == 20
    assert (workdir / "tensorboard/plugins/profile").exists()


def test_a_stored_run_works_once_it_is_copied_to_a_bucket():
    run = STORED / "1/regressor/run"
    np.testing.assert_equal(saved(copy(run, "stored")), saved(run))
    assert load(Path("gs://bucket/stored")).step == load(run).step


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "parquet", "xlsx"])
def test_a_table_in_a_bucket_is_the_same_data(tmp_path, suffix):
    from metafun_jax.data.sources import load_dataset

    frame = pd.DataFrame({"shop": np.arange(200) // 10, "x": np.arange(200) % 7, "y": range(200)})
    write = {"parquet": frame.to_parquet, "xlsx": frame.to_excel}.get(suffix, frame.to_csv)
    write(local := tmp_path / f"shops.{suffix}", index=False)
    here, there = (
        load_dataset(configure(workdir="run", data=path, task_column="shop", y_columns="y").data)
        for path in (local, copy(local, local.name))
    )
    assert here.fingerprint == there.fingerprint


def test_only_a_committed_checkpoint_counts_and_a_damaged_one_falls_back(capsys):
    workdir = remote("faults")
    for step in (1, 2):
        checkpoints.save(workdir, items(step), Progress(9, step=step))
    (workdir / "checkpoints/2/commit_success.txt").unlink()
    assert checkpoints.restore(workdir, ["latest"])[1].step == 1 and not capsys.readouterr().err
    checkpoints.save(workdir, items(3), Progress(9, step=3))
    assert not (workdir / "checkpoints/2").exists()
    (workdir / "checkpoints/3/latest/manifest.ocdbt").write_bytes(b"spoilt")
    assert checkpoints.restore(workdir, ["latest"])[1].step == 1
    assert "3 is damaged" in capsys.readouterr().err


def test_a_reader_sees_what_was_saved_after_it_first_looked():
    workdir = remote("watched")
    checkpoints.save(workdir, items(1), Progress(9, step=1))
    assert saved_steps(workdir) == [1]
    script = (
        "import numpy; from metafun_jax.files import any_path\n"
        "from metafun_jax.runs.checkpoints import Progress, save\n"
        f"save(any_path('{workdir}', ''), {{'latest': {{'w': numpy.ones(1)}}}}, Progress(9, 0, 2))"
    )
    assert start(script=script).wait() == 0
    assert saved_steps(workdir) == [2, 1]


def test_a_second_trainer_is_refused_and_one_that_lost_its_lease_stops(monkeypatch):
    workdir = remote("leased")
    with lock.locked(workdir) as check:
        with pytest.raises(RunBusy, match="another process is training"), lock.locked(workdir):
            pass
        check()
    # With no renewals, it is as if the first were paused.
    monkeypatch.setattr(bucket, "_repeating", lambda *_: contextlib.nullcontext())
    first = lock.locked(workdir)
    check_first = first.__enter__()
    with lock.locked(workdir) as check_second:
        with pytest.raises(RunBusy, match="took over"):
            check_first()
        first.__exit__(None, None, None)
        assert (workdir / ".lease").exists()
        check_second()


def test_metrics_are_uploaded_now_and_then_and_not_for_each_row(monkeypatch):
    uploads, upload = [], bucket.upload
    monkeypatch.setattr(bucket, "upload", lambda *paths: uploads.append(upload(*paths)))
    monkeypatch.setattr(bucket, "UPLOAD_SECONDS", 3600)
    rows = [{"step": step, "seconds": 0.0, "loss": 1.0} for step in range(50)]
    log = MetricsLog(workdir := remote("logged"), [])
    for row in rows:
        log.append(row)
    log.close()
    assert len(uploads) == 2 and len(metrics(workdir)) == 50

    monkeypatch.setattr(bucket, "UPLOAD_SECONDS", 0.05)
    log = MetricsLog(workdir, rows[:5])
    log.append(rows[5])
    deadline = time.monotonic() + 60
    while (workdir / "metrics.jsonl").read_bytes().count(b"\n") != 6:  # No later row sets it off.
        assert time.monotonic() < deadline
        time.sleep(0.01)
    log.close()
    old, new = sorted((workdir / "tensorboard").iterdir())
    assert not old.read_bytes() and new.read_bytes().count(b"loss") == 6


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --workdir=gs://missing/run", "does not exist; create it"),
        ("train --workdir=gs://bucket/run[1]", "has '[' in it"),
        ("train --workdir=gs://bucket/run#1", "has '#' in it"),
        ("train --workdir=gs://bucket/taken", "metrics.jsonl already exists"),
        ("eval --workdir=gs://bucket/nothing", "is not a run directory"),
        ("train --workdir=new --data=gs://bucket/nothing.npz", "does not exist"),
        ("train --workdir=new --data=gs://bucket/images", "only a table or an .npz"),
        ("train --workdir=new --data=leo:gs://bucket/leo", "only a local path"),
        ("train --workdir=new --flagfile=gs://bucket/a.flags", "only a local path"),
        ("compare --workdir=gs://bucket/study", "only a local path"),
        ("search --workdir=gs://bucket/study", "only a local path"),
        ("iterations --workdir=gs://bucket/study", "only a local path"),
    ],
)
def test_what_a_bucket_cannot_do_is_one_line(cli, tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    remote("taken/metrics.jsonl").write_text("mine")
    code, _, errors = cli(*command.split())
    assert code == 1 and message in errors and errors.count("\n") == 1
    assert remote("taken/metrics.jsonl").read_text() == "mine" and not list(tmp_path.iterdir())


def test_a_bucket_that_refuses_us_is_one_line(monkeypatch):
    import gcsfs.retry

    async def refuse(*_, **__):
        raise gcsfs.retry.HttpError({"code": 401, "message": "Anonymous caller"})

    monkeypatch.setattr(gcsfs.GCSFileSystem, "_call", refuse)
    with pytest.raises(MetaFunError, match=r"Anonymous caller.*credentials"):
        load("gs://bucket/private")
