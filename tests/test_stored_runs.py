"""Runs that earlier releases wrote, in stored_runs/<format version>/, must keep working.

Beside each are the files that it was asked about, and the predictions that it gave. Some also keep
their training data. Where ten more steps depend little on noise and rounding, resumed.json has the
row of metrics that the run's own release logged after them.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, metrics

from metafun_jax import MetaFunError, configure, load, train
from metafun_jax.runs.checkpoints import ITEMS, restore, saved_steps
from metafun_jax.runs.migrations import FORMAT_VERSION

STORED = Path(__file__).with_name("stored_runs")
# The run that was given arrays in Python was given these.
FEATURES = dict(zip("xy", blobs(classes=25, size=20, width=4), strict=True))
every_run = pytest.mark.parametrize(
    "folder", sorted(STORED.glob("*/*")), ids=lambda path: f"{path.parent.name}-{path.name}"
)


def test_the_current_format_has_stored_runs():
    names = {path.name for path in STORED.glob(f"{FORMAT_VERSION}/*")}
    assert names >= {"regressor", "classifier"}


@every_run
def test_it_opens_whole_and_predicts_as_it_did(folder, tmp_path, cli):
    assert restore(folder / "run")[0].keys() == set(ITEMS)
    (task,) = folder.glob("task*")
    files = [f"--context={task}", f"--target={task}", f"--output={tmp_path / 'now.csv'}"]
    code, _, errors = cli("predict", f"--workdir={folder / 'run'}", *files)
    assert code == 0, errors
    now, then = pd.read_csv(tmp_path / "now.csv"), pd.read_csv(folder / "predicted.csv")
    pd.testing.assert_frame_equal(now, then, rtol=1e-3, atol=1e-5)


def stand_in_data(folder, tmp_path):
    """Data with the columns of the run's task, for a run whose training data was not kept."""
    if (folder / "task.npz").exists():
        np.savez(tmp_path / "data.npz", **FEATURES)
        return tmp_path / "data.npz"
    task = pd.read_csv(folder / "task.csv")
    name, numbers = task.columns[0], task.select_dtypes(float).columns
    table = pd.concat([task.assign(**{name: task[name] + 100 * copy}) for copy in range(10)])
    table[numbers] += np.random.default_rng(0).normal(0, 0.1, table[numbers].shape)
    table.to_csv(tmp_path / "data.csv", index=False)
    return tmp_path / "data.csv"


def adopt_data(config):
    """Gives the run the fingerprint of other data, which it first refuses."""
    with pytest.raises(MetaFunError, match="trained on other data") as refusal:
        train(config)
    old, new = re.findall(r"\b[0-9a-f]{16}\b", str(refusal.value))
    record = config.workdir / "config.json"
    record.write_text(record.read_text().replace(old, new))


@pytest.mark.slow
@every_run
def test_it_goes_on_training_and_keeps_its_initial_weights(folder, tmp_path):
    workdir = shutil.copytree(folder / "run", tmp_path / "run")
    rows, options = metrics(workdir), load(workdir).config.options()
    before = restore(workdir)[0]
    options |= {"steps": 60, "checkpoint_every": 5}
    if (folder / options["data"]).exists():
        options["data"] = folder / options["data"]
    elif options["data"] == "<arrays>":
        options["data"] = FEATURES
    elif options["data"] != "sinusoid":
        options["data"] = stand_in_data(folder, tmp_path)
        adopt_data(configure(workdir=workdir, **options))

    assert train(configure(workdir=workdir, **options)).step == 60
    *earlier, last = metrics(workdir)
    assert earlier == rows and saved_steps(workdir) == [60, 55]
    after = restore(workdir)[0]
    np.testing.assert_equal(after["initial"], before["initial"])
    assert any((array != before["latest"][name]).any() for name, array in after["latest"].items())
    assert json.loads((workdir / "config.json").read_text())["format_version"] == FORMAT_VERSION
    if (folder / "resumed.json").exists():
        then = json.loads((folder / "resumed.json").read_text())
        del then["seconds"]
        assert {name: last[name] for name in then} == pytest.approx(then, rel=1e-3)
