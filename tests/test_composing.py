"""The layers as a Flax user meets them: parts of their own, types, masks and their own loop."""

import traceback

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close, random_weights

from metafun_jax import (
    ClassifierConfig,
    Distribution,
    Episode,
    FunctionalEncoder,
    Gaussian,
    MetaFunClassifier,
    MetaFunRegressor,
    Objective,
    RegressorConfig,
    add_input_decay,
)
from metafun_jax.core import Context, se_kernel
from metafun_jax.core.scaling import Scaling
from metafun_jax.layers import KernelPooling, Pooling
from metafun_jax.models.forecaster import Forecaster
from metafun_jax.models.structure import Structure
from metafun_jax.models.wrappers import Scaled

X, Y = (np.random.default_rng(n).normal(size=(2, 6, n)).astype(np.float32) for n in (3, 2))
LABELS = np.tile(np.arange(6) % 3, (2, 1))
SMALL = RegressorConfig(num_iters=3, repr_dim=8, hidden_dim=8)


def randomised(make):
    structure = Structure(nnx.eval_shape(lambda: make(nnx.Rngs(0))))
    return structure(jax.tree.map(jnp.asarray, random_weights(structure)))


def regressor(**parts):
    return randomised(lambda rngs: MetaFunRegressor(3, 2, SMALL, **parts, rngs=rngs))


def classifier(**parts):
    config = ClassifierConfig(num_iters=2)
    return randomised(lambda rngs: MetaFunClassifier(3, config, **parts, rngs=rngs))


def encoder(**parts):
    return randomised(
        lambda rngs: FunctionalEncoder.create(3, 2, 8, num_iters=3, **parts, rngs=rngs)
    )


def call(model, *arrays, ways=None, history=False, **masks):
    return jax.jit(lambda: model(*arrays, ways=ways, history=history, **masks))()


class OwnPooling(Pooling):
    """`KernelPooling`, with a user's two lines in place of ours."""

    def __init__(self):
        self.sigma, self.lengthscale = nnx.Param(jnp.ones(())), nnx.Param(jnp.ones(()))

    def weigh(self, queries, keys, mask):
        return self.sigma[...] ** 2 * se_kernel(queries, keys, mask, self.lengthscale[...])


@pytest.mark.parametrize("make, ways", [(regressor, None), (encoder, None), (classifier, 3)])
def test_a_users_pooling_serves_both_tasks(make, ways):
    task = X, LABELS if ways else Y, -X
    own, ours, default = (
        call(make(pooling=pooling), *task, ways=ways)
        for pooling in (OwnPooling(), KernelPooling(), None)
    )
    assert_close(own, ours)
    assert not np.allclose(jax.tree.leaves(own)[0], jax.tree.leaves(default)[0], atol=1e-3)


def test_a_users_decoder_gives_the_raw_outputs():
    model = regressor(decoder=lambda r, key: jnp.tile(r.x[:, :2], 2))
    mean, std = call(model, X, Y, -X)
    assert_close(mean, -X[..., :2] - X @ np.asarray(model.slopes[...]))
    assert_close(std, 0.002 + 0.998 * np.log1p(np.exp(-X[..., :2])))
    model = classifier(decoder=lambda r, key: r.class_mask * r.x[:, :1] * 0 + jnp.arange(3.0))
    assert (call(model, X, LABELS, X, ways=3).labels == 2).all()


@pytest.mark.parametrize("make", [regressor, encoder])
def test_dense_layers_compute_in_the_dtype(make):
    low = make(dtype=jnp.bfloat16)
    exact, rounded = (jax.tree.leaves(call(model, X, Y, -X))[0] for model in (make(), low))
    assert rounded.dtype == (jnp.bfloat16 if make is encoder else jnp.float32)
    assert 1e-4 < np.abs(exact - np.float32(rounded)).max() / np.abs(exact).max() < 0.05
    assert {leaf.dtype.name for leaf in jax.tree.leaves(nnx.state(low))} == {"float32"}


@pytest.mark.parametrize("update", ["descent", "neural", "residual"])
def test_parameters_and_gradients_have_the_param_dtype(update):
    def gradients():
        types = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}
        if update == "residual":
            model, y = MetaFunRegressor(3, 2, SMALL, **types), Y
        else:
            model, y = MetaFunClassifier(3, ClassifierConfig(update=update), **types), LABELS
        return nnx.grad(lambda model: model.loss(Episode(X, y, X, y), jax.random.key(0)))(model)

    assert {leaf.dtype.name for leaf in jax.tree.leaves(jax.eval_shape(gradients))} == {"bfloat16"}


def test_one_target_grid_serves_a_whole_batch():
    model, real = regressor(), np.arange(6) < 4
    shared = call(model, X, Y, np.where(real[:, None], X[0], np.nan), target_mask=real)
    assert_close(shared, call(model, X, Y, np.stack([X[0] * real[:, None]] * 2)))


KNOWN = np.ones(Y.shape, bool)
KNOWN[:, :2, 0] = KNOWN[1, 5] = False


def test_a_gap_costs_its_own_output_that_point_and_no_more():
    model, gappy = regressor(), np.where(KNOWN, Y, np.nan)
    mean = call(model, X, gappy, -X, context_mask=KNOWN, history=True).mean[:, -1]
    filled = np.where(KNOWN, Y, np.nanmean(gappy, 1, keepdims=True))
    without = jax.jit(lambda mask: model(X, filled, -X, context_mask=mask).mean)
    for output in range(2):
        assert_close(mean[..., output], without(KNOWN[..., output])[..., output])
    assert not np.allclose(mean[..., 1], without(KNOWN.all(-1))[..., 1], atol=1e-3)
    assert np.isfinite(call(encoder(), X, gappy, -X, context_mask=KNOWN)).all()


def test_a_loss_counts_the_known_outputs_alone():
    model, gappy = regressor(), np.where(KNOWN, Y, np.nan)
    model.objective = Objective(anytime=False)
    episode = Episode(X, gappy, -X, gappy, KNOWN, KNOWN)
    loss, gradients = jax.jit(jax.value_and_grad(lambda model: model.loss(episode)))(model)
    prediction = call(model, X, gappy, -X, context_mask=KNOWN)
    cells = np.where(KNOWN, -jax.scipy.stats.norm.logpdf(Y, *prediction), np.nan)
    assert_close(loss, np.nanmean(cells, 1).mean())
    assert_close(prediction.log_prob(gappy, KNOWN), -np.nansum(cells, -1))
    assert all(np.isfinite(gradient).all() for gradient in jax.tree.leaves(gradients))


class Exponential(Distribution):
    """Written so that it is NaN at 0, which is what padding holds."""

    num_raw, may_standardize = 1, False
    link = staticmethod(jnp.log)

    @classmethod
    def from_raw(cls, raw, min_std):
        return cls(jnp.exp(raw), jnp.exp(raw))

    def log_density(self, y):
        return jnp.log(y / self.mean) - y / self.mean - jnp.log(y)

    def quantile(self, q):
        return -self.mean * jnp.log1p(-q)


@pytest.mark.parametrize("mask", [KNOWN.all(-1), KNOWN], ids=["points", "outputs"])
def test_padding_does_no_harm_to_a_likelihood_that_excludes_zero(mask):
    config = RegressorConfig(num_iters=1, repr_dim=8, hidden_dim=8, update="gradient")
    model = randomised(
        lambda rngs: MetaFunRegressor(3, 2, config, likelihood=Exponential, rngs=rngs)
    )
    episode = Episode(X, np.exp(Y), -X, np.exp(Y), mask, mask)
    results = jax.jit(jax.value_and_grad(lambda model: model.loss(episode)))(model)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))


def test_the_objective_trains_an_encoder_under_a_head_of_ones_own():
    model, head = encoder(), jnp.linspace(-1, 1, 16).reshape(8, 2)

    def error(r, y):
        return jnp.sum((r[..., None] * head).sum(-2) - y, -1) ** 2

    loss = jax.jit(lambda: Objective()(model, Episode(X, Y, -X, -Y), error))()
    after = error(call(model, X, Y, -X, history=True), -Y[:, None]).mean((0, 2))
    assert_close(loss, (after * np.array([0, 1 / 12, 2 / 12, 3 / 4])).sum())


def test_input_decay_reaches_a_users_own_optimiser():
    model = nnx.Sequential(regressor())
    before = jax.tree.map(np.array, nnx.state(model, nnx.Param))
    rule = optax.chain(add_input_decay(model), optax.sgd(0.01))
    nnx.Optimizer(model, rule, wrt=nnx.Param).update(model, jax.tree.map(np.zeros_like, before))
    after = dict(nnx.to_flat_state(nnx.state(model, nnx.Param)))
    kept = {path: 0.9 if path[-1] == "x_weights" else 1 for path in after}
    assert list(kept.values()).count(0.9) == 2
    for path, old in nnx.to_flat_state(before):
        assert_close(after[path][...], kept[path] * old.get_value())


@pytest.mark.parametrize("wrap", [Scaled, Forecaster])
def test_a_transform_trains_what_it_predicts(wrap):
    inner = regressor()
    inner.objective = Objective(anytime=False)
    scalings = Scaling(np.ones(3), np.full(3, 2.0)), Scaling(np.ones(2), np.full(2, 3.0))
    model = Scaled(inner, *scalings) if wrap is Scaled else Forecaster(inner, 0, 4, (1.0, 2.0))
    unit = model.measure(Context(X[0], Y[0], jnp.ones(6, bool)))[1].y.scale
    loss = jax.jit(lambda: model.loss(Episode(X[0], Y[0], X[1], Y[1])))()
    prediction = call(model, X[0], Y[0], X[1])
    assert isinstance(prediction, Gaussian)
    assert_close(loss + np.log(unit).mean(), prediction.loss(Y[1]).mean())


def test_a_call_reaches_the_update_through_few_of_our_functions():
    def update(r, local):
        files = [frame.filename for frame in traceback.extract_stack()]
        depths.append(sum("/metafun_jax/" in name for name in files))
        return local.expand(r)

    depths = []
    jax.eval_shape(regressor(update=update), X, Y, X)
    assert depths[0] <= 7
