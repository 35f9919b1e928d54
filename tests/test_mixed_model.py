"""The linear mixed model that `eval` scores beside a regressor."""

import jax
import numpy as np
import pytest

from metafun_jax.core.episode import Episode
from metafun_jax.evaluation import mixed_model
from metafun_jax.evaluation.mixed_model import MixedModelRule, fit


def generated(sizes, noise=0.5, seed=0):
    """Tasks differ in their level and in the first slope. The third input has no effect."""
    rng = np.random.default_rng(seed)
    task = np.repeat(np.arange(len(sizes)), sizes)
    x = rng.normal(size=(len(task), 3))
    level, slope = rng.normal([[5], [2]], [[1.5], [0.7]], (2, len(sizes)))[:, task]
    return x, level + slope * x[:, 0] - x[:, 1] + rng.normal(0, noise, len(task)), task


def predict(rule, x, y, x_target, mask=None):
    mask = np.ones(len(x), bool) if mask is None else mask
    return jax.jit(rule)(Episode(x, y, x_target, np.zeros((len(x_target), y.shape[1])), mask))


def test_it_recovers_the_effects_and_variances_that_made_the_data():
    x, y, task = generated(np.arange(1500) % 12 + 1)
    model = fit(x * [10, 1, 1], y, task)
    terms = np.r_[0, 1 + np.argsort(model.inputs)]
    np.testing.assert_allclose(model.fixed[terms] * [1, 10, 1, 1], [5, 2, -1, 0], atol=0.1)
    np.testing.assert_allclose(model.random_std[terms] * [1, 10, 1, 1], [1.5, 0.7, 0, 0], atol=0.1)
    assert model.noise_std == pytest.approx(0.5, rel=0.03)


def test_with_equal_tasks_and_no_inputs_it_is_the_analysis_of_variance(monkeypatch):
    monkeypatch.setattr(mixed_model, "_TOLERANCE", 1e-10)
    _, y, task = generated([20] * 6)
    model = fit(np.ones((120, 1)), y, task)
    within = y.reshape(6, 20).var(1, ddof=1).mean()
    between = y.reshape(6, 20).mean(1).var(ddof=1) - within / 20
    assert (model.noise_std**2, *model.random_std**2) == pytest.approx((within, between), rel=1e-3)


@pytest.mark.parametrize("points", [0, 2, 30])
def test_its_posterior_is_that_of_a_gp_with_a_linear_kernel(points):
    x, y, task = generated([8] * 40)
    rule = MixedModelRule(x, y[:, None], task)
    (model,) = rule.models
    x, y, _ = generated([35], seed=1)
    terms = np.c_[np.ones(35), x[:, model.inputs] - model.centre]
    prior, z = terms @ model.fixed, terms * model.random_std
    kernel = z @ z.T + model.noise_std**2 * np.eye(35)
    gain = np.linalg.solve(kernel[:points, :points], kernel[:points, 30:]).T
    variance = np.diag(kernel[30:, 30:] - gain @ kernel[:points, 30:])

    real = np.arange(30) < points
    padded = (np.where(real[:, None], part[:30], np.nan) for part in (x, y[:, None]))
    mean, std = predict(rule, *padded, x[30:], real)
    np.testing.assert_allclose(mean[:, 0], prior[30:] + gain @ (y - prior)[:points], atol=1e-4)
    np.testing.assert_allclose(std[:, 0] ** 2, variance, rtol=1e-4)


def test_a_gap_costs_only_its_own_cell():
    x, y, task = generated([8] * 40)
    both = np.c_[y, 3 - 2 * y]
    both[1::3, 1] = np.nan
    known = ~np.isnan(both)
    rule = MixedModelRule(x, both, task)
    for mask in (None, known[:6]):
        together = predict(
            rule, x[:6], both[:6] if mask is None else np.nan_to_num(both[:6]), x[6:8], mask
        )
        for output, own in enumerate(known.T):
            alone = MixedModelRule(x[own], both[own, output, None], task[own])
            mean, std = predict(alone, x[:6], both[:6, output, None], x[6:8], own[:6])
            np.testing.assert_allclose(together.mean[:, output], mean[:, 0], rtol=1e-5)
            np.testing.assert_allclose(together.std[:, output], std[:, 0], rtol=1e-5)


@pytest.mark.parametrize("points", [1, 10_000])
def test_noise_free_data_with_collinear_and_constant_inputs(points):
    def widened(x):
        return np.c_[x, x[:, 0], x[:, 0] - x[:, 1], np.ones(len(x))]

    x, y, task = generated([10] * 50, noise=0)
    rule = MixedModelRule(widened(x), y[:, None], task)
    x, y, _ = generated([points + 50], noise=0, seed=1)
    mean, std = predict(rule, widened(x[50:]), y[50:, None], widened(x[:50]))
    assert np.all(np.abs(mean[:, 0] - y[:50]) < 4 * std[:, 0])
    assert points == 1 or std.max() < 0.01


@pytest.mark.parametrize(
    ("sizes", "width", "scale"),
    [
        ([1] * 60, 3, 1),
        ([60], 3, 1),
        ([1], 3, 1),
        ([4] * 5, 300, 1),
        ([6] * 9, 3, 0),
        ([6], 3, np.nan),
    ],
    ids=["one-row tasks", "one task", "one row", "wide", "a constant output", "no output"],
)
def test_tables_that_say_little_give_a_finite_prediction(sizes, width, scale):
    x, y, task = generated(sizes)
    x = np.c_[x, np.random.default_rng(1).normal(size=(len(x), width - 3))]
    rule = MixedModelRule(x, scale * y[:, None], task)
    prediction = predict(rule, x[:3], y[:3, None], x + 1)
    assert np.isfinite(prediction.mean).all() and (prediction.std > 0).all()
    assert np.isfinite(prediction.std).all()


def test_a_wide_table_keeps_the_inputs_that_matter():
    x, y, task = generated([20] * 40)
    model = fit(np.c_[np.random.default_rng(1).normal(size=(800, 300)), x], y, task)
    assert model.inputs[:2].tolist() == [300, 301]
    assert (len(model.inputs), len(model.random_std)) == (256, 33)


def test_a_sample_thins_long_tasks_before_it_drops_any():
    task = np.repeat([7, 3, 5], [10, 500, 2000])
    assert np.bincount(task[mixed_model._sample(task, 210)])[[7, 3, 5]].tolist() == [10, 100, 100]
    task = np.arange(1000).repeat(5)
    assert np.unique_counts(task[mixed_model._sample(task, 200)]).counts.tolist() == [5] * 40
