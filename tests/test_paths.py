"""Any local path works, no URL is taken for one, and no command replaces what is not its own."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import CLASSIFICATION, saved

from metafun_jax import MetaFunError, configure, load, train
from metafun_jax.runs import checkpoints, storage

ITEMS = {"latest": {"w": np.arange(3.0)}}
TABLE = Path(__file__).with_name("stored_runs") / "1/table"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current directory, with a run on a table and a table that it can predict."""
    monkeypatch.chdir(shutil.copytree(TABLE, tmp_path / "folder"))
    return Path.cwd()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name",
    ["run[1]", "a\\b", "a**", "a?", "a b%41#é:", "a.__lock", "a.orbax-checkpoint-tmp", "a\udcff"],
    ids=ascii,
)
def test_a_checkpoint_reads_back_under_any_folder(tmp_path, name):
    workdir = tmp_path / name / "run"
    checkpoints.save(workdir, ITEMS, checkpoints.Progress(1))
    np.testing.assert_equal(checkpoints.restore(workdir, ["latest"])[0], ITEMS)
    assert os.listdir(tmp_path) == [name]


def test_a_run_in_brackets_is_the_same_run(classification_run, features_file, tmp_path):
    workdir = tmp_path / "[all]" / "run[1]"
    train(configure(workdir=workdir, data=features_file, **CLASSIFICATION))
    np.testing.assert_equal(saved(workdir), saved(classification_run))
    assert load(workdir.rename(tmp_path / "a\\b"), checkpoint="latest").step == 20


def test_a_first_save_that_cannot_be_read_does_not_count(features_file, tmp_path, monkeypatch):
    def save_no_arrays(path, items, save=storage.ocp.save_checkpointables_async, **options):
        (response := save(path, items, **options)).result()
        shutil.rmtree(path / "latest", ignore_errors=True)
        return response

    monkeypatch.setattr(storage.ocp, "save_checkpointables_async", save_no_arrays)
    with pytest.raises(MetaFunError, match="cannot write a checkpoint"):
        train(configure(workdir=tmp_path, data=features_file, **CLASSIFICATION))
    assert checkpoints.saved_steps(tmp_path) == []


@pytest.mark.parametrize("error", [PermissionError("no access"), RuntimeError("barrier timed out")])
def test_only_corruption_is_called_damage(regression_run, monkeypatch, capsys, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(storage.ocp, "load_checkpointables", fail)
    with pytest.raises(MetaFunError, match=f"cannot read the checkpoint .*600: {error}"):
        load(regression_run)
    assert "damaged" not in capsys.readouterr().err


PREDICT = "predict --workdir=run --context=task.csv --target=task.csv --output=out.csv"
EMBED = "embed --data=task.csv --encoder=name --output=out.npz"


@pytest.mark.parametrize(
    "command",
    [
        *(f"{name} --workdir=URL" for name in ("train", "eval", "iterations", "compare", "search")),
        *(f"train --workdir=new --{flag}=URL" for flag in ("data", "init_from", "flagfile")),
        *(f"train --workdir=new --data={source}:URL" for source in ("leo", "omniglot")),
        *(f"{PREDICT} --{flag}=URL.csv" for flag in ("workdir", "context", "target", "output")),
        *(f"{EMBED} --{flag}=URL.npz" for flag in ("data", "encoder", "output")),
        "eval --workdir=run --data=URL.csv",
        "export --workdir=run --output=URL",
        "compare --workdir=new --models=URL.flags",
        "search --workdir=new --space=URL.json",
    ],
)
def test_a_url_is_refused_in_every_path_flag(folder, cli, command):
    before = sorted(folder.rglob("*"))
    code, _, message = cli(*command.replace("URL", "s3://bucket/run").split())
    assert code == 1 and "is a URL" in message
    assert sorted(folder.rglob("*")) == before


@pytest.mark.parametrize("url", [Path("s3://bucket/run"), "file:///run", "cache::s3://bucket/run"])
def test_other_forms_of_url_are_refused(url):
    with pytest.raises(MetaFunError, match="is a URL"):
        configure(workdir=url)


@pytest.mark.parametrize(
    ("command", "victim"),
    [
        (f"{PREDICT} --output=VICTIM", "shops.csv"),
        (f"{PREDICT} --output=VICTIM", "task.csv"),
        (f"{PREDICT} --context=VICTIM --output=VICTIM", "predicted.csv"),
        ("export --workdir=run --output=VICTIM", "shops.csv"),
        ("export --workdir=run --output=VICTIM", "run/config.json"),
        ("search --workdir=. --data=VICTIM --task_column=shop --y_columns=sales", "trials.csv"),
        *(("search --workdir=.", name) for name in ("search.csv", "trials.md", "best.flags")),
        *(("compare --workdir=.", f"compare.{suffix}") for suffix in ("csv", "md", "png")),
        ("iterations --workdir=run", "run/iterations.csv"),
        *(("train --workdir=.", name) for name in ("metrics.jsonl", "seen.json", "fit.png")),
    ],
)
def test_no_command_replaces_a_file_that_is_not_its_own(folder, cli, command, victim):
    if not Path(victim).exists():
        shutil.copy("task.csv", victim)
    before = contents(folder)
    code, _, message = cli(*command.replace("VICTIM", victim).split())
    assert code == 1 and Path(victim).name in message
    assert "already exists" in message or "overwrite an input" in message
    assert {k: v for k, v in contents(folder).items() if k.name != ".lock"} == before


@pytest.mark.parametrize(
    ("command", "name"),
    [(PREDICT, "out.csv"), (PREDICT, "out.parquet"), ("export --workdir=run", "out.jax")],
)
def test_a_command_replaces_its_own_output_and_an_empty_file(folder, cli, command, name):
    Path(name).touch()
    written = []
    for num_iters in (1, 2):
        assert cli(*command.split(), f"--output={name}", f"--num_iters={num_iters}")[0] == 0
        written.append(Path(name).read_bytes())
    assert b"" != written[0] != written[1]
