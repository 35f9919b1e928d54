"""Runs that earlier releases wrote, in stored_runs/<format version>/, must keep working.

Beside each are the files that it was asked about, and the predictions that it gave.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import metrics

from metafun_jax import configure, load, train
from metafun_jax.runs.checkpoints import ITEMS, restore, saved_steps
from metafun_jax.runs.migrations import FORMAT_VERSION

STORED = Path(__file__).with_name("stored_runs")
every_run = pytest.mark.parametrize(
    "folder", sorted(STORED.glob("*/*")), ids=lambda path: f"{path.parent.name}-{path.name}"
)


def test_the_current_format_has_stored_runs():
    names = {path.name for path in STORED.glob(f"{FORMAT_VERSION}/*")}
    assert names >= {"regressor", "classifier"}


@every_run
def test_it_opens_whole_and_predicts_as_it_did(folder, tmp_path, cli):
    assert restore(folder / "run")[0].keys() == set(ITEMS)
    (task,) = folder.glob("task.*")
    files = [f"--context={task}", f"--target={task}", f"--output={tmp_path / 'now.csv'}"]
    code, _, errors = cli("predict", f"--workdir={folder / 'run'}", *files)
    assert code == 0, errors
    now, then = pd.read_csv(tmp_path / "now.csv"), pd.read_csv(folder / "predicted.csv")
    pd.testing.assert_frame_equal(now, then, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_it_goes_on_training_and_keeps_its_initial_weights(tmp_path, version):
    workdir = shutil.copytree(STORED / f"{version}/regressor/run", tmp_path / "run")
    rows, options = metrics(workdir), load(workdir).config.options()
    initial = restore(workdir)[0]["initial"]
    options |= {"steps": 60, "checkpoint_every": 5}
    assert train(configure(workdir=workdir, **options)).step == 60
    assert metrics(workdir)[:-1] == rows and saved_steps(workdir) == [60, 55]
    np.testing.assert_equal(restore(workdir)[0]["initial"], initial)
    assert json.loads((workdir / "config.json").read_text())["format_version"] == FORMAT_VERSION
