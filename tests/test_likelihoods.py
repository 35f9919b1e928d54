"""The likelihoods against SciPy's, and from `--loss` or a user's class through to the scores."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import metafun_jax
from metafun_jax import (
    Bernoulli,
    Distribution,
    Episode,
    MetaFunError,
    MetaFunRegressor,
    NegativeBinomial,
    StudentT,
    numpy_episodes,
)
from metafun_jax.config import DataConfig
from metafun_jax.data.samplers import first_episodes
from metafun_jax.data.sources import load_dataset
from metafun_jax.training.setup import read_data

SHIPPED = [StudentT, Bernoulli, NegativeBinomial]
TINY = {"num_iters": 1, "hidden_dim": 16, "repr_dim": 16, "batch_size": 8, "eval_episodes": 16}
TABLE = {"task_column": "shop", "y_columns": "sold"}


def doubles(*arrays):
    return [np.asarray(array, np.float64) for array in arrays]


def levels(rng, count):
    """Probabilities, of which a tenth are far out in the lower tail."""
    q = np.where(np.arange(count) % 10, rng.uniform(size=count), 10 ** rng.uniform(-6, -2, count))
    return np.float32(q)[:, None]


def test_student_t_equals_scipys():
    rng = np.random.default_rng(0)
    t, q = StudentT.from_raw(np.float32(rng.normal(0, 4, (2000, 3))), 0.1), levels(rng, 2000)
    mean, std, df = doubles(t.mean, t.std, t.df)
    assert 2 < df.min() < 2.1 and df.max() > 900
    theirs = stats.t(df, mean, std * np.sqrt(1 - 2 / df))
    y = t.quantile(q)
    np.testing.assert_allclose(theirs.cdf(y), q, rtol=1e-3)
    np.testing.assert_allclose(t.log_density(y), theirs.logpdf(y), atol=1e-4)
    moved = t.rescaled(5.0, 3.0)
    np.testing.assert_allclose(
        moved.log_density(5 + 3 * y), theirs.logpdf(y) - np.log(3), atol=1e-3
    )


def test_negative_binomial_equals_scipys_at_means_up_to_a_million():
    rng = np.random.default_rng(0)
    counts = NegativeBinomial.from_raw(np.float32(rng.uniform([-6, -10], [14, 3], (2000, 2))))
    (mean, std), q = doubles(*counts), levels(rng, 2000)
    theirs = stats.nbinom(mean**2 / (std**2 - mean), mean / std**2)
    (k,) = doubles(counts.quantile(q))
    assert k.min() == 0 and k.max() > 1e6
    assert np.max(q - theirs.cdf(k)) < 3e-4 and np.max(theirs.cdf(k - 1) - q) < 3e-4
    assert np.mean((k == theirs.ppf(q))[mean < 100]) > 0.99
    np.testing.assert_allclose(counts.log_density(np.float32(k)), theirs.logpmf(k), atol=1e-3)
    assert np.all(counts.quantile(0.0) == 0) and np.all(counts.quantile(1.0) == np.inf)
    assert np.all(counts.log_density(np.float32(k % 9 + 0.5)) == -np.inf)


def test_negative_binomial_gradients_equal_scipys_differences():
    def theirs(raw, y):
        mean = np.exp(raw[:, :1])
        variance = 1.001 * mean + (np.logaddexp(0, raw[:, 1:]) * mean) ** 2
        return stats.nbinom.logpmf(y, mean**2 / (variance - mean), mean / variance)[:, 0]

    raw = np.array([[-2, 0], [-2, 0], [1.5, -3], [7, -4], [13.8, -6]])
    y = np.array([[0.0], [3], [4], [1000], [1e6]])
    ours = jax.grad(lambda raw: NegativeBinomial.from_raw(raw).log_prob(y).sum())(np.float32(raw))
    expected = [(theirs(raw + step, y) - theirs(raw - step, y)) / 2e-4 for step in 1e-4 * np.eye(2)]
    np.testing.assert_allclose(ours.T, expected, rtol=2e-3, atol=1e-4)


def test_bernoulli_equals_scipys_and_reads_soft_values():
    logits = np.float32([[-3], [0.5], [2]])
    coins, theirs = Bernoulli.from_raw(logits), stats.bernoulli(1 / (1 + np.exp(-logits)))
    np.testing.assert_allclose(list(coins), [theirs.mean(), theirs.std()], rtol=1e-5)
    for q in (0.05, 0.2, 0.5, 0.99):
        np.testing.assert_array_equal(coins.quantile(q), theirs.ppf(q))
    for y in (0.0, 0.25, 1.0):
        expected = y * theirs.logpmf(1) + (1 - y) * theirs.logpmf(0)
        np.testing.assert_allclose(coins.log_density(jnp.full((3, 1), y)), expected, rtol=1e-5)
    assert Bernoulli.from_raw(jnp.array([1e4])).log_prob(jnp.zeros(1)) == -1e4


@pytest.mark.parametrize("likelihood", SHIPPED)
def test_extreme_outputs_give_finite_losses_and_gradients(likelihood):
    raw = [[-1e4, -50, 0, 15, 50, 1e4]] * likelihood.num_raw
    grid = np.float32(list(itertools.product(*raw, [0, 1, 1e6])))
    grid = grid[likelihood.supports(grid[:, -1])]
    loss = jax.value_and_grad(lambda raw, y: likelihood.from_raw(raw, 0.01).loss(y))
    values, gradients = jax.jit(jax.vmap(loss))(grid[:, :-1], grid[:, -1:])
    assert np.isfinite(values).all() and np.isfinite(gradients).all()


@pytest.mark.parametrize("likelihood", SHIPPED)
def test_exported_samples_have_the_mean_and_the_std(likelihood):
    def draw(raw):
        return likelihood.from_raw(raw, 0.1).sample(jax.random.key(0))

    shape = jax.export.symbolic_shape(f"points, {likelihood.num_raw}")
    raw = np.tile(np.float32([1, -1, -3][: likelihood.num_raw]), (20_000, 1))
    with jax.numpy_rank_promotion("raise"):
        exported = jax.export.export(jax.jit(draw))(jax.ShapeDtypeStruct(shape, np.float32))
    samples, (mean, std) = exported.call(raw), likelihood.from_raw(raw[0], 0.1)
    np.testing.assert_allclose([samples.mean(), samples.std()], [*mean, *std], rtol=0.03)


def sales(shops=30, days=20):
    rng = np.random.default_rng(0)
    shop, day = np.divmod(np.arange(shops * days), days)
    rate = np.exp(rng.uniform(-1, 5, shops))[shop]
    return pd.DataFrame({"shop": shop, "day": day, "sold": rng.poisson(rate)})


@pytest.fixture(scope="module")
def counts(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("counts") / "run"
    options = TABLE | TINY | {"loss": "negative_binomial", "steps": 300, "eval_every": 300}
    metafun_jax.train(metafun_jax.configure(workdir=workdir, data=sales(), **options))
    return workdir


@pytest.mark.slow
def test_counts_are_learned_and_scored_as_they_are(counts):
    assert metafun_jax.load(counts).spec.y_scaling is None
    scores = metafun_jax.evaluate(counts, data=sales(), episodes=100, shots=10)
    assert -4 < scores["log_likelihood"] < -1.5 and 0.85 < scores["coverage_90"] <= 1
    assert scores["baselines"]["context_mean"]["rmse"] < 12
    assert "log_likelihood" not in scores["baselines"]["mixed_model"]
    other = sales().assign(shop=lambda table: table.shop + 100, sold=0.5)
    with pytest.raises(MetaFunError, match=r"column 'sold' holds 0\.5"):
        metafun_jax.evaluate(counts, data=other, split="all")


@pytest.mark.slow
def test_fine_tuning_keeps_the_meaning_of_the_weights(counts, tmp_path):
    def record(loss):
        options = TABLE | TINY | {"init_from": counts, "loss": loss}
        return read_data(
            metafun_jax.configure(workdir=tmp_path, data=sales(), **options), None, None
        )

    assert record("negative_binomial")[0].spec.y_scaling is None
    with pytest.raises(MetaFunError, match="for a NegativeBinomial likelihood"):
        record("gaussian")  # Its weights have the same shapes.


@pytest.mark.parametrize(
    "loss, value", [("bernoulli", 2.0), ("negative_binomial", -1.0), ("negative_binomial", 1.5)]
)
def test_unsupported_outputs_are_refused_before_training(loss, value, tmp_path):
    table = sales().assign(other=1, sold=0.0)
    table.loc[77, "sold"] = value
    options = {"task_column": "shop", "y_columns": "other,sold", "loss": loss, "steps": 1}
    with pytest.raises(MetaFunError, match=f"column 'sold' holds {value}, which the"):
        metafun_jax.train(metafun_jax.configure(workdir=tmp_path, data=table, **options))


def test_sinusoids_are_not_counts(tmp_path):
    with pytest.raises(MetaFunError, match=r"sinusoid: output 0 holds -?\d\.\d+, which the Neg"):
        read_data(metafun_jax.configure(workdir=tmp_path, loss="negative_binomial"), None, None)


class Flat(Distribution):
    """Scores that no other likelihood would give: exp(-y), and an interval from 0.1 to 1.9."""

    may_standardize = False

    @staticmethod
    def supports(y):
        return y >= 0

    def log_density(self, y):
        return 0 * self.mean - y

    def quantile(self, q):
        return jnp.full_like(self.mean, 2 * q)


def factory(likelihood):
    return lambda config, spec, rngs: MetaFunRegressor(
        spec.x_dim, spec.y_dim, config, likelihood=likelihood, rngs=rngs
    )


@numpy_episodes
def whole_numbers(rng, split):
    x, y = rng.normal(size=(4, 2)), np.array([[0], [1], [2], [7]])
    return Episode(x, y, x, y)


@pytest.mark.slow
def test_a_users_likelihood_is_what_is_scored(tmp_path):
    own = {"model_factory": factory(Flat), "episode_fn": whole_numbers}
    config = metafun_jax.configure(workdir=tmp_path, data="custom:regression", steps=1, **TINY)
    metafun_jax.train(config, **own)
    scores = metafun_jax.evaluate(tmp_path, episodes=16, **own)
    assert (scores["log_likelihood"], scores["coverage_90"]) == (-2.5, 0.25)


def test_a_likelihood_with_bounds_must_not_be_standardised(tmp_path):
    class Forgetful(Flat):
        may_standardize = True

    config = metafun_jax.configure(workdir=tmp_path, data="custom:regression")
    with pytest.raises(MetaFunError, match="may_standardize = False"):
        read_data(config, factory(Forgetful), whole_numbers)


def test_episode_fn_needs_a_mask_of_points():
    def episode_fn(key, split):
        x = jax.random.normal(key, (4, 2))
        return Episode(x, x, x, x, target_mask=x > 0)

    with pytest.raises(MetaFunError, match=r"target_mask \(4, 2\), not \(points,\)"):
        load_dataset(DataConfig("custom:regression"), episode_fn=episode_fn)


def test_episode_fn_labels_become_integers_and_none_is_rounded():
    @numpy_episodes
    def episode_fn(rng, split):
        x, y = rng.normal(size=(4, 2)), np.array([0, 1, 0.5, np.nan])
        return Episode(x, y, x, y, class_mask=np.ones(2, bool))

    config = DataConfig("custom:classification")
    sampler = load_dataset(config, episode_fn=episode_fn).sampler("train", config)
    labels = first_episodes(sampler, 1).y_target
    assert labels.dtype == np.int32 and labels.tolist() == [[0, 1, -1, -1]]
