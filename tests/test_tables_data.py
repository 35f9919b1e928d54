"""From a table to a data set: roles, encodings, episodes and baselines."""

import dataclasses
import json

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from metafun_jax.config import DataConfig
from metafun_jax.core.episode import Episode
from metafun_jax.data.dataset import Spec
from metafun_jax.data.samplers import first_episodes
from metafun_jax.data.sources import encode_inputs, load_dataset
from metafun_jax.data.tables.samplers import find_cuts
from metafun_jax.errors import MetaFunError
from metafun_jax.evaluation.rules import for_forecasts, for_regression

FLAGS = {"task_column": "shop", "y_columns": "y", "split_column": "split"}


def shops(sizes=(12, 3, 8, 6, 6), **columns):
    """y is 100 * shop + t, so that a value tells which row it came from."""
    shop = np.repeat(np.arange(len(sizes)), sizes)
    t = np.concatenate([np.arange(size) for size in sizes])
    split = np.array(["train"] * (len(sizes) - 2) + ["val", "test"])[shop]
    frame = pd.DataFrame({"shop": shop, "t": t, "y": 100 * shop + t, "split": split})
    return frame.assign(**{name: np.resize(cells, len(t)) for name, cells in columns.items()})


@pytest.fixture
def load(tmp_path):
    def load(frame, spec=None, suffix=".csv", **flags):
        path = tmp_path / f"t{suffix}"
        frame.to_parquet(path) if suffix == ".parquet" else frame.to_csv(path, index=False)
        load.config = DataConfig(data=str(path), **FLAGS | flags)
        return load_dataset(load.config, spec)

    return load


def drawn(dataset, sizes, count=200):
    """The y of each training episode's real context and targets."""
    batch = first_episodes(dataset.sampler("train", sizes), count)
    context, targets = (
        dataset.spec.y_scaling.inverse().apply(y)[..., 0].round().astype(int)
        for y in (batch.y_context, batch.y_target)
    )
    return [
        (context[i][batch.context_mask[i]].tolist(), targets[i][batch.target_mask[i]].tolist())
        for i in range(count)
    ], batch


def test_encoding_is_fitted_on_training_rows_and_survives_json(load, capsys):
    frame = shops(size=[1.0, np.nan, 3.0], kind=["a", "B"], same=[7])
    frame.loc[frame.split != "train", ["size", "kind", "same"]] = [1e9, "c", 8]
    spec = Spec.from_json(json.loads(json.dumps(load(frame).spec.to_json())))
    train = frame[frame.split == "train"]
    assert spec.y_scaling.shift == pytest.approx([train.y.mean()])
    assert spec.x_scaling.scale[0] == pytest.approx(train.t.std(ddof=0))

    new = pd.DataFrame({"KIND": [" b", "c"], "size": [2, None], "t": [4, 500], "other": "?"})
    expected = [[4, 2, 0, 0, 1], [500, 1, 1, 0, 0]]
    assert encode_inputs(spec, new, "x").tolist() == expected
    warnings = capsys.readouterr().err
    assert "'t' is far outside the training range, 0 to 11" in warnings and ": 'c'" in warnings
    assert encode_inputs(spec, [[4, 2, "b", 7], [500, None, "c", 7]], "x").tolist() == expected
    with pytest.raises(MetaFunError, match="x has no column 'size'"):
        encode_inputs(spec, new.drop(columns="size"), "x")
    with pytest.raises(MetaFunError, match="the columns t, size, kind, same"):
        encode_inputs(spec, np.ones((2, 3)), "x")


def test_the_summary_says_what_was_left_out(load):
    frame = shops((70, 1, 70, 6, 6), same=[7], note=[f"n{i}" for i in range(200)])
    frame.loc[3, "y"] = np.nan
    summary = "\n".join(load(frame).summary)
    for part in (
        "train: 139 rows, 2 tasks",
        "inputs: t (number)\n",
        "1 row with no 'y', from row 5",
        "1 task with only one row: '1'",
        "every training row: 'same'",
        "'note': most rows have a text of their own",
    ):
        assert part in summary


def test_seeded_splits_ignore_the_format_and_never_read_a_split_column(load):
    frame = shops((3,) * 12, day=pd.date_range("2024", periods=5), kind=["a", "b", None])
    flags = {"split_column": "", "x_columns": "t,day,kind"}
    fingerprint = load(frame, **flags).fingerprint
    assert load(frame, suffix=".parquet", **flags).fingerprint == fingerprint
    assert load(frame, split_seed=1, **flags).fingerprint != fingerprint
    assert load(shops(), split_column="").spec.x_shape == (1,)


@pytest.mark.parametrize(
    ("column", "cells", "reason"),
    [
        ("n", range(35), "it numbers the rows"),
        ("ID", 7 * np.random.default_rng(0).permutation(35), "it numbers the rows"),
        ("opened", ["2019-05-01"], "it holds dates"),
        ("tags", pd.Series([["a"], ["b", "c"]]), "its cells hold lists"),
    ],
)
def test_columns_that_are_no_inputs_are_left_out_and_reported(load, column, cells, reason):
    dataset = load(shops(**{column: cells}), suffix=".parquet")
    assert dataset.fingerprint == load(shops()).fingerprint
    assert f"left out {column!r}: {reason}" in "\n".join(dataset.summary)


def test_a_forecast_leaves_out_a_second_date(load):
    frame = shops(shipped=pd.date_range("2024", periods=9))
    dataset = load(frame, order_column="t", x_columns="t")
    assert dataset.spec.x_shape == (1,) and "--x_columns: 'shipped'" in "\n".join(dataset.summary)


def test_durations_are_days_and_string_views_are_text(load, tmp_path):
    frame = shops(wait=[0.5, 2.0], kind=["a", "b", "c"])
    table = pa.table(frame.assign(wait=pd.to_timedelta(frame.wait, "D")))
    table = table.set_column(5, "kind", table["kind"].cast(pa.string_view()))
    pyarrow.parquet.write_table(table, path := tmp_path / "typed.parquet")
    assert load_dataset(DataConfig(str(path), **FLAGS)).fingerprint == load(frame).fingerprint


@pytest.mark.parametrize(("trained", "asked"), [([0, 1], [False, True]), ([False, True], [0, 1])])
def test_truth_values_are_zeros_and_ones(load, trained, asked):
    spec = load(shops(sale=trained)).spec
    frames = (pd.DataFrame({"t": 1, "sale": cells}) for cells in (asked, trained))
    np.testing.assert_array_equal(*(encode_inputs(spec, frame, "x") for frame in frames))


def test_what_a_mask_hides_is_a_gap(load):
    spec = load(shops(size=[1.0, np.nan, 3.0])).spec
    masked = np.ma.masked_equal([[4, -999], [5, 3]], -999)
    assert encode_inputs(spec, masked, "x").tolist() == [[4, 1, 1], [5, 3, 0]]


def test_two_series_in_one_task_are_refused_and_kept_apart_by_two_columns(load):
    tea = shops().assign(item="tea")
    frame, flags = pd.concat([tea, tea.assign(item="cake", y=-tea.y)]), {"order_column": "t"}
    with pytest.raises(MetaFunError, match="rows of the same time differ in 'item'"):
        load(frame, x_columns="t", **flags)
    dataset = load(frame, x_columns="t", task_column="shop,item", **flags)
    assert dataset.summary[1] == "train: 46 rows, 6 tasks"


def test_a_wide_table_gets_a_hint(load):
    with pytest.raises(MetaFunError, match=r"a column for each time \('2020', .*reshape it"):
        load(pd.DataFrame({"shop": range(9), "2020": 1, "2021": 2, "2022": 3}))


def test_category_columns_turns_codes_into_categories(load):
    assert load(shops(code=["10", "20", "x"]), category_columns="code").spec.x_shape == (4,)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_any_magnitude_gives_the_same_episodes(load, scale):
    plain = load(shops()).sampler("val", load.config)
    frame = shops().assign(t=lambda f: (f.t + 1e9) * scale, y=lambda f: f.y * scale)
    scaled = load(frame).sampler("val", load.config)
    np.testing.assert_allclose(scaled.x, plain.x, atol=1e-5)
    np.testing.assert_allclose(scaled.picker.y, plain.picker.y, atol=1e-5)


@pytest.mark.parametrize(
    ("columns", "flags", "message"),
    [
        (
            {"day": ["2024-01-01", "2024-01-02"]},
            {},
            "--order_column=day, or name it in --x_columns",
        ),
        ({"day": ["2024-01-01", "2024-01-02"]}, {"x_columns": "t"}, "--order_column=day"),
        ({"split": ["train", "test"]}, {}, "more than one split"),
        ({"split": ["trian"]}, {}, "'trian' in column 'split' must be train, val or test"),
        ({"t": ["1", "2", "3?"]}, {}, "'3\\?' in column 't'.*--category_columns"),
        ({"t": [1]}, {}, "no input column that varies"),
        ({"y": ["a"]}, {}, "--label_column"),
        ({"y": [np.nan]}, {}, "no usable rows"),
        ({"t": ["a", "b"]}, {"order_column": "t", "x_columns": "t"}, "is no time"),
        ({}, {"x_columns": "t,Y"}, "both --y_columns and --x_columns"),
        ({}, {"y_columns": "z"}, "no column 'z'; it has 'shop'"),
        ({}, {"task_column": ""}, "needs --task_column"),
        ({}, {"order_column": "t"}, "needs --x_columns"),
        ({}, {"horizon": 3}, "without --order_column"),
        ({}, {"order_column": "t", "x_columns": "t", "horizon": 0.5}, "steps of 1"),
    ],
)
def test_bad_tables_and_flags(load, columns, flags, message):
    with pytest.raises(MetaFunError, match=message):
        load(shops(**columns), **flags)


def test_a_stored_spec_keeps_its_preprocessing_and_its_columns(load):
    spec = load(shops()).spec
    other = shops().assign(t=lambda f: 3 * f.t, extra=1.5).rename(columns={"shop": "store"})
    again = load(other, spec, task_column="store").spec
    assert again.x_scaling is spec.x_scaling and again.format["inputs"] == spec.format["inputs"]
    assert again.format["task"] == ["store"]
    with pytest.raises(MetaFunError, match="trained with --x_columns=t;"):
        load(other, spec, task_column="store", x_columns="t,extra")


def test_an_episode_is_all_of_one_task_and_never_repeats_a_row(load):
    dataset = load(shops())
    episodes, batch = drawn(dataset, dataclasses.replace(load.config, shots=5, queries=1000))
    assert batch.target_mask.shape[1] == 7 and set(batch.task) == {0, 1, 2}
    for task, (context, targets) in zip(batch.task, episodes, strict=True):
        size = (12, 3, 8)[task]
        assert sorted(context + targets) == list(range(100 * task, 100 * task + size))
        assert len(context) == min(5, size - 1)


def test_a_forecast_sees_the_latest_past_and_asks_within_the_horizon(load):
    frame = shops().sample(frac=1, random_state=0)
    dataset = load(frame, order_column="t", x_columns="t", horizon=3, shots=4)
    episodes, _ = drawn(dataset, load.config)
    for context, targets in episodes:
        task, now = divmod(max(context), 100)
        assert sorted(context) == [100 * task + t for t in range(max(now - 3, 0), now + 1)]
        future = range(now + 1, min(now + 4, (12, 3, 8)[task]))
        assert sorted(targets) == [100 * task + t for t in future]
    assert {max(context) for context, _ in episodes} == {*range(3, 11), 101, *range(203, 207)}


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(-4, 9)), min_size=1), st.integers(1, 5))
def test_cuts_match_a_search_of_every_row(rows, horizon):
    rows, expected = sorted(rows), []
    for row, (task, time) in enumerate(rows):
        past = [t for k, t in rows[:row] if k == task]
        if past and past[-1] < time <= past[-1] + horizon:
            future = [t for k, t in rows[row:] if k == task and t <= past[-1] + horizon]
            expected.append((row, len(past), len(future)))
    task, time = np.array(rows).T
    assert list(zip(*find_cuts(task, time.astype(float), horizon), strict=True)) == expected


def test_baselines():
    x = np.tile(np.linspace(-9, 9, 200), 4)[:, None]
    task = np.repeat(np.arange(4), 200)
    rules = for_regression(x, 2 * x + task[:, None] - 1.5, task)
    rules |= for_forecasts(0)
    # The third context point is padding.
    x_context, y_context = np.array([[2.0], [0.0], [9.0]]), np.array([[16.0], [10.0], [99.0]])
    episode = Episode(x_context, y_context, np.array([[4.0]]), np.zeros((1, 1)), np.arange(3) < 2)
    episode = jax.device_put(episode)
    assert {name: rule(episode).mean.item() for name, rule in rules.items()} == pytest.approx(
        {
            "context_mean": 13,
            "pooled_linear": 8,
            "linear_offset": 19,
            "last_value": 16,
            "linear_trend": 22,
        },
        abs=0.01,
    )
