"""A gap in one output costs that cell alone: in a model, a table, a score and a context."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from helpers import assert_close
from scipy import stats

from metafun_jax import (
    Episode,
    Gaussian,
    MetaFunError,
    Model,
    Objective,
    configure,
    evaluate,
    export,
    load,
    train,
)
from metafun_jax.config import DataConfig
from metafun_jax.core import Context
from metafun_jax.core.likelihoods import LIKELIHOODS
from metafun_jax.core.scaling import Scaling
from metafun_jax.data.samplers import first_episodes
from metafun_jax.data.sources import load_dataset
from metafun_jax.evaluation.rules import for_regression
from metafun_jax.evaluation.scoring import _score
from metafun_jax.evaluation.summary import in_user_units
from metafun_jax.layers.learner import Iterative
from metafun_jax.models.forecaster import Forecaster
from metafun_jax.models.wrappers import Scaled
from metafun_jax.runs.directory import Record

X, Y = (np.random.default_rng(n).normal(size=(2, 5, n)).astype(np.float32) for n in (3, 2))
KNOWN = np.tile([[True, True], [True, False], [False, True], [True, True], [False] * 2], (2, 1, 1))
GAPPY = np.where(KNOWN, Y, np.nan)
FLAGS = {"task_column": "shop", "y_columns": "a,b", "split_column": "split"}


class Means(Iterative, Model):
    """Predicts the mean of each output's known cells, with a std that counts the real points."""

    reads_gaps, num_iters = True, 1

    def __init__(self):
        self.gain = nnx.Param(jnp.ones(()))

    def prepare(self, context, key):
        assert context.mask.ndim == 1
        known = context.mask[:, None] & ~jnp.isnan(context.y)
        mean = jnp.where(known, context.y, 0).sum(0) / jnp.maximum(known.sum(0), 1)
        return jnp.maximum(context.mask.sum(), 1.0), lambda *_, **__: self.gain[...] * mean

    def predict_task(self, count, mean, x, key):
        mean = jnp.broadcast_to(mean, (x.shape[0], len(mean)))
        return Gaussian(mean, count * jnp.ones_like(mean))


def test_a_model_that_reads_gaps_adapts_once_to_points_with_any_output():
    state = Means().adapt(Context(X, np.where(KNOWN, Y, 99), KNOWN))
    assert not state.by_output and np.array_equal(state.mask, KNOWN.any(-1))
    assert_close(state.adapted, np.nanmean(GAPPY, 1))


def test_its_loss_counts_the_known_cells_through_a_transform_and_the_objective():
    episodes = Episode(X, GAPPY, -X, -GAPPY, KNOWN, KNOWN)
    scaled = Scaled(Means(), None, Scaling(np.ones(2), np.full(2, 2.0)))

    def expected(y, unit=1):
        cells = -stats.norm.logpdf((y - np.nanmean(GAPPY, 1, keepdims=True)) / unit, 0, 4)
        return np.nanmean(cells[:, :4], -1).mean()

    objective = Objective(anytime=False, context_loss=True)
    for model, loss, value in (
        (Means(), lambda model: model.loss(episodes), expected(-GAPPY)),
        (scaled, lambda model: model.loss(episodes), expected(-GAPPY, 2)),
        (Means(), lambda model: objective(model, episodes), expected(-GAPPY) + expected(GAPPY)),
    ):
        found, gradients = nnx.jit(nnx.value_and_grad(loss))(model)
        assert_close(found, value)
        assert all(np.isfinite(leaf) and leaf != 0 for leaf in jax.tree.leaves(gradients))


def test_a_blurred_output_is_not_taken_for_a_gap_and_a_forecaster_adapts_by_output():
    scaled = Scaled(Means(), None, Scaling(np.zeros(2), np.ones(2)))
    assert np.isnan(jax.jit(lambda y: scaled(X[0], y, X[0]).mean)(Y[0] + 1e9 * KNOWN[0])).all()
    forecaster = Forecaster(Means(), 0, 5, [1.0, 1.0])
    mean = jax.jit(lambda y: forecaster(X, y, X, context_mask=KNOWN).mean)(GAPPY)
    assert_close(mean[:, 0], np.nanmean(GAPPY, 1))


def shops():
    """Six shops of eight rows. Output a lacks 12 cells, and b lacks 8 others."""
    shop, t = np.divmod(np.arange(48), 8)
    split = np.array(["train"] * 4 + ["val", "test"])[shop]
    a, b = np.where(t % 4 == 1, np.nan, shop + t), 100.0 * shop - 10 * t
    b[(t == 2) | ((t == 3) & (shop > 3))] = np.nan
    return pd.DataFrame({"shop": shop, "t": t, "a": a, "b": b, "split": split})


def read(frame, path, **flags):
    frame.to_csv(path / "shops.csv", index=False)
    config = DataConfig(data=str(path / "shops.csv"), **FLAGS | flags)
    return load_dataset(config), config


def test_a_table_keeps_each_row_that_has_an_output(tmp_path):
    frame = shops()
    frame.loc[0, ["a", "b"]] = np.nan
    dataset, config = read(frame, tmp_path)
    np.testing.assert_array_equal(dataset.rows.y, frame[["a", "b"]][1:])
    summary = "\n".join(dataset.summary)
    assert "left out 1 row with no output" in summary and "'a' has 12 gaps" in summary
    training = frame[["a", "b"]][:32]
    np.testing.assert_allclose(dataset.spec.y_scaling, [training.mean(), training.std(ddof=0)])

    batch = first_episodes(dataset.sampler("train", config), 20)
    assert batch.batch == (20,) and batch.target_mask.shape == batch.y_target.shape
    real = batch.targets.point_mask
    assert np.array_equal(batch.target_mask[real], np.isfinite(batch.y_target[real]))
    assert not batch.target_mask[real].all()
    dataset.check_outputs(Gaussian, "train", config)


def test_gaps_are_no_unsupported_values(tmp_path):
    dataset, config = read(shops().assign(b=shops().b.abs()), tmp_path)
    raw = dataclasses.replace(dataset, spec=dataclasses.replace(dataset.spec, y_scaling=None))
    raw.check_outputs(LIKELIHOODS["negative_binomial"], "train", config)


def test_a_complete_table_and_a_forecast_have_masks_of_whole_points(tmp_path):
    complete, config = read(shops().dropna(), tmp_path)
    assert first_episodes(complete.sampler("train", config), 1).context_mask.ndim == 2
    forecast, _ = read(shops(), tmp_path, order_column="t", x_columns="t")
    assert np.array_equal(forecast.rows.y, complete.rows.y) and not forecast.spec.output_gaps


def test_an_output_with_no_training_value_is_refused(tmp_path):
    frame = shops()
    frame.loc[:31, "b"] = np.nan
    with pytest.raises(MetaFunError, match="no 'b' in any training row"):
        read(frame, tmp_path)


def test_a_run_that_left_out_rows_with_gaps_keeps_its_fingerprint(tmp_path):
    dataset, _ = read(shops().dropna(), tmp_path)
    read(shops(), tmp_path)
    config = configure(workdir=tmp_path, data=tmp_path / "shops.csv", **FLAGS)
    Record(config, dataset.spec, dataset.fingerprint, False).write()
    stored = json.loads((tmp_path / "config.json").read_text())
    del stored["spec"]["format"]["output_gaps"]
    (tmp_path / "config.json").write_text(json.dumps(stored))
    assert load_dataset(config.data, Record.read(tmp_path).spec).fingerprint == dataset.fingerprint
    assert load_dataset(config.data).fingerprint != dataset.fingerprint


def test_scores_count_the_known_cells_in_the_users_units(tmp_path):
    spec = read(shops(), tmp_path)[0].spec
    scale, y = spec.y_scaling.scale, 2 * GAPPY[0, :4]
    episode = Episode(X[0], Y[0], X[0], 2 * GAPPY[0], KNOWN[0], KNOWN[0]).cleaned()
    scores = _score(Gaussian(jnp.zeros((5, 2)), jnp.ones((5, 2))), episode)
    inside = np.where(np.isnan(y), np.nan, abs(y) < 1.645)
    expected = {
        "mse": np.nanmean((y * scale) ** 2),
        "log_likelihood": np.nansum(stats.norm.logpdf(y * scale, 0, scale), 1).mean(),
        "coverage_90": np.nanmean(inside, 1).mean(),
    }
    assert in_user_units(jax.device_get(scores), spec) == pytest.approx(expected, rel=1e-5)


def test_the_simple_rules_treat_each_output_as_if_it_were_alone():
    rows = shops()
    x, y, task = rows[["t"]].to_numpy(float), rows[["a", "b"]].to_numpy(), rows.shop.to_numpy()
    episode = Episode(x[:5], y[:5], x[5:8], y[5:8]).completed()
    for name, rule in for_regression(x, y, task).items():
        for i, own in enumerate(~np.isnan(y.T)):
            alone = for_regression(x[own], y[own, i, None], task[own])[name]
            context = x[:5][own[:5]], y[:5][own[:5], i, None]
            expected = alone(Episode(*context, x[5:8], y[5:8, :1]).completed()).mean
            assert_close(rule(episode).mean[:, i], expected[:, 0])


def means(config, spec, rngs):
    return Means()


@pytest.fixture(scope="module", params=[None, means], ids=["by_output", "reads_gaps"])
def run(request, tmp_path_factory):
    """A short run on a table with gaps, and the factory of its model."""
    path = tmp_path_factory.mktemp("gaps")
    data = read(shops(), path)[1].data
    small = {"steps": 2, "batch_size": 2, "eval_episodes": 4, "shots": "1:4", "model": "cnp"}
    train(configure(workdir=path / "run", data=data, **small, **FLAGS), model_factory=request.param)
    return path / "run", request.param


def test_a_run_is_scored_beside_the_rules(run):
    scores = evaluate(run[0], model_factory=run[1], episodes=8)
    rules = [rule["mse"] for rule in scores["baselines"].values()]
    assert np.isfinite([scores["mse"], scores["log_likelihood"], *rules]).all()


def test_every_way_to_predict_uses_the_known_cells(run):
    predictor, frame = load(run[0], model_factory=run[1]), shops()
    context = pd.concat([frame[frame.shop == 5][:5], frame[frame.shop == 4].dropna()])
    x, y = context[["t"]].to_numpy(float)[:5], context[["a", "b"]].to_numpy()[:5]
    mean, _ = predictor.predict(x, y, x)
    filled = np.where(np.isnan(y), np.nanmean(y, 0), y)
    for i, own in enumerate(~np.isnan(y.T)):
        assert_close(mean[:, i], predictor.predict(x[own], filled[own], x).mean[:, i])

    for same in (
        np.ma.masked_equal(np.nan_to_num(y, nan=-9), -9),
        pd.DataFrame(y, dtype="Float64"),
    ):
        assert_close(predictor.predict(x, same, x).mean, mean)
    table = predictor.predict_table(context, context[["shop", "t"]])[["a_mean", "b_mean"]]
    complete = context[["t"]][5:], context[["a", "b"]][5:], context[["t"]][5:]
    assert_close(table.to_numpy(), np.concatenate([mean, predictor.predict(*complete).mean]))
    call = export(predictor).call
    assert_close(call(*map(np.float32, (x, y, x)))["mean"], mean)
    assert_close(
        call(*map(np.float32, (x, filled, x)))["mean"], predictor.predict(x, filled, x).mean
    )

    for wrong in ([np.nan, np.nan], [np.inf, 1]):
        with pytest.raises(MetaFunError, match="infinity or nothing but NaN, first in row 1"):
            predictor.predict(x[:2], [[1, np.nan], wrong], x)
