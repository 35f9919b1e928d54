"""No default costs accuracy on a GPU or a TPU: from the lowered programs, and by emulation."""

import re

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import REGRESSION, assert_close, metrics
from rounding import rounding_like

from metafun_jax import Episode, MetaFunClassifier, MetaFunRegressor, configure, load, train
from metafun_jax.layers.backbones import Conv4
from metafun_jax.models.wrappers import WithBackbone
from metafun_jax.predictor.export import export
from metafun_jax.training.loop import Trainer

PLATFORMS = ("cuda", "tpu")
FULL = r"HIGHEST.*HIGHEST"


def products(program):
    found = re.findall(r"stablehlo\.(?:dot_general|convolution).*", program)
    assert found
    return found


def rounded(program):
    return [line for line in products(program) if not re.search(FULL, line)]


def lowered(traced):
    return [traced.lower(lowering_platforms=(platform,)).as_text() for platform in PLATFORMS]


@pytest.mark.parametrize(
    "options",
    [
        {"data": "sinusoid", "num_iters": 2},
        {"data": "gp:rbf", "preset": "paper", "num_iters": 2},
        {"data": "sinusoid", "model": "anp"},
        {"num_iters": 2},
        {"preset": "paper", "num_iters": 1, "orthogonality_weight": 1.0},
        {"model": "leo"},
    ],
    ids=str,
)
def test_training_and_validation_are_exact_and_hold_no_cpu_tuning(tmp_path, features_file, options):
    trainer = Trainer(configure(workdir=tmp_path, **{"data": features_file} | options), None, None)
    state, scorer = trainer.state, trainer.validate
    step = trainer.stepper.one_step.trace(state, next(trainer.stepper.feed.inputs([0])))
    sweep = scorer.sweep.run_batch.trace(state.kept, next(scorer.feed(state.kept).inputs([0])), 0)
    for program in lowered(step) + lowered(sweep):
        assert not rounded(program)
        assert "optimization_barrier" not in program
    assert "optimization_barrier" in step.lower(lowering_platforms=("cpu",)).as_text()


@pytest.mark.parametrize("task", ["regression", "images"])
def test_a_users_own_gradient_is_exact_unless_they_choose_otherwise(task):
    rngs = nnx.Rngs(0)
    if task == "images":
        x, y = np.ones((2, 16, 16, 1), np.float32), np.arange(2)
        model = nnx.eval_shape(
            lambda rngs: WithBackbone(
                Conv4((16, 16, 1), 8, rngs=rngs), MetaFunClassifier(8, rngs=rngs)
            ),
            rngs,
        )
    else:
        x = y = np.ones((40, 1), np.float32)
        model = nnx.eval_shape(lambda rngs: MetaFunRegressor(1, 1, rngs=rngs), rngs)

    def programs():
        # JAX differentiates a jitted function only after the model's own code has returned.
        loss = jax.jit(lambda model: model.loss(Episode(x, y, x, y)))
        return lowered(jax.jit(jax.grad(loss)).trace(model))

    assert not any(map(rounded, programs()))
    with jax.default_matmul_precision("bfloat16"):
        assert all(map(rounded, programs()))


@pytest.mark.parametrize("run", ["regression_run", "classification_run"])
def test_an_export_is_exact(run, request):
    assert not rounded(export(load(request.getfixturevalue(run))).mlir_module())


@pytest.mark.parametrize("run", ["regression_run", "classification_run"])
def test_predictions_are_the_same_under_a_tpus_rounding(run, request):
    workdir, random = request.getfixturevalue(run), np.random.default_rng(0)
    x = random.normal(size=(30, 1 if run == "regression_run" else 8))
    y = np.sin(x[:10]) if run == "regression_run" else np.arange(10) % 5

    def predict():
        result = load(workdir).predict(x[:10], y, x[10:])
        return result.mean if run == "regression_run" else result.probs

    exact = predict()
    with rounding_like("tpu"):
        assert_close(predict(), exact, 1e-5)
        with jax.default_matmul_precision("bfloat16"):  # What a TPU does unless it is asked.
            assert np.abs(predict() - exact).max() > 1e-4


def test_bfloat16_rounds_and_still_trains(tmp_path, regression_run):
    with rounding_like("tpu"):
        train(configure(workdir=tmp_path, compute_dtype="bfloat16", **REGRESSION))
    (start, *_, ours), exact = (
        [row["val_mse"] for row in metrics(workdir) if "val_mse" in row]
        for workdir in (tmp_path, regression_run)
    )
    assert ours != exact[-1]
    assert ours < start / 5 and ours < 2 * exact[-1]
