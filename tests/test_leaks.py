"""No test split holds a task or a class that the model, or an ancestor, has learned from."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import CLASSIFICATION, blobs

from metafun_jax import MetaFunError, configure, evaluate, train
from metafun_jax.config import EvalConfig
from metafun_jax.evaluation.evaluate import Evaluation

TINY = {"model": "cnp", "hidden_dim": 8, "steps": 1, "eval_episodes": 8, "optimizer": "adam"}
FLAGS = TINY | {"task_column": "shop", "y_columns": "sales"}


def write(path, shops, **columns):
    """A shop's sales are its number, which tells whose rows a split holds."""
    shop = np.repeat(shops, 4)
    frame = pd.DataFrame({"shop": shop, "price": np.sin(shop + np.arange(len(shop)) % 4)})
    frame.assign(sales=shop, **columns).to_csv(path, index=False)
    return path


def shops_in(workdir, split, **options):
    evaluation = Evaluation(workdir, EvalConfig(split=split, **options))
    sales = evaluation.dataset.spec.y_scaling.inverse().apply(evaluation.sampler.picker.y)
    return set(np.round(sales).astype(int).ravel().tolist())


def as_format_1(workdir):
    """The same run, as it would be without a memory."""
    (workdir / "seen.json").unlink()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    train(configure(workdir=folder / "run", data=write(folder / "t.csv", range(1, 31)), **FLAGS))
    return folder / "run"


@pytest.fixture
def run(source, tmp_path):
    return shutil.copytree(source, tmp_path / "copy")


@pytest.mark.parametrize("remembers", [True, False])
def test_one_more_task_brings_no_training_task_into_test(run, tmp_path, remembers):
    tested = shops_in(run, "test")
    if not remembers:
        as_format_1(run)
    assert shops_in(run, "test", data=write(tmp_path / "more.csv", range(31))) == tested
    more = shops_in(run, "test", data=write(tmp_path / "more.csv", range(60)))
    assert len(more) == 12 and more & set(range(1, 31)) == tested


def test_given_splits_and_respelled_names_do_not_leak(run, tmp_path, capsys):
    path = write(tmp_path / "t.csv", range(1, 31))
    frame = pd.read_csv(path)
    frame.assign(shop=frame.shop.map("{:03}".format)).to_csv(path, index=False)
    assert shops_in(run, "test", data=path) == shops_in(run, "test")

    options = {"data": write(path, range(1, 41), split=["test"] * 140 + ["train"] * 20)}
    options |= {"split_column": "split", "init_from": run, "train_on_val": True}
    train(configure(workdir=tmp_path / "tuned", **FLAGS | options))
    assert "Left out of test" in capsys.readouterr().err
    assert shops_in(tmp_path / "tuned", "test") == shops_in(run, "test") | {*range(31, 36)}


def test_all_of_a_table_is_scored_only_if_none_was_learned_from(run, tmp_path):
    with pytest.raises(MetaFunError, match="would score the training data"):
        evaluate(run, split="all", data=write(tmp_path / "more.csv", range(31)))
    assert len(shops_in(run, "all", data=write(tmp_path / "new.csv", range(40, 45)))) == 5


def test_fine_tuning_remembers_every_ancestor(run, tmp_path):
    used = shops_in(run, "train") | shops_in(run, "val")
    for name, shops, seed in (("child", range(20, 60), 1), ("grandchild", range(80), 2)):
        data = write(tmp_path / f"{name}.csv", shops)
        train(configure(workdir=tmp_path / name, data=data, init_from=run, seed=seed, **FLAGS))
        shutil.rmtree(run)
        run = tmp_path / name
        assert not used & shops_in(run, "test")
        used |= shops_in(run, "train") | shops_in(run, "val")


def test_a_run_that_cannot_tell_what_it_learned_from_says_so(run, tmp_path):
    as_format_1(run)
    record = json.loads((run / "config.json").read_text())
    record["options"]["data"] = str(tmp_path / "gone.csv")
    (run / "config.json").write_text(json.dumps(record))
    with pytest.raises(MetaFunError, match="does not record what it was trained on"):
        evaluate(run, data=write(tmp_path / "more.csv", range(31)))


def test_classes_are_remembered_as_tasks_are(classification_run, tmp_path):
    def tested(**options):
        rows = Evaluation(classification_run, EvalConfig(**options)).sampler.x
        return set(labels[np.isin(x[:, 0], rows[:, 0])])

    x, labels = blobs(classes=25, size=60)
    more = np.concatenate([x, -x[:60]]), np.concatenate([labels, ["a new one"] * 60])
    np.savez(tmp_path / "more.npz", x=more[0], y=more[1])
    assert len(tested()) == 5 and tested(data=tmp_path / "more.npz") == tested()
    options = CLASSIFICATION | {"init_from": classification_run, "seed": 1, "steps": 1}
    train(configure(workdir=tmp_path / "tuned", data=tmp_path / "more.npz", **options))
    rows = Evaluation(tmp_path / "tuned", EvalConfig()).sampler.x
    assert set(labels[np.isin(x[:, 0], rows[:, 0])]) == tested()
