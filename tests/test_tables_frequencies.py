"""A task's rows are a sample, so a rare class gets a low probability."""

import numpy as np
import pandas as pd
import pytest

from metafun_jax import MetaFunError, configure, evaluate, load, train
from metafun_jax.data.samplers import first_episodes
from metafun_jax.data.sources import load_dataset
from metafun_jax.predictor.export import export

FLAGS = {"task_column": "clinic", "label_column": "ill"}


def patients(clinics, rows, seed=0):
    """About 9% are ill. Each clinic has a rate and a risk factor of its own."""
    rng = np.random.default_rng(seed)
    clinic, x = np.repeat(np.arange(clinics), rows), rng.normal(size=(clinics * rows, 3))
    slopes = rng.normal(size=(clinics, 3))
    slopes *= 1.5 / np.linalg.norm(slopes, axis=1, keepdims=True)
    logits = rng.normal(-3.1, 0.3, clinics)[clinic] + (x * slopes[clinic]).sum(1)
    ill = (rng.logistic(size=len(x)) < logits).astype(int)
    return pd.DataFrame(x, columns=["a", "b", "c"]).assign(clinic=clinic, ill=ill)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("clinics") / "t.csv"
    patients(50, 300).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def predictor(table):
    options = {"steps": 300, "num_iters": 3, "eval_every": 150, "eval_episodes": 64}
    train(configure(workdir=table.with_name("run"), data=table, **FLAGS, **options))
    return load(table.with_name("run"))


@pytest.mark.parametrize("rows", [30, 100, 1000])
def test_it_beats_the_contexts_base_rate(predictor, rows):
    new = patients(40, rows + 300, seed=1)
    known = new.index % (rows + 300) < rows
    result = predictor.predict_table(new[known], new[~known])
    rate = result.clinic.map(new[known].groupby("clinic").ill.mean())
    assert result.prob_1.mean() == pytest.approx(result.ill.mean(), abs=0.015)
    assert ((result.prob_1 - result.ill) ** 2).mean() < 0.96 * ((rate - result.ill) ** 2).mean()


def test_a_class_that_a_sample_lacks_is_unlikely_but_possible(predictor):
    frame = patients(1, 200, seed=2)
    well = frame[frame.ill == 0][:10]
    result = predictor.predict(well, well.ill.astype(bool), frame)
    assert result.classes.tolist() == [False, True] and 0.01 < result.probs[:, 1].mean() < 0.1
    np.testing.assert_allclose(
        predictor.predict_table(well, frame).prob_1, result.probs[:, 1], 1e-3
    )


def test_an_export_agrees(predictor):
    frame = patients(1, 60, seed=3)
    x, y = frame[["a", "b", "c"]].to_numpy(np.float32), frame.ill.to_numpy(np.int32)
    exported = export(predictor).call(x, y, -x, np.ones(2, bool))
    np.testing.assert_allclose(exported["probs"], predictor.predict(x, y, -x).probs, atol=1e-3)


def test_eval_reports_log_loss_and_brier_beside_the_base_rate(predictor):
    result = evaluate(predictor.config.workdir, shots=100, episodes=100)
    rate = result["baselines"]["base_rate"]
    assert rate["brier"] == pytest.approx(0.09 * 0.91, abs=0.015)
    assert rate["log_loss"] == pytest.approx(0.30, abs=0.04)
    assert result["brier"] < rate["brier"] and result["log_loss"] < rate["log_loss"]


@pytest.mark.parametrize(
    ("options", "share"), [({}, 0.09), ({"frequencies": "balanced", "ways": 2}, 0.5)]
)
def test_episodes_are_samples_unless_balance_is_asked_for(table, options, share):
    data = configure(workdir="run", data=table, **FLAGS, **options).data
    batch = first_episodes(load_dataset(data).sampler("train", data), 200)
    assert batch.y_context[batch.context_mask].mean() == pytest.approx(share, abs=0.02)


def test_fine_tuning_keeps_the_kind_of_episode(predictor, table, tmp_path):
    options = {"frequencies": "balanced", "init_from": predictor.config.workdir}
    with pytest.raises(MetaFunError, match="natural --frequencies"):
        train(configure(workdir=tmp_path, data=table, **FLAGS, **options))
