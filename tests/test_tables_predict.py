"""Tiny runs on tables, from the command line to predictions."""

import json

import jax
import numpy as np
import pandas as pd
import pytest

import metafun_jax
from metafun_jax import MetaFunError
from metafun_jax.predictor.export import export
from metafun_jax.runs.trained import structure_of
from metafun_jax.training import setup

# Compiling is the cost, so these runs have one iteration, one loss and no validation.
TINY = {"num_iters": 1, "hidden_dim": 16, "optimizer": "adam", "train_on_val": True}
REGRESSION = {**TINY, "repr_dim": 16, "anytime": False, "task_column": "shop", "y_columns": "sales"}


def sales(shops=30, rows=16, seed=0):
    """Each shop has a level and a slope in time of its own; all share the effect of the price."""
    rng = np.random.default_rng(seed)
    shop, week = np.divmod(np.arange(shops * rows), rows)
    price, (level, slope) = rng.uniform(1, 3, len(shop)), rng.normal(size=(2, shops))
    return pd.DataFrame(
        {
            "shop": [f"{index:03}" for index in shop],
            "week": week,
            "price": price,
            "sales": 5000 + 100 * level[shop] + 5 * slope[shop] * week - 2 * price,
        }
    )


def trained(factory, frame, **options):
    folder = factory.mktemp("run")
    frame.to_csv(folder / "data.csv", index=False)
    metafun_jax.train(
        metafun_jax.configure(workdir=folder / "run", data=folder / "data.csv", **options)
    )
    return metafun_jax.load(folder / "run")


@pytest.fixture(scope="module")
def regressor(tmp_path_factory):
    return trained(tmp_path_factory, sales(), steps=200, learning_rate=0.01, **REGRESSION)


@pytest.fixture(scope="module")
def forecaster(tmp_path_factory):
    options = {"order_column": "week", "x_columns": "price", "horizon": 4, "shots": "2:6"}
    return trained(tmp_path_factory, sales(), steps=300, learning_rate=0.01, **REGRESSION | options)


def test_many_tasks_at_once_match_one_at_a_time(regressor, capsys):
    rng = np.random.default_rng(0)
    context = sales(4, 20, seed=1).drop(index=[*range(1, 20), *range(25, 40)])
    target = sales(5, 40, seed=1).drop(columns="sales").drop(index=range(3, 40))
    target = target.assign(week=target.week % 16).iloc[rng.permutation(len(target))]
    result = regressor.predict_table(context, target)
    assert "no rows for shop '004'" in capsys.readouterr().err
    pd.testing.assert_frame_equal(result[target.columns], target)
    for shop, rows in result.groupby("shop"):
        own = context[context.shop == shop]
        alone = regressor.predict(own[["week", "price"]].to_numpy(), own.sales, rows)
        np.testing.assert_allclose(rows.sales_mean, alone.mean[:, 0], atol=0.01)
        np.testing.assert_allclose(rows.sales_std, alone.std[:, 0], atol=0.01)


def test_the_command_keeps_the_targets_cells(regressor, cli, tmp_path):
    paths = {name: tmp_path / f"{name}.csv" for name in ("context", "target", "output")}
    paths["context"].write_text("shop,week,price,sales\n007,1,2,5100\n7,1,2,4900\n7,2,2,\n")
    paths["target"].write_text("Note;Price;Week;Shop\n=1+1;2,0;1;7\n0.10;2,0;1;007\n")
    flags = [f"--{name}={path}" for name, path in paths.items()]
    code, _, messages = cli("predict", f"--workdir={regressor.config.workdir}", *flags)
    assert code == 0 and "1 row with no 'sales'" in messages
    output = pd.read_csv(paths["output"], dtype=str)
    assert list(output) == ["Note", "Price", "Week", "Shop", "sales_mean", "sales_std"]
    assert output.iloc[:, :4].to_numpy().tolist() == [
        ["'=1+1", "2,0", "1", "7"],
        ["0.10", "2,0", "1", "007"],
    ]
    np.testing.assert_allclose(output.sales_mean.astype(float), [4900, 5100], atol=50)


def test_what_cannot_be_predicted_is_refused(regressor):
    frame = sales(2, 3)
    for target, message in (
        (frame.drop(columns="price"), "target has no column 'price'"),
        (frame.drop(columns="shop"), "context has several tasks"),
        (frame.assign(shop=None), "names no task"),
        (frame.assign(sales_mean=0), "already has a column 'sales_mean'"),
        (frame.to_numpy(), "must be a pandas DataFrame"),
    ):
        with pytest.raises(MetaFunError, match=message):
            regressor.predict_table(frame, target)
    assert regressor.predict_table(frame, frame[:0]).shape == (0, 6)


def test_tasks_are_found_in_the_index_and_never_pooled(regressor):
    frame = sales(3, 8, seed=1)
    context, target = frame[frame.week < 5], frame[frame.week >= 5].drop(columns="sales")
    expected = regressor.predict_table(context, target).sales_mean
    for index in ("shop", ["shop", "week"]):
        result = regressor.predict_table(context.set_index(index), target.set_index(index))
        np.testing.assert_array_equal(result.sales_mean, expected)
    for disguise, message in (
        (lambda f: f.rename(columns={"shop": "store"}), "'store' looks like several tasks"),
        (lambda f: f.set_index("shop").rename_axis(None), "index.*looks like several tasks"),
    ):
        with pytest.raises(MetaFunError, match=message):
            regressor.predict_table(disguise(context), disguise(target))
        with pytest.raises(MetaFunError, match=message):
            regressor.predict(disguise(context), context.sales, disguise(target))
    for known in (context, context.set_index("shop"), context[:5]):
        with pytest.raises(MetaFunError, match="`predict` takes one task"):
            regressor.predict(known, known.sales, target)
    alone = regressor.predict_table(
        *(f[f.shop == "000"].drop(columns="shop") for f in (context, target))
    )
    np.testing.assert_allclose(alone.sales_mean, expected[:3], atol=0.01)


def test_tasks_of_one_row_are_told_from_row_numbers(regressor):
    frame = sales(3, 2, seed=1).rename(columns={"shop": "store"})
    context, target = frame[::2], frame[1::2]
    with pytest.raises(MetaFunError, match="'store' looks like several tasks"):
        regressor.predict_table(context, target)
    numbered = regressor.predict_table(*(f.assign(store=[1, 2, 3]) for f in (context, target)))
    plain = regressor.predict_table(*(f.drop(columns="store") for f in (context, target)))
    np.testing.assert_array_equal(numbered.sales_mean, plain.sales_mean)


def test_two_series_are_never_blended(forecaster):
    tea = sales(1).assign(item="tea")
    both = pd.concat([tea, tea.assign(item="cake", sales=tea.sales / 10)], ignore_index=True)
    context, target = both[both.week < 12], both[both.week >= 12]
    with pytest.raises(MetaFunError, match="rows of the same time differ in 'item'"):
        forecaster.predict_table(context, target)
    with pytest.raises(MetaFunError, match="rows of the same time differ in 'item'"):
        forecaster.predict(context, context.sales, target)
    with pytest.raises(MetaFunError, match="different outputs for the same 'week'"):
        forecaster.predict(context[["week", "price"]].to_numpy(), context.sales, [[12, 2]])


@pytest.fixture(scope="module")
def by_the_minute(tmp_path_factory):
    frame = sales().assign(till=lambda f: f.index // 16 % 2, shop=lambda f: f.index // 32)
    frame["week"] = pd.Timestamp("2024-02-05") + pd.to_timedelta(frame.week, "min")
    options = {"task_column": "shop,till", "order_column": "week", "x_columns": "week"}
    return trained(tmp_path_factory, frame, steps=1, **REGRESSION | options)


def test_each_pair_of_names_is_a_task_and_targets_follow_the_contexts_dates(by_the_minute, capsys):
    times = ["31-01-2024 23:58", "31-01-2024 23:59"]
    context = pd.DataFrame({"shop": 1, "till": [0, 0, 1, 1], "week": 2 * times})
    context["sales"] = [500, 500, 9000, 9000]
    target = pd.DataFrame({"shop": 1, "till": [1, 0], "week": "01-02-2024 00:00"})
    result = by_the_minute.predict_table(context, target)
    np.testing.assert_allclose(result.sales_mean, [9000, 500], atol=100)
    alone = by_the_minute.predict(context[:2], context.sales[:2], target[1:])
    np.testing.assert_allclose(alone.mean[0], result.sales_mean[1], atol=0.01)
    assert "the context's last" not in capsys.readouterr().err


def test_an_export_that_float32_would_blur_is_refused(by_the_minute):
    with pytest.raises(MetaFunError, match="would blur 'week'"):
        export(by_the_minute)
    x = np.float32(19_758 + np.arange(4)[:, None] / 1440)
    assert np.isnan(by_the_minute.model(x, 5000 + 0 * x, x).mean).all()


def test_far_inputs_are_reported_for_arrays(regressor, capsys):
    regressor.predict([[1, 2]], [5000], [[2, 2]])
    assert not capsys.readouterr().err
    regressor.predict([[1, 2]], [5000], [[2, 200]])
    assert "x_target: 'price' is far outside the training range" in capsys.readouterr().err


def test_eval_on_other_data_counts_tasks_and_shows_baselines(forecaster, cli, tmp_path):
    later = sales(9, seed=2).assign(week=lambda f: f.week + 10**9, sales=lambda f: f.sales + 1e4)
    later.to_parquet(tmp_path / "later.parquet")
    flags = f"--data={tmp_path / 'later.parquet'}", "--split=all", "--episodes=200", "--json"
    result = json.loads(cli("eval", f"--workdir={forecaster.config.workdir}", *flags)[1])
    assert result["tasks"] == 9
    assert result["rmse"] < 0.7 * result["baselines"]["last_value"]["rmse"]
    assert {"log_likelihood", "coverage_90"} < result["baselines"]["mixed_model"].keys()


def test_a_forecast_holds_at_any_time_and_level(forecaster, capsys):
    frame = sales(3, seed=3)
    moved = frame.assign(week=frame.week + 10**10, sales=frame.sales + 20_000)
    past = frame.week < 12
    here, there = (forecaster.predict_table(f[past], f[~past]) for f in (frame, moved))
    np.testing.assert_allclose(there.sales_mean - 20_000, here.sales_mean, atol=0.1)
    np.testing.assert_allclose(there.sales_std, here.sales_std, rtol=0.01)
    context, target = moved[:12][::-1], moved[12:16]
    alone = forecaster.predict(context, context.sales, target)
    np.testing.assert_allclose(alone.mean[:, 0], there.sales_mean[:4], atol=0.1)
    assert not capsys.readouterr().err


def test_targets_out_of_reach_are_reported(forecaster, capsys):
    frame = sales(1)
    forecaster.predict_table(frame[:10], frame[9:])
    forecaster.predict(frame[:10], frame.sales[:10], frame[9:])
    messages = capsys.readouterr().err
    assert messages.count("more than the horizon, 4, after the context's last in 2 rows") == 2
    assert messages.count("not after the context's last in 1 row") == 2


def test_a_forecast_with_no_history_is_the_training_distribution(forecaster):
    prior = forecaster.predict([], [], [[3, 2.0]])
    np.testing.assert_allclose(np.concatenate(prior), forecaster.spec.y_scaling)


def test_an_exported_forecaster_reads_the_latest_rows(forecaster):
    frame = sales(1, seed=4)
    x, y = frame[["week", "price"]].to_numpy(np.float32), frame[["sales"]].to_numpy(np.float32)
    exported = export(forecaster).call(x[:12], y[:12], x[12:])
    expected = forecaster.predict(x[6:12], y[6:12], x[12:])
    np.testing.assert_allclose(exported["mean"], expected.mean, atol=0.05)


def test_fine_tuning_starts_from_the_weights_and_the_preprocessing(regressor, tmp_path):
    sales(seed=5).to_csv(tmp_path / "other.csv", index=False)
    config = metafun_jax.configure(
        workdir=tmp_path,
        data=tmp_path / "other.csv",
        init_from=regressor.config.workdir,
        **REGRESSION,
    )
    record, dataset = setup.read_data(config, None, None)
    assert record.spec.to_json() == regressor.spec.to_json()
    weights = setup.starting_weights(record, dataset, structure_of(record, None), None)
    np.testing.assert_equal(weights, jax.device_get(regressor.weights))


def test_classes_within_tasks_keep_their_labels(tmp_path_factory):
    rng = np.random.default_rng(0)
    site, kind = np.divmod(np.arange(360) // 12, 3)
    angle = rng.uniform(0, 6, 10)[site] + 2.1 * kind + rng.normal(0, 0.05, 360)
    frame = pd.DataFrame(
        {"site": site, "a": 1e6 * np.cos(angle), "b": np.sin(angle), "kind": 10 * (kind + site % 2)}
    )
    options = {"task_column": "site", "label_column": "kind", "ways": 3, "steps": 2}
    classifier = trained(tmp_path_factory, frame, **TINY | options)
    context, target = frame[::4], frame[1::4].drop(columns="kind")
    result = classifier.predict_table(context, target)
    pd.testing.assert_series_equal(result.predicted_label, frame.kind[1::4], check_names=False)
    np.testing.assert_allclose(result.filter(like="prob_").sum(axis=1), 1, atol=1e-5)
    assert (result.prob_30[result.site % 2 == 0] == 0).all()
    with pytest.raises(MetaFunError, match="no rows for site '9'"):
        classifier.predict_table(context[context.site < 9], target)
