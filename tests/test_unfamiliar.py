"""A default regressor follows a task unlike those of training, with honest intervals."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, metrics

from metafun_jax import configure, evaluate, export, load, train
from metafun_jax.runs.directory import Record, with_first_defaults

STORED = Path(__file__).parent / "stored_runs" / "1"
FLAGS = {"task_column": "farm", "y_columns": "crop", "eval_episodes": 64}


def farms(seed, tasks, rows, noise=2.0):
    rng, farm = np.random.default_rng(seed), np.repeat(np.arange(tasks), rows)
    rain, sun = rng.uniform(0, 4, (2, len(farm)))
    crop = rng.normal(200, 30, tasks)[farm] + rng.normal(12, 4, tasks)[farm] * rain + 8 * sun
    crop += noise * rng.normal(size=len(farm))
    return pd.DataFrame({"farm": farm, "rain": rain, "sun": sun, "crop": crop})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("farms")
    train(configure(workdir=workdir, data=farms(0, 80, 20), steps=600, batch_size=8, **FLAGS))
    return workdir


@pytest.fixture(scope="module")
def predictor(run):
    return load(run)


def wild(known):
    return known.assign(crop=known.crop.where(known.farm.duplicated(), 0))


@pytest.mark.parametrize(
    "shots, noise, times, plus, spoil",
    [
        (16, 2, 1, 0, None),
        (16, 2, 1, 150, None),
        (16, 2, 1, -1e5, None),
        (16, 2, 100, 0, None),
        (16, 2, 0.01, 0, None),
        (16, 2, 1, 0, wild),
        (16, 12, 1, 0, None),
        (4, 2, 1, 0, lambda known: pd.concat([known] * 4)),
        (600, 2, 1, 0, None),
    ],
)
def test_a_table_model_stays_accurate_and_honest(
    predictor, shots, noise, times, plus, spoil, capsys
):
    table = farms(1, 32 if shots < 100 else 2, shots + 200, noise)
    table["crop"] = table.crop * times + plus
    known = table.groupby("farm").head(shots)
    found = predictor.predict_table(spoil(known) if spoil else known, table.drop(known.index))
    errors = found.crop - found.crop_mean
    assert np.sqrt(np.mean(errors**2)) < (1.3 if shots > 4 else 1.7) * noise * times
    assert 0.85 < np.mean(np.abs(errors) < 1.645 * found.crop_std) < 0.97
    assert "warning" not in capsys.readouterr().err


def test_an_empty_context_gives_the_prior(predictor):
    asked = farms(2, 400, 1).drop(columns="farm")
    found = predictor.predict(asked[:0], asked.crop[:0], asked)
    expected = 200 + 12 * asked.rain + 8 * asked.sun
    assert np.abs(found.mean[:, 0] - expected).mean() < 10
    inside = (found.quantile(0.05)[:, 0] < asked.crop) & (asked.crop < found.quantile(0.95)[:, 0])
    assert 0.8 < inside.mean() < 0.98


def test_an_export_adapts_as_predict_does(predictor):
    exported, task = export(predictor), farms(1, 1, 20).to_numpy(np.float32)
    x, y = task[:, 1:3], 3 * task[:, 3:] + 1000
    expected = predictor.predict(x[:12], y[:12], x[12:])
    found = exported.call(x[:12], y[:12], x[12:])
    assert np.abs(expected.mean - y[12:]).max() < 25
    assert_close((found["mean"], found["std"]), tuple(expected), 1e-2)


def test_eval_scores_the_process_and_a_mixed_model_and_validation_keeps_the_best(run):
    result = evaluate(run, data=farms(0, 80, 20), episodes=64, shots=8)
    for name in ("process", "mixed_model"):
        assert abs(result["baselines"][name]["log_likelihood"] - result["log_likelihood"]) < 0.3
    best = max(metrics(run), key=lambda row: row["val_log_likelihood"])
    assert result["step"] == best["step"]


def test_a_positive_skewed_output_gets_positive_intervals(tmp_path):
    table = farms(0, 60, 20, noise=8)
    table["crop"] = np.exp((table.crop - 240) / 25)
    train(configure(workdir=tmp_path, data=table, model="process", steps=400, **FLAGS))
    task = table[table.farm == table.crop.idxmin() // 20]
    found = load(tmp_path).predict(task[:2], task.crop[:2], task[2:])
    assert found.quantile(0.05).min() > -0.02 * table.crop.median()
    assert np.median(np.abs(found.mean[:, 0] - task.crop[2:])) < 0.05 * table.crop.median()


def test_an_output_of_few_values_is_gaussian_by_default_and_resumes(tmp_path):
    table = farms(0, 20, 10).eval("crop = 1.0 * (crop > 240)")
    config = configure(workdir=tmp_path, data=table, steps=1, num_iters=1, **FLAGS)
    assert config.model.loss == "student_t"
    for _ in range(2):
        train(config)
        assert Record.read(tmp_path).config.model.loss == "gaussian"


@pytest.mark.parametrize("times, plus, noise", [(1, 10, 0), (100, 0, 0), (1, 10, 0.3)])
def test_a_sinusoid_model_follows_another_level_or_unit(regression_run, times, plus, noise):
    rng = np.random.default_rng(0)
    x = rng.uniform(-5, 5, (232, 1))
    y = times * (2 * np.sin(x - 1) + noise * rng.normal(size=x.shape)) + plus
    mean, std = load(regression_run).predict(x[:32], y[:32], x[32:])
    assert np.sqrt(np.mean((mean - y[32:]) ** 2)) < times * (1.4 * noise + 0.05)
    assert np.mean(np.abs(mean - y[32:]) < 1.645 * std) > 0.8


def test_a_sinusoid_model_knows_its_prior(regression_run):
    x = np.linspace(-4.5, 4.5, 50)[:, None]
    mean, _ = load(regression_run).predict(x[:0], x[:0], x)
    assert np.corrcoef(mean[:, 0], -np.cos(x[:, 0]))[0, 1] > 0.8


def test_a_run_of_the_first_release_warns_and_does_not_adapt(tmp_path, capsys):
    shutil.copytree(STORED / "regressor/run", tmp_path / "run")
    x = np.linspace(-4, 4, 10)[:, None]
    watched = load(tmp_path / "run").predict(x, np.sin(x) + 30, x)
    assert "unlike those of training" in capsys.readouterr().err
    record = json.loads((path := tmp_path / "run/config.json").read_text())
    record["options"]["unfamiliar"] = "ignore"
    path.write_text(json.dumps(record))
    assert_close(tuple(watched), tuple(load(tmp_path / "run").predict(x, np.sin(x) + 30, x)))
    assert not capsys.readouterr().err


def test_fine_tuning_an_earlier_run_keeps_its_kind_of_model(tmp_path):
    source = Record.read(STORED / "table/run").config
    options = {"data": farms(0, 9, 3), "init_from": source.workdir, **FLAGS}
    model = with_first_defaults(configure(workdir=tmp_path, **options)).model
    assert (model.start, model.loss, model.unfamiliar) == ("trend", "gaussian", "adapt")
