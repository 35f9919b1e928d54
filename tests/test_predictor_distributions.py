"""What a regression result says of its distribution, in the user's units, for every likelihood."""

import pickle
import types
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, random_weights
from scipy import stats

from metafun_jax import Episode, MetaFunError, NegativeBinomial, configure, export, load
from metafun_jax.core.scaling import Scaling
from metafun_jax.data.dataset import Spec
from metafun_jax.data.samplers import FunctionSampler
from metafun_jax.predictor import Predictor
from metafun_jax.runs.directory import Record
from metafun_jax.runs.trained import TrainedRun, structure_of
from metafun_jax.training import reporting

X, GRID = np.linspace(-1, 1, 6)[:, None], np.linspace(-1, 1, 5)[:, None]
Y = np.array([[0.0, 1], [1, 1], [0, 0], [1, 0], [1, 1], [0, 1]])
TABLE = Path(__file__).with_name("stored_runs") / "1/table"
FAR = Scaling(np.array([1e9, -3.0]), np.array([1.0, 1e-3]))


def untrained_run(loss, scaling=None, outputs=2):
    config = configure(workdir="unused", loss=loss, num_iters=1, repr_dim=8, hidden_dim=4)
    record = Record(config, Spec("regression", (1,), outputs, None, scaling), "", False)
    structure = structure_of(record, None)
    return TrainedRun(record, structure, random_weights(structure), 0, None)


def untrained(loss, scaling=None):
    return Predictor(untrained_run(loss, scaling))


def reference(loss, prediction):
    mean, std = (part.astype(float) for part in prediction)
    if loss == "student_t":
        df = prediction.distribution.df.astype(float)
        return stats.t(df, mean, std * np.sqrt(1 - 2 / df))
    if loss == "negative_binomial":
        return stats.nbinom(mean**2 / (std**2 - mean), mean / std**2)
    return stats.norm(mean, std) if loss == "gaussian" else stats.bernoulli(mean)


@pytest.fixture(scope="module")
def gaussian():
    return untrained("gaussian", FAR).predict(X, FAR.shift + FAR.scale * Y, GRID)


@pytest.mark.parametrize("loss", ["gaussian", "student_t", "bernoulli", "negative_binomial"])
def test_a_result_agrees_with_scipy_even_far_from_zero(loss):
    continuous = loss in ("gaussian", "student_t")
    y = FAR.shift + FAR.scale * Y if continuous else Y
    prediction = untrained(loss, FAR if continuous else None).predict(X, y, GRID)
    mean, std = prediction
    assert type(mean) is type(std) is np.ndarray
    expected = reference(loss, prediction)
    density = expected.logpdf if continuous else expected.logpmf
    np.testing.assert_allclose(prediction.log_prob(y[:5]), density(y[:5]).sum(1), atol=1e-4)
    for q in (0.05, 0.5, 0.9):
        np.testing.assert_allclose((prediction.quantile(q) - expected.ppf(q)) / std, 0, atol=2e-3)
    draws = prediction.sample(4000, seed=0)
    assert draws.shape == (4000, 5, 2)
    for point in (expected.ppf(0.2), expected.ppf(0.7)):
        np.testing.assert_allclose((draws <= point).mean(0), expected.cdf(point), atol=0.04)


@pytest.mark.parametrize("loss", ["student_t", "bernoulli", "negative_binomial"])
def test_an_export_gives_the_mean_and_std_of_any_likelihood(loss):
    predictor = untrained(loss, Scaling(np.ones(2), np.full(2, 3)) if loss == "student_t" else None)
    result = export(predictor).call(X, Y, GRID)
    assert list(result) == ["mean", "std"]
    assert_close(result, predictor.predict(X, Y, GRID))


def test_only_a_seed_repeats_the_draws(gaussian):
    np.testing.assert_array_equal(gaussian.sample(seed=3), gaussian.sample(seed=3))
    assert (gaussian.sample(seed=3) != gaussian.sample(seed=4)).all()
    assert (gaussian.sample() != gaussian.sample()).any()


def test_a_result_can_be_pickled(gaussian):
    copy = pickle.loads(pickle.dumps(gaussian))
    np.testing.assert_array_equal(copy.quantile(0.1), gaussian.quantile(0.1))


@pytest.mark.parametrize(
    "method, arguments, message",
    [
        ("log_prob", [Y], "y has 6 rows, but there are 5 targets"),
        ("log_prob", [Y[:5, 0]], r"y has shape \(5,\), not \(points, 2\)"),
        ("quantile", [95], "q=95 must be one number above 0 and below 1"),
        ("quantile", [[0.1, 0.9]], "must be one number"),
        ("sample", [-1], "num_samples=-1"),
        ("sample", [1, 0.5], "seed=0.5"),
    ],
)
def test_bad_questions(gaussian, method, arguments, message):
    with pytest.raises(MetaFunError, match=message):
        getattr(gaussian, method)(*arguments)


def test_a_model_with_no_uncertainty_says_so():
    prediction = untrained("mse").predict(X, Y, GRID)
    assert prediction.std is None
    with pytest.raises(MetaFunError, match="no uncertainty"):
        prediction.quantile(0.5)


def test_a_context_that_the_likelihood_cannot_give_is_refused():
    with pytest.raises(MetaFunError, match=r"y_context holds 0\.5, which the NegativeBinomial"):
        untrained("negative_binomial").predict(X, Y + 0.5, GRID)


def test_a_table_names_the_cell_that_the_likelihood_cannot_give():
    predictor, frame = load(TABLE / "run"), pd.read_csv(TABLE / "task.csv")
    predictor.likelihood = NegativeBinomial
    context = frame.assign(sales=np.where(frame.index == 2, -1, 3))
    with pytest.raises(MetaFunError, match=r"'-1' in column 'sales' .* NegativeBinomial"):
        predictor.predict_table(context, frame)


def test_a_table_with_no_rows_gains_the_columns():
    frame = pd.read_csv(TABLE / "task.csv")
    result = load(TABLE / "run").predict_table(frame, frame[:0])
    assert list(result) == [*frame, "sales_mean", "sales_std"] and result.empty


def test_the_band_of_a_fit_lies_between_quantiles(monkeypatch):
    scaling, drawn = Scaling(np.array([100.0]), np.array([5.0])), []
    run = untrained_run("student_t", scaling, outputs=1)
    monkeypatch.setattr(reporting, "plot_fit", lambda *arguments: drawn.extend(arguments))
    x, y = jnp.array(X), jnp.array(Y[:, :1])
    sampler = FunctionSampler(lambda key: Episode(x, y, x, y).completed())
    reporter = types.SimpleNamespace(record=run.record)
    reporting.Reporter._plot_fit(reporter, run.structure, run.weights, sampler)
    grid, _, band, context, *_ = drawn
    prediction = Predictor(run).predict(*context, grid)
    for bound, q in zip(band, (0.025, 0.975), strict=True):
        np.testing.assert_allclose(bound[-1], prediction.quantile(q)[:, 0], atol=1e-3)
