"""From image folders and .npz files, through training, to a table of predictions."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import as_flags, blobs
from PIL import Image

import metafun_jax
from metafun_jax.cli.main import main
from metafun_jax.predictor.export import export

SHORT = {"steps": 2, "num_iters": 2, "batch_size": 1, "train_on_val": True}
EPISODES = {"ways": 2, "shots": 1, "queries": 1}
COLOURS = {"=red": (250, 0, 0), "green": (0, 250, 0), "blue": (0, 0, 250)}


def train(workdir, **options):
    main(["train", f"--workdir={workdir}", *as_flags(SHORT | options)])
    return workdir


@pytest.fixture
def predict(cli, tmp_path):
    """Gives the output table, or the error message."""

    def run(workdir, context, target):
        output = tmp_path / "out.parquet"
        flags = {"workdir": workdir, "context": context, "target": target, "output": output}
        code, _, said = cli("predict", *as_flags(flags))
        return said if code else pd.read_parquet(output)

    return run


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    (root / "new").mkdir()
    for name, colour in COLOURS.items():
        for part in ("data/a", "data/b", "context"):
            (root / part / name).mkdir(parents=True)
            for size in (10, 30):
                Image.new("RGB", (size, 20), colour).save(root / part / name / f"{size}.png")
        Image.new("RGB", (25, 25), colour).save(root / "new" / f"{name}.jpg")
    train(root / "run", data=root / "data", image_size=16, **EPISODES)
    return root


def test_a_folder_of_unlabelled_images(images, predict):
    frame = predict(images / "run", images / "context", images / "new")
    classes = sorted(COLOURS)
    assert list(frame) == ["name", "predicted_label", *(f"prob_{name}" for name in classes)]
    assert frame["name"].tolist() == [f"{name}.jpg" for name in classes]
    assert frame["predicted_label"].tolist() == classes
    np.testing.assert_allclose(frame.iloc[:, 2:].sum(axis=1), 1, rtol=1e-5)

    alone = predict(images / "run", images / "context", images / "new/green.jpg")
    np.testing.assert_allclose(alone.iloc[0, 2:].tolist(), frame.iloc[2, 2:].tolist(), atol=1e-5)


def test_an_episode_of_too_many_pixels_is_refused(cli, tmp_path):
    for index in range(80):
        (folder := tmp_path / "data/train" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1)).save(folder / f"{index}.png")
    sizes = SHORT | EPISODES | {"queries": 39, "image_size": 512, "data": tmp_path / "data"}
    code, _, said = cli("train", f"--workdir={tmp_path}/run", *as_flags(sizes))
    assert code == 1 and "lower --image_size" in said


def test_the_backbone_is_trained(images):
    first, last = (metafun_jax.load(images / "run", checkpoint=c) for c in ("initial", "latest"))
    names = [name for name in first.weights if name.startswith("backbone")]
    assert names and all(not np.array_equal(first.weights[n], last.weights[n]) for n in names)


def test_an_image_model_exports(images):
    predictor = metafun_jax.load(images / "run")
    x = np.random.default_rng(0).integers(0, 256, (5, 16, 16, 3)).astype(np.float32)
    y = np.arange(2, dtype=np.int32)
    exported = jax.export.deserialize(export(predictor).serialize())
    probs = exported.call(x[:2], y, x[2:], np.ones(2, bool))["probs"]
    np.testing.assert_allclose(probs, predictor.predict(x[:2], y, x[2:]).probs, atol=1e-4)


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    root = tmp_path_factory.mktemp("features")
    x, y = blobs()
    np.savez(root / "data.npz", x=x, y=y, encoder="some/encoder")
    np.savez(root / "context.npz", x=x[:36:4], y=y[:36:4])
    np.savez(root / "new.npz", x=x[[25, 1]], names=["007", "b"], encoder="some/encoder")
    np.savez(root / "other.npz", x=x[:2], encoder="other/encoder")
    train(root / "run", data=root / "data.npz", **EPISODES)
    return root


def test_features_keep_their_names(features, predict):
    frame = predict(features / "run", features / "context.npz", features / "new.npz")
    assert frame["name"].tolist() == ["007", "b"]
    assert frame["predicted_label"].tolist() == ["class 02", "class 00"]


def test_the_wrong_form_is_refused(features, images, predict):
    run, context, new = (features / name for name in ("run", "context.npz", "new.npz"))
    assert "again with --encoder=some/encoder" in predict(run, context, features / "other.npz")
    assert "metafun embed --encoder=some/encoder" in predict(run, context, images / "new")
    assert "no array named y" in predict(run, new, context)
    assert "reads pixels" in predict(images / "run", context, new)
    assert "no class folders" in predict(images / "run", images / "new", images / "new")


def test_regression_arrays(tmp_path, predict):
    run = train(tmp_path / "run", hidden_dim=8, loss="gaussian", optimizer="adam")
    x, target = np.linspace(-2, 2, 5), np.array([0.5, -1.5, 3])
    np.savez(tmp_path / "context.npz", x=x, y=np.sin(x))
    np.savez(tmp_path / "target.npz", x=target)
    frame = predict(run, tmp_path / "context.npz", tmp_path / "target.npz")
    mean, std = metafun_jax.load(run).predict(x, np.sin(x), target)
    assert list(frame) == ["name", "x", "y_mean", "y_std"]
    np.testing.assert_allclose(frame, np.c_[range(3), target, mean, std], rtol=1e-5)

    np.savez(tmp_path / "context.npz", x=x, y=x[1:])
    said = predict(run, tmp_path / "context.npz", tmp_path / "target.npz")
    assert "5 rows of x, but 4 of y" in said
