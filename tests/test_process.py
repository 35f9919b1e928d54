"""The Student-t process, its blocks, the warps, and the regressor that starts from them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close
from oracle import Reference
from scipy import stats

from metafun_jax import Episode, Gaussian, MetaFunRegressor, ProcessRegressor, RegressorConfig
from metafun_jax.core.committee import BLOCK, Blocks, Committee
from metafun_jax.core.context import without_copies
from metafun_jax.core.process import Prior, condition
from metafun_jax.core.scaling import Scaling
from metafun_jax.core.warping import LINEAR, Warp
from metafun_jax.data.profile import Profile

DF = jnp.array(5.0)
STARTED = RegressorConfig(start="process", loss="student_t", num_iters=2, hidden_dim=16, repr_dim=8)


def prior_at(x, noise=0.05):
    x = jnp.asarray(x, jnp.float32)
    ones = jnp.ones(len(x))
    return Prior(0.5 * x[:, 0], jnp.c_[ones, 0.3 * x], x, 0.8 * ones, noise * ones)


def covariance(x):
    distance = np.sqrt(3) * np.linalg.norm(x[:, None] - x[None], axis=-1)
    return 1 + 0.09 * x @ x.T + 0.64 * (1 + distance) * np.exp(-distance) + 0.05 * np.eye(len(x))


@pytest.fixture(scope="module")
def task():
    """Nine points, of which the last two are padding."""
    rng = np.random.default_rng(0)
    return rng.normal(size=(9, 6)), jnp.asarray(rng.normal(size=9)), jnp.arange(9) < 7


def test_the_evidence_and_the_prediction_are_those_of_a_multivariate_t(task):
    x, y, mask = task

    def joint(count):
        points = x[:count]
        return stats.multivariate_t(0.5 * points[:, 0], covariance(points), 5).logpdf(y[:count])

    posterior = condition(prior_at(x), y, mask, DF)
    mean, scale, df = posterior.predict(prior_at(x[7:8]))
    assert_close(posterior.evidence, joint(7))
    assert_close(stats.t.logpdf(y[7], df, mean, scale)[0], joint(8) - joint(7))


def test_leaving_a_point_out_is_the_same_as_never_seeing_it(task):
    x, y, mask = task
    posterior = condition(prior_at(x), y, mask, DF)
    fewer, unseen = (
        posterior.without(jnp.array(2)),
        condition(prior_at(x), y, mask.at[2].set(False), DF),
    )
    assert_close(fewer.evidence, unseen.evidence)
    assert_close(fewer.predict(prior_at(x)), unseen.predict(prior_at(x)))
    residual, scale = posterior.left_out()
    expected = unseen.predict(prior_at(x))
    assert_close(residual[2], y[2] - expected.mean[2])
    assert_close(scale[2] / posterior.scale, expected.scale[2] / unseen.scale)


@pytest.mark.parametrize("spread", [0, 1e-3, 1, 30])
def test_close_points_with_no_noise_can_still_be_factored(spread):
    rng = np.random.default_rng(0)
    x = np.repeat(spread * rng.normal(size=(BLOCK // 4, 6)), 4, 0) + 1e-4 * rng.normal(
        size=(BLOCK, 6)
    )
    posterior = condition(prior_at(x, 0), jnp.ones(BLOCK), jnp.ones(BLOCK, bool), DF)
    assert np.isfinite(posterior.evidence)
    np.testing.assert_allclose(posterior.predict(prior_at(x, 0)).mean, 1, atol=0.02)


@pytest.mark.parametrize(
    "count, sizes", [(0, [0]), (100, [100]), (129, [64, 65]), (300, [100] * 3)]
)
def test_blocks_are_even_and_hold_each_real_point_once(count, sizes):
    rng = np.random.default_rng(0)
    mask, values = jnp.asarray(rng.permutation(400) < count), jnp.arange(400.0)
    blocks = Blocks.of(jnp.asarray(rng.normal(size=(400, 2))), mask)
    assert blocks.mask.sum(1).tolist() == sizes + [0] * (4 - len(sizes))
    assert (blocks.join(blocks.split(values)) == values)[mask].all()


@pytest.mark.parametrize("count", [0, 20])
def test_padding_past_a_block_changes_nothing(count):
    x, y = np.random.default_rng(0).normal(size=(2, 300, 1))
    mask, y, targets = jnp.arange(300) < count, jnp.asarray(y[:, 0]), prior_at(x[-5:])
    exact = condition(prior_at(x[:20]), y[:20], mask[:20], DF).predict(targets)
    assert_close(Committee.of(prior_at(x), y, mask, DF).predict(targets), exact, 1e-3)


def test_a_large_context_is_followed_in_detail_with_honest_intervals():
    rng = np.random.default_rng(0)
    x = rng.uniform(-20, 20, (2000, 1))
    y = np.sin(2 * x[:, 0]) + np.sqrt(0.05) * rng.normal(size=2000)
    committee = Committee.of(prior_at(x[:1000]), jnp.asarray(y[:1000]), jnp.ones(1000, bool), DF)
    mean, scale, _ = committee.predict(prior_at(x[1000:]))
    assert np.sqrt(np.mean((mean - y[1000:]) ** 2) / 0.05) < 1.15
    assert 0.87 < np.mean(np.abs(mean - y[1000:]) < 1.645 * scale) < 0.94


def test_a_copied_row_counts_once_and_padding_hides_no_row():
    rows = jnp.array([[1, 2], [3, 4], [1, 2], [2, 1], [3, 4], [1, jnp.nan], [1, jnp.nan]])
    kept = without_copies(rows, jnp.array([1, 0, 1, 1, 1, 1, 1], bool))
    assert kept.tolist() == [True, False, False, True, True, True, False]


def test_a_warped_normal_is_a_johnson_distribution_and_a_linear_column_stays_normal():
    warp = Warp(*jnp.array([[1, 0], [2, LINEAR], [0.5, 0], [3, 1 / LINEAR]]))
    found = warp.restore(Gaussian(jnp.array([[0.4, 0.4]]), jnp.array([[0.2, 0.2]])))
    found, y = found.rescaled(10.0, 2.0), jnp.array([[20.0, 11.0]])
    for column, expected in enumerate(
        [stats.johnsonsu(-1.7 / 0.6, 1 / 0.6, 12, 4), stats.norm(10.8, 0.4)]
    ):
        answers = found.mean, found.std, found.quantile(0.1), found.log_density(y)
        wanted = expected.mean(), expected.std(), expected.ppf(0.1), expected.logpdf(y[0, column])
        np.testing.assert_allclose([each[0, column] for each in answers], wanted, 1e-3, 1e-4)


def profile_of(make_y, copies=1):
    """The inputs are a skewed dose, a plain number, and a weight that is fixed within a task."""
    rng, task = np.random.default_rng(0), np.repeat(np.arange(45), 20)
    plain, weight = rng.normal(size=900), rng.normal(size=45)[task]
    x = np.c_[np.exp(2 * rng.normal(size=900)), plain, weight]
    y = make_y(x[:, 0], plain + weight + 0.2 * rng.normal(size=900))[:, None]
    x, y, task = (np.repeat(each, copies, 0) for each in (x, y, task))
    x_scaling = Scaling.fit(x)
    profile = Profile.fit(x_scaling.apply(x), y, task, x_scaling, Scaling.fit(y))
    return Profile.from_json(profile.to_json())


@pytest.mark.parametrize(
    "make_y, warps_x, warps_y",
    [
        (lambda dose, rest: 100 + np.log(dose) + rest, True, False),
        (lambda dose, rest: np.sqrt(dose) * np.exp(rest), True, True),
        (lambda dose, rest: dose + rest, False, False),
        (lambda dose, rest: 1.0 * (rest > 1.5), True, False),
    ],
)
def test_a_column_is_warped_only_where_that_fits_better(make_y, warps_x, warps_y):
    profile = profile_of(make_y)
    assert (profile.x_warp is not None, profile.y_warp is not None) == (warps_x, warps_y)
    assert not warps_x or (profile.x_warp.width < LINEAR).tolist() == [True, False, False]


def test_only_inputs_that_are_fixed_within_a_task_are_blurred():
    profile = profile_of(lambda _, rest: rest)
    assert_close(profile.blur, np.array([0, 0, 1 / 3]))
    assert profile.tasks == 45 and not profile.repeats
    assert profile_of(lambda _, rest: rest, copies=2).repeats


@pytest.fixture(scope="module")
def points():
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.normal(size=shape)) for shape in ((6, 3), (6, 2), (4, 3), (4, 2))]


def test_with_no_correction_metafun_is_its_process(points):
    model = MetaFunRegressor(3, 2, STARTED, rngs=nnx.Rngs(0))
    alone = ProcessRegressor(3, 2, rngs=nnx.Rngs(1))
    alone.process = model.process
    call = jax.jit(lambda model: model(*points[:3]))
    assert np.abs(call(model).mean - call(alone).mean).max() > 0.01
    model.start.correction[...] = 0.0
    assert_close(call(model), call(alone), 1e-3)


def test_gradients_pass_to_the_inputs_but_only_its_own_loss_trains_the_process(points):
    model = MetaFunRegressor(3, 2, STARTED, rngs=nnx.Rngs(0))
    alone = ProcessRegressor(3, 2, rngs=nnx.Rngs(1))
    alone.process = model.process
    episode = Episode(*points).completed()
    gradient = jax.jit(jax.grad(lambda model: model.loss(episode)))
    assert_close(gradient(model).process, gradient(alone).process)
    assert_close(
        jax.jit(lambda given: model.loss(given))(episode),
        jax.jit(lambda model: model.loss(episode))(model),
    )

    loss = jax.jit(lambda *given: model(*given).loss(points[3]).sum())
    for index, slope in enumerate(jax.jit(jax.grad(loss, (0, 1, 2)))(*points[:3])):
        ends = [
            [*points[:index], points[index] + step * slope, *points[index + 1 : 3]]
            for step in (1e-3, -1e-3)
        ]
        assert_close((loss(*ends[0]) - loss(*ends[1])) / 2e-3, jnp.sum(slope**2), 0.05)


def test_the_factored_form_predicts_as_the_plain_one_does(points):
    model = MetaFunRegressor(3, 2, STARTED, rngs=nnx.Rngs(0))
    found = jax.jit(lambda: model(*points[:3], history=True))()
    expected = jax.jit(lambda: Reference(model).predict(*points[:3], history=True))()
    assert_close((found.mean, found.std, found.df), expected)


def test_a_gap_costs_the_process_that_cell_alone(points):
    model, (x, y, targets, _) = ProcessRegressor(3, 2, rngs=nnx.Rngs(0)), points
    call = jax.jit(lambda mask: model(x, y, targets, context_mask=mask).mean)
    whole = jnp.ones((6, 2), bool)
    found = call(whole.at[0, 1].set(False))
    assert_close(found[:, 0], call(whole)[:, 0])
    assert_close(found[:, 1], call(whole.at[0].set(False))[:, 1])
