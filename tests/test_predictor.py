"""`load(...).predict`, the trained module, and export."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import linen, nnx
from helpers import assert_close, blobs

from metafun_jax import MetaFunError, configure, export, load, train

X = np.linspace(-4, 4, 8)[:, None]
Y, GRID = 3 * np.sin(X - 1), np.linspace(-4, 4, 21)[:, None]
FEATURES, LABELS = blobs(classes=4, size=6, seed=7)


@pytest.fixture(scope="module")
def regressor(regression_run):
    return load(regression_run)


@pytest.fixture(scope="module")
def classifier(classification_run):
    return load(classification_run)


def test_regression_is_in_the_users_units(regressor):
    prediction = regressor.predict(X, Y, GRID)
    assert prediction.mean.shape == prediction.std.shape == (21, 1)
    np.testing.assert_allclose(prediction.mean, 3 * np.sin(GRID - 1), atol=0.6)
    prior = regressor.predict([], [], GRID)
    assert_close(prior, regressor.predict(X[:0], Y[:0], GRID, num_iters=0))
    assert prior.std.mean() > 2 * prediction.std.mean()
    assert not np.allclose(
        regressor.predict(X, Y, GRID, num_iters=1).mean, prediction.mean, atol=0.01
    )


@pytest.mark.parametrize(
    "names", [LABELS, np.repeat([-7, 10**12, 3, 0], 6), np.repeat([2.0, 1, 0, 9], 6)]
)
def test_classification_keeps_the_users_labels(classifier, names):
    prediction = classifier.predict(FEATURES[::3], names[::3].tolist(), FEATURES)
    np.testing.assert_array_equal(prediction.labels, names)
    np.testing.assert_array_equal(prediction.classes, np.unique(names))
    np.testing.assert_array_equal(prediction.classes[prediction.probs.argmax(1)], names)
    np.testing.assert_allclose(prediction.probs.sum(1), 1, rtol=1e-5)


def test_small_classes_are_not_swamped_by_large_ones(classifier):
    x, labels = blobs(classes=45, size=80, seed=3)
    x += np.random.default_rng(0).normal(scale=0.45, size=x.shape).astype(np.float32)
    position, small = np.arange(len(x)) % 80, np.arange(len(x)) >= 40 * 80
    context, targets = position < np.where(small, 3, 50), position >= 50
    right = classifier.predict(x[context], labels[context], x[targets]).labels == labels[targets]
    large_recall, small_recall = right[~small[targets]].mean(), right[small[targets]].mean()
    assert large_recall > 0.8 and small_recall > 0.65


def test_adapt_once_and_varying_sizes_share_compilations(regression_run):
    predictor = load(regression_run)
    many = np.linspace(-5, 5, 9000)[:, None]
    adapted = predictor.adapt(X, Y)
    assert_close(adapted.predict(many).mean[-3:], predictor.predict(X, Y, many[-3:]).mean)
    assert adapted.predict(many[:0]).mean.shape == (0, 1)
    for size in range(30):
        predictor.predict(many[::300][:size], many[:size], many[: 2 * size])
    assert predictor.compiled_adapt._cache_size() == 2
    assert predictor.compiled_predict._cache_size() <= 6


def test_awkward_contexts_get_answers(regressor, classifier):
    whole = np.arange(-3, 4)
    assert_close(
        regressor.predict(whole, whole, whole), regressor.predict(*[whole[:, None] * 1.0] * 3)
    )
    for x, y in ((X[:1], Y[:1]), (X[[2] * 5], Y[[2] * 5]), (X, 0 * Y)):
        np.testing.assert_allclose(regressor.predict(x, y, x).mean, y, atol=1)
    alone = classifier.predict(FEATURES[:1], ["only"], FEATURES[:2])
    assert alone.labels.tolist() == ["only"] * 2 and alone.probs.tolist() == [[1], [1]]
    twins = classifier.predict(FEATURES[[0, 0]], ["a", "b"], FEATURES[:1])
    np.testing.assert_allclose(twins.probs, 0.5, atol=1e-4)


def test_twins_with_different_labels_stay_even_wherever_they_lie(classifier):
    for x in np.random.default_rng(0).normal(size=(100, 1, 8)):
        np.testing.assert_allclose(classifier.predict(x[[0, 0]], [0, 1], x).probs, 0.5, atol=1e-6)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((X * np.nan, Y, GRID), "x_context has NaN"),
        ((X, Y * np.inf, GRID), "y_context has NaN"),
        ((X, Y, [[1.0], [np.nan]]), "x_target has NaN or infinity, first in row 1"),
        ((X, Y, np.ones((3, 2))), r"x_target has shape \(3, 2\), not \(points, 1\)"),
        ((X, np.ma.masked_less(Y, 0), GRID), "y_context has masked values"),
        ((X, Y, list(np.ma.masked_less(GRID, 0))), "x_target has masked values"),
        ((X, Y[1:], GRID), "8 points but y_context has 7"),
        ((X, Y, ["a"]), "real numbers"),
        ((X, Y, [[1], [1, 2]]), "real numbers"),
        ((X, Y, GRID, -1), "num_iters=-1"),
        ((X, Y * 1e300, GRID), "not finite"),
        ((np.ones(100_001), np.ones(100_001), GRID), "at most 100,000 points"),
    ],
)
def test_bad_regression_input(regressor, arguments, message):
    with pytest.raises(MetaFunError, match=message):
        regressor.predict(*arguments)


@pytest.mark.parametrize(
    "labels, message",
    [
        ([], "empty"),
        (["a", None], "none missing"),
        (["a", np.nan], "none missing"),
        ([1, "1"], "all text"),
        ([0.5, 1], "whole"),
    ],
)
def test_bad_labels(classifier, labels, message):
    with pytest.raises(MetaFunError, match=message):
        classifier.predict(FEATURES[: len(labels)], labels, FEATURES)


def test_the_refusal_of_many_classes_names_them(classifier):
    with pytest.raises(MetaFunError, match="5,000 points of 5,000 classes, so pass fewer classes"):
        classifier.predict(np.ones((5000, 8)), np.arange(5000), FEATURES)


def test_the_module_predicts_the_same_inside_nnx_and_linen(regressor, classifier):
    class Outer(linen.Module):
        @linen.compact
        def __call__(self, *task):
            return nnx.bridge.to_linen(lambda rngs: nnx.clone(regressor.model))(*task)

    expected = regressor.predict(X, Y, GRID)
    assert_close(
        nnx.jit(lambda outer: outer(X, Y, GRID))(nnx.Sequential(regressor.model)), expected
    )
    variables = jax.jit(Outer().init)(jax.random.key(0), X, Y, GRID)
    assert_close(jax.jit(Outer().apply)(variables, X, Y, GRID), expected)
    numbers = np.repeat(np.arange(4), 6)
    probs = jax.jit(lambda: classifier.model(FEATURES, numbers, FEATURES + 1, ways=4).probs)()
    assert_close(probs, classifier.predict(FEATURES, numbers, FEATURES + 1).probs)


def test_an_export_runs_at_any_size_without_this_package(regressor, classifier, tmp_path, cli):
    for name, predictor in (("regressor", regressor), ("classifier", classifier)):
        assert (
            cli("export", f"--workdir={predictor.config.workdir}", f"--output={tmp_path / name}")[0]
            == 0
        )
    numbers = np.repeat(np.arange(4), 6)
    np.savez(tmp_path / "inputs.npz", x=X, y=Y, grid=GRID, features=FEATURES, numbers=numbers)
    program = """
import json, sys, jax, numpy as np
d = np.load("inputs.npz")
files = (bytearray(open(name, "rb").read()) for name in sys.argv[1:])
regressor, classifier = map(jax.export.deserialize, files)
assert regressor.platforms == classifier.platforms == ("cpu", "cuda", "tpu")
results = [regressor.call(d["x"][:n], d["y"][:n], d["grid"][: 2 * n])["mean"] for n in (1, 8)]
task = d["features"][:20], d["numbers"][:20], d["features"] + 1, np.ones(4, bool)
results.append(classifier.call(*task)["probs"])
assert "metafun_jax" not in sys.modules
print(json.dumps([result.tolist() for result in results]))
"""
    command = [sys.executable, "-c", program, "regressor", "classifier"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    expected = [regressor.predict(X[:n], Y[:n], GRID[: 2 * n]).mean for n in (1, 8)]
    expected.append(classifier.predict(FEATURES[:20], numbers[:20], FEATURES + 1).probs)
    assert_close([np.array(values) for values in json.loads(result.stdout)], expected)


def test_python_exports_a_run_or_a_predictor_and_says_who_can_load_it(regressor, tmp_path, capsys):
    exported = export(regressor.config.workdir, tmp_path / "model.jax", num_iters=1)
    assert f"loads in JAX {jax.__version__}, and" in capsys.readouterr().err
    assert (tmp_path / "model.jax").read_bytes() == exported.serialize()
    expected = regressor.predict(X, Y, GRID, num_iters=1).mean
    assert_close(exported.call(X, Y, GRID)["mean"], expected)
    with pytest.raises(MetaFunError, match="existing folder"):
        export(regressor, tmp_path / "nowhere/model.jax")


@pytest.mark.parametrize(
    ("header", "is_replaced"),
    [
        ("shop,sales_mean", False),
        ("shop,sales_mean,sales_std", False),
        ("shop,price,weather,sales_mean", False),
        ("shop,price,weather,predicted_label,prob_high", False),
        ("Weather,Price,note,sales_mean,sales_std", True),
    ],
)
def test_predict_replaces_only_what_it_could_have_written(tmp_path, cli, header, is_replaced):
    stored, output = Path(__file__).with_name("stored_runs") / "1/table", tmp_path / "mine.csv"
    output.write_text(text := f"{header}\n{'1,' * header.count(',')}1\n")
    files = (f"--{flag}={stored / 'task.csv'}" for flag in ("context", "target"))
    code, _, err = cli("predict", f"--workdir={stored / 'run'}", *files, f"--output={output}")
    assert (code == 0) == (output.read_text() != text) == is_replaced, err


def test_a_model_with_no_std_replaces_its_own_predictions(tmp_path, cli):
    train(configure(workdir=tmp_path, model="maml", hidden_dim=4, steps=1, eval_episodes=2))
    np.savez(task := tmp_path / "task.npz", x=X, y=Y)
    files = f"--context={task}", f"--target={task}", f"--output={tmp_path / 'out.csv'}"
    assert [cli("predict", f"--workdir={tmp_path}", *files)[0] for _ in range(2)] == [0, 0]
    assert (tmp_path / "out.csv").read_text().startswith("name,x,y_mean\n")


def test_a_newer_format_is_refused(regression_run, tmp_path):
    record = shutil.copytree(regression_run, tmp_path / "run") / "config.json"
    record.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(MetaFunError, match=r"format version 99.*upgrade"):
        load(record.parent)
    record.write_text("<html>")
    with pytest.raises(MetaFunError, match="damaged"):
        load(record.parent)
