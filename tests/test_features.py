"""Feature files, LEO's pickles and episode functions."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import blobs
from hypothesis import given
from hypothesis import strategies as st

from metafun_jax import Episode, MetaFunError
from metafun_jax.config import DataConfig
from metafun_jax.data.sources import load_dataset

X, Y = blobs()
LEO_SAMPLE = Path(__file__).parents[2] / "shared/data/leo_sample/miniImageNet/center"


def rows(data, split, **options):
    config = DataConfig(str(data), ways=2, **options)
    return {tuple(row) for row in load_dataset(config).sampler(split, config).x}


@given(
    names=st.one_of(
        st.lists(st.integers(-(2**62), 2**62), min_size=15, max_size=15, unique=True),
        st.lists(st.text("ab é$-", min_size=1), min_size=15, max_size=15, unique=True),
    ),
    dtype=st.sampled_from(["float16", "float32", "float64"]),
    seed=st.integers(0, 1000),
)
def test_one_file_is_split_by_whole_classes(tmp_path_factory, names, dtype, seed):
    path, x = tmp_path_factory.mktemp("features") / "all.npz", X.astype(dtype)
    np.savez(path, x=x, y=np.repeat(names, 12))
    label = {tuple(row): name for row, name in zip(x.astype(np.float32), Y, strict=True)}
    splits = [rows(path, split, split_seed=seed) for split in ("train", "val", "test")]
    assert [len(split) for split in splits] == [108, 36, 36]
    assert [len({label[row] for row in split}) for split in splits] == [9, 3, 3]
    assert rows(path, "train", split_seed=seed, train_on_val=True) == splits[0] | splits[1]


def test_the_seed_chooses_the_split(tmp_path):
    np.savez(path := tmp_path / "all.npz", x=X, y=Y)
    assert rows(path, "test", split_seed=0) == rows(path, "test", split_seed=0)
    assert rows(path, "test", split_seed=0) != rows(path, "test", split_seed=1)


def test_a_class_in_two_splits_is_refused(tmp_path):
    np.savez(tmp_path / "train.npz", x=X[:100], y=Y[:100])
    np.savez(tmp_path / "test.npz", x=X[100:], y=Y[100:])
    with pytest.raises(MetaFunError, match="'class 08' is in more than one split"):
        rows(tmp_path, "train")


def test_a_class_with_one_row_is_left_out_and_reported(tmp_path, capsys):
    np.savez(tmp_path / "train.npz", x=X[:37], y=Y[:37])
    assert len(rows(tmp_path, "train")) == 36
    assert "'class 03'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arrays, message",
    [
        ({"x": np.where(X[5, 2] == X, np.nan, X), "y": Y}, "NaN or infinity, first in row 5"),
        ({"x": X * 1e30, "y": Y}, "scale them down"),
        ({"x": X, "y": Y[:-1]}, "180 rows of x"),
        ({"x": X}, "no array named y"),
        ({"features": X, "y": Y}, "no array named x"),
        ({"x": X[:0], "y": Y[:0]}, "no rows"),
        ({"x": X[:, 0], "y": Y}, "has shape"),
        ({"x": X.astype(str), "y": Y}, "real numbers"),
        ({"x": X, "y": X[:, 0]}, "whole numbers"),
        ({"x": X, "y": Y.astype(object)}, "plain arrays"),
        ({"x": X, "y": np.zeros(len(X), int)}, "1 usable classes"),
    ],
)
def test_bad_arrays(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(MetaFunError, match=message) as error:
        rows(tmp_path / "bad.npz", "train")
    assert "bad.npz" in str(error.value)


@pytest.mark.parametrize("keep", [0, 0.5, 0.99])
def test_an_empty_or_truncated_file(tmp_path, keep):
    np.savez_compressed(path := tmp_path / "cut.npz", x=X, y=Y)
    os.truncate(path, int(keep * path.stat().st_size))
    with pytest.raises(MetaFunError, match=r"cut\.npz is not a whole"):
        rows(path, "train")


@pytest.mark.parametrize("protocol", [2, 5])
def test_leo_pickles_with_several_views_of_an_image(tmp_path, protocol):
    keys = [f"{row}-n{row // 12}-n{row // 12}_{row // 3}.JPEG".encode() for row in range(36)]
    content = {"keys": np.array(keys, object), "embeddings": X[:36]}
    (tmp_path / "train_embeddings.pkl").write_bytes(pickle.dumps(content, protocol))
    assert rows(f"leo:{tmp_path}", "train") == set(map(tuple, X[:36]))
    assert load_dataset(DataConfig(f"leo:{tmp_path}")).summary == ("train: 36 rows, 3 classes",)


@pytest.mark.skipif(not LEO_SAMPLE.exists(), reason="needs the sample of Python 2 pickles")
def test_leo_pickles_written_by_python_2():
    dataset = load_dataset(DataConfig(f"leo:{LEO_SAMPLE}"))
    assert dataset.spec.x_shape == (640,) and dataset.summary[1].startswith("val: 110 rows")


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "train_embeddings.pkl").write_bytes(pickle.dumps({"keys": MakesAFolder()}))
    with pytest.raises(MetaFunError, match="only arrays are allowed"):
        rows(f"leo:{tmp_path}", "train")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", [b"", b"<!DOCTYPE html><title>403</title>", pickle.dumps([1])])
def test_a_file_that_is_not_leos(tmp_path, content):
    (tmp_path / "train_embeddings.pkl").write_bytes(content)
    with pytest.raises(MetaFunError, match=r"train_embeddings\.pkl is not a pickle of LEO"):
        rows(f"leo:{tmp_path}", "train")


@pytest.mark.parametrize(
    "episode_fn, message",
    [
        (lambda key, split: Episode(*np.random.normal(size=(4, 3, 1))), "same episode every time"),
        (lambda key, split: np.random.default_rng(np.asarray(key)), "numpy_episodes"),
        (lambda key, split: Episode(*np.ones((4, 3))), r"\(points, outputs\)"),
        (lambda key, split: (1, 2, 3, 4), "must return"),
    ],
)
def test_a_mistaken_episode_function(episode_fn, message):
    with pytest.raises(MetaFunError, match=message):
        load_dataset(DataConfig("custom:regression"), episode_fn=episode_fn)
