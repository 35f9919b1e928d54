"""From Python: flag files, and data frames or arrays in place of files."""

import numpy as np
import pandas as pd
import pytest
from helpers import CLASSIFICATION, metrics, saved

from metafun_jax import MetaFunError, compare, configure, evaluate, load, train
from metafun_jax.data.sources import load_dataset

INPUTS = {"task_column": "shop", "x_columns": "day,price,weather"}
SHOPS = INPUTS | {"y_columns": "sales", "num_iters": 1, "eval_episodes": 8}


@pytest.fixture(scope="module")
def shops(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("shops") / "shops.csv"
    columns = {
        "shop": np.arange(600) // 20,
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(600) % 20, "D"),
        "price": np.where(rng.random(600) < 0.1, np.nan, rng.random(600).round(2)),
        "weather": rng.choice(["sun", "rain", ""], 600),
        "open": rng.random(600) < 0.5,
        "sales": rng.normal(size=600).round(3),
    }
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


def dataset(data, **options):
    return load_dataset(configure(workdir="run", data=data, **options).data)


def test_a_study_refuses_data_in_memory_before_it_trains(shops, tmp_path):
    with pytest.raises(MetaFunError, match="pass the file"):
        compare(workdir=tmp_path / "study", data=pd.read_csv(shops), **SHOPS)
    assert not (tmp_path / "study").exists()


def test_a_flag_file_is_read_as_the_command_reads_it_and_keywords_win(tmp_path):
    (base := tmp_path / "base.flags").write_text("--steps=7\n--seed=1\n--nostandardize\n")
    (path := tmp_path / "a.flags").write_text(
        f"# A comment.\n--flagfile={base}\n--seed=2\n--num_iters=4\n--workdir=run\n--preset=paper\n"
    )
    expected = {"workdir": "run", "preset": "paper", "steps": 7, "seed": 2, "standardize": False}
    assert configure(flagfile=path, num_iters=6, steps=None) == configure(num_iters=6, **expected)


@pytest.mark.parametrize(
    ("text", "message"), [(None, "Unable to open"), ("--stps=1", "try --steps")]
)
def test_a_bad_flag_file_is_refused(tmp_path, text, message):
    if text:
        (tmp_path / "a.flags").write_text(text)
    with pytest.raises(MetaFunError, match=message):
        configure(workdir="run", flagfile=tmp_path / "a.flags")


def test_a_frame_gives_the_run_of_its_file_and_is_asked_for_when_needed(shops, tmp_path, cli):
    frame, workdir, other = pd.read_csv(shops), tmp_path / "frame", tmp_path / "file"
    for steps in (2, 4):
        train(configure(workdir=workdir, data=frame.copy(), steps=steps, **SHOPS))
        train(configure(workdir=other, data=shops, steps=steps, **SHOPS))
    np.testing.assert_equal(saved(workdir), saved(other))
    assert evaluate(workdir, data=frame, episodes=8) == evaluate(other, episodes=8)
    predicted = (load(run).predict_table(frame[:10], frame[10:20]) for run in (workdir, other))
    pd.testing.assert_frame_equal(*predicted)

    code, _, message = cli("eval", f"--workdir={workdir}")
    assert code == 1 and "pass data=frame in Python, or --data=FILE" in message
    with pytest.raises(MetaFunError, match="trained on other data"):
        train(configure(workdir=workdir, data=frame[1:], steps=4, **SHOPS))
    assert train(configure(workdir=workdir, data=shops, steps=4, **SHOPS)).step == 4


@pytest.mark.parametrize(
    "reshape",
    [
        lambda frame: frame.assign(day=pd.to_datetime(frame.day)),
        lambda frame: frame.set_index(["shop", "day"]),
        lambda frame: frame.set_axis(frame.index % 20),
        lambda frame: frame.astype({"weather": "category", "shop": "category"}),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.rename(columns={"price": " price "}).rename(columns={"shop": "Shop"}),
    ],
)
@pytest.mark.parametrize(
    "roles",
    [SHOPS, SHOPS | {"order_column": "day"}, INPUTS | {"label_column": "open"}],
)
def test_types_and_indexes_of_pandas_are_the_same_data(shops, reshape, roles):
    before = (frame := reshape(pd.read_csv(shops))).copy()
    assert dataset(frame, **roles).fingerprint == dataset(shops, **roles).fingerprint
    pd.testing.assert_frame_equal(frame, before)


def test_arrays_give_the_run_of_their_file(classification_run, features_file, tmp_path):
    stored = np.load(features_file)
    data = {"x": stored["x"], "y": stored["y"].tolist()}
    train(configure(workdir=tmp_path, data=data, **CLASSIFICATION))
    np.testing.assert_equal(saved(tmp_path), saved(classification_run))
    assert metrics(tmp_path) == metrics(classification_run)
    assert evaluate(tmp_path, data=stored, episodes=8) == evaluate(classification_run, episodes=8)
    with pytest.raises(MetaFunError, match=r"pass data=\{'x': x, 'y': y\}"):
        evaluate(tmp_path)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (np.ones((3, 2)), {}, "a pandas data frame or .* not ndarray"),
        ({"X": np.ones((3, 2))}, {}, "has the keys 'X'"),
        ({"x": np.ones((3, 2))}, {}, "no array named y"),
        ({"x": np.ones((3, 2)), "y": [0, 1]}, {}, "3 rows of x"),
        ({"x": np.ones((2, 2)), "y": [0, 1], "split": ["train", "dev"]}, {}, "must hold only"),
        ({"x": np.ones((3, 2))}, {"y_columns": "y"}, "--y_columns has no effect"),
        (pd.DataFrame({"a": [1]}), {}, "needs either --y_columns"),
        (pd.DataFrame({"a": [1]}), SHOPS, "<data frame> has no column"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), SHOPS, "more than one column"),
        (pd.DataFrame(), SHOPS, "has no rows"),
    ],
)
def test_bad_data_is_one_line(data, options, message):
    with pytest.raises(MetaFunError, match=message) as error:
        dataset(data, **options)
    assert "\n" not in str(error.value)
