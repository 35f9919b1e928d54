import contextlib
import importlib
import sys
import types

import linen_backbone
import nnx_backbone
import own_code
import pytest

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
