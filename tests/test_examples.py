import contextlib
import importlib
import sys
import types

import jax
import linen_backbone
import mnist_completion
import nnx_backbone
import numpy as np
import own_code
import own_likelihood
import pytest
from scipy import stats

import metafun_jax


@pytest.mark.parametrize("example", [nnx_backbone, linen_backbone])
def test_a_backbone_learns_through_metafun(example):
    before, after = example.main()
    assert before < 0.6 and after > 0.75


@pytest.mark.parametrize(
    "episode_fn", [own_code.jax_lines, own_code.numpy_lines], ids=["jax", "numpy"]
)
def test_a_model_factory_and_an_episode_function(tmp_path, episode_fn):
    mse, prediction = own_code.main(tmp_path, episode_fn)
    assert mse < 0.1  # The tasks' variance is 4/3.
    assert prediction == pytest.approx(0.5, abs=0.2)
    with pytest.raises(metafun_jax.MetaFunError, match="model_factory"):
        metafun_jax.load(tmp_path)


@pytest.mark.slow
def test_a_likelihood_of_ones_own_is_scored_and_predicted_in_the_users_units(tmp_path):
    score, (low, high) = own_likelihood.main(tmp_path)
    assert -4.3 < score < -3.3  # The noise alone allows -3.3, and ignoring the context gives -5.5.
    assert 510 < low < 540 < high < 570

    task = jax.device_get(own_likelihood.noisy_lines(jax.random.key(0), "test"))
    x, y, x_target, y_target = task[:4]
    own = {"model_factory": own_likelihood.model_factory}
    predictor = metafun_jax.load(tmp_path, **own)
    prediction = predictor.predict(x, y, x_target)
    laplace = stats.laplace(prediction.mean, prediction.std / np.sqrt(2))
    expected = laplace.logpdf(y_target)[:, 0]
    assert abs(stats.norm(*prediction).logpdf(y_target).mean() - expected.mean()) > 0.01

    def always_that_task(key, split):
        return task if split == "test" else own_likelihood.noisy_lines(key, split)

    scores = metafun_jax.evaluate(tmp_path, episodes=2, episode_fn=always_that_task, **own)
    assert scores["log_likelihood"] == pytest.approx(expected.mean(), abs=1e-3)
    from_module = jax.jit(lambda: predictor.model(x, y, x_target))()
    assert type(from_module) is type(prediction.distribution) is own_likelihood.Laplace
    for each in (prediction, from_module):
        np.testing.assert_allclose(each.log_prob(y_target), expected, atol=1e-3)
        np.testing.assert_allclose(each.quantile(0.99), laplace.ppf(0.99), atol=0.01)
    exported = metafun_jax.export(predictor).call(x, y, x_target)
    np.testing.assert_allclose([exported["mean"], exported["std"]], prediction, atol=0.01)


@pytest.mark.slow
def test_images_are_completed_from_their_context(tmp_path):
    # Each image is white in a random half, so only a context can tell which.
    top = np.repeat([255, 0], 14 * 28).reshape(28, 28).astype(np.uint8)
    images = np.array([top, top.T, 255 - top, 255 - top.T] * 10)
    np.savez(tmp_path / "halves.npz", x_train=images, x_test=images[:8])
    small = {"steps": 100, "batch_size": 2, "num_iters": 1, "hidden_dim": 16, "repr_dim": 16}
    run = tmp_path / "run"
    losses = mnist_completion.main(tmp_path / "halves.npz", run, eval_episodes=8, **small)
    assert losses["mean image"] == pytest.approx(np.log(2), abs=0.01)
    assert losses["200 pixels"] < min(losses["10 pixels"], 0.5)
    assert (run / "completion.png").read_bytes().startswith(b"\x89PNG")


def test_a_tracker_gets_every_row_until_the_model_is_good_enough(tmp_path, monkeypatch):
    logged = {}

    @contextlib.contextmanager
    def init(project, config):
        assert config["log_every"] == 50
        yield types.SimpleNamespace(log=lambda data, step: logged.update({step: data}))

    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=init))
    flags = {"model": "cnp", "steps": 2000, "eval_every": 100, "eval_episodes": 32}
    progress = importlib.import_module("tracking").main(tmp_path, good_enough=2, **flags)
    assert list(logged.values()) == progress.rows
    assert list(logged) == list(range(0, progress.step + 1, 50))
    *before, last = (row["val_mse"] for row in progress.rows if "val_mse" in row)
    assert last < 2 <= min(before) and progress.step < 2000
