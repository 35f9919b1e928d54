"""What the layers refuse, where they would otherwise give a plausible but wrong number."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close

from metafun_jax import (
    ClassifierConfig,
    Episode,
    FunctionalEncoder,
    MetaFunClassifier,
    MetaFunError,
    MetaFunRegressor,
    RegressorConfig,
)
from metafun_jax.core import Categorical, Gaussian
from metafun_jax.layers import MLP, KernelPooling
from metafun_jax.layers.multiscale import RotaryPooling, SpherePooling
from metafun_jax.layers.updates import RegressionUpdate

X = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
Y, LABELS, REAL = X[:, :1] ** 2, np.arange(6) % 3, np.ones(6, bool)
SMALL = RegressorConfig(num_iters=2, repr_dim=8, hidden_dim=8)


@pytest.fixture(scope="module")
def classifier():
    return MetaFunClassifier(4, ClassifierConfig(num_iters=2), rngs=nnx.Rngs(0))


@pytest.fixture(scope="module")
def regressor():
    return MetaFunRegressor(4, 1, SMALL, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("labels", [LABELS + 1, LABELS - 1, LABELS / 2])
def test_a_label_out_of_range_is_an_error_or_nan_if_traced(classifier, labels):
    prediction, three = Categorical(jnp.zeros((6, 3))), np.ones(3, bool)
    for name, function in (
        ("y", prediction.loss),
        ("y", prediction.log_prob),
        ("y_context", lambda y: classifier(X, y, X, ways=3).probs),
        ("y_target", lambda y: classifier.loss(Episode(X, LABELS, X, y, REAL, REAL, three))),
    ):
        with pytest.raises(MetaFunError, match=f"^{name} holds the label .* are 0 to 2"):
            function(labels)
        assert np.isnan(jax.jit(function)(labels)).any()


def test_padding_may_hold_any_label(classifier):
    real = np.arange(6) < 4
    padded = classifier(X, np.where(real, LABELS, -1), X, ways=3, context_mask=real)
    assert_close(padded, classifier(X[:4], LABELS[:4], X, ways=3))


def test_targets_never_broadcast_to_a_square(regressor):
    normal = Gaussian(jnp.zeros((6, 1)), jnp.ones((6, 1)))
    np.testing.assert_allclose(normal.log_prob(Y), -(Y[:, 0] ** 2 + np.log(2 * np.pi)) / 2, 1e-5)
    for function in (normal.log_prob, normal.loss, Gaussian(normal.mean).loss):
        with pytest.raises(MetaFunError, match=r"y has shape \(6,\), but must end in \(points, o"):
            jax.jit(function)(Y[:, 0])
    with pytest.raises(MetaFunError, match=r"y has shape \(6, 1\)"):
        Categorical(jnp.zeros((6, 3))).loss(LABELS[:, None])
    with pytest.raises(MetaFunError, match=r"y_target \(6,\)"):
        regressor.loss(Episode(X, Y, X, Y[:, 0], REAL, REAL))


@pytest.mark.parametrize("points", [3, 6])
def test_a_pooling_for_the_other_task_is_refused(points):
    rngs = nnx.Rngs(0)
    config = ClassifierConfig(decoder="linear_weights", update="neural", repr_dim=8, metric=False)
    model = MetaFunClassifier(4, config, pooling=RotaryPooling(4, 8, 2, rngs=rngs), rngs=rngs)
    with pytest.raises(MetaFunError, match="pooling="):
        model(X[:points], LABELS[:points], X[:points], ways=3)
    with pytest.raises(MetaFunError, match="pooling="):
        MetaFunRegressor(4, 1, SMALL, pooling=SpherePooling(), rngs=rngs)(X, Y, X)


def test_a_config_refuses_what_its_model_would_ignore():
    with pytest.raises(MetaFunError, match="dropout has no effect with --decoder=scaled"):
        ClassifierConfig(dropout=0.5)
    with pytest.raises(MetaFunError, match="min_std has no effect with --loss=mse"):
        RegressorConfig(loss="mse", min_std=0.1)
    assert ClassifierConfig(dropout=0.5, initial="parametric").dropout == 0.5


def test_an_episode_needs_no_masks(regressor, classifier):
    for model, y, classes in ((regressor, Y, None), (classifier, LABELS, np.ones(3, bool))):
        loss = jax.jit(lambda episode, model=model: model.loss(episode))
        expected, bare = loss(Episode(X, y, -X, y, REAL, REAL, classes)), Episode(X, y, -X, y)
        batch = jax.tree.map(lambda array: np.stack([array, array]), bare)
        np.testing.assert_allclose([model.loss(bare), loss(bare), loss(batch)], expected, 1e-4)


@pytest.mark.parametrize("widths", [[8], [8, 8]])
def test_a_regression_update_of_any_depth_equals_its_shortcut(widths):
    config = RegressorConfig(num_iters=2, repr_dim=8, hidden_dim=8, damping=False)
    update = RegressionUpdate(MLP(4 + 1 + 8, widths, rngs=nnx.Rngs(1)))
    models = (
        MetaFunRegressor(4, 1, config, update=each, pooling=KernelPooling(), rngs=nnx.Rngs(0))
        for each in (update, lambda r, local: update(r, local))
    )
    assert_close(*(model(X, Y, -X) for model in models))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"x_context": X[:, :3]}, r"x_context has shape \(6, 3\), .* built for 4 inputs"),
        ({"y_context": X[:, :2]}, r"y_context has shape \(6, 2\), .* built for 1 outputs"),
        ({"x_target": X[:, :3]}, r"x_target has shape \(6, 3\), .* built for 4 inputs"),
        ({"x_target": X[0]}, r"x_target has shape \(4,\), but must be"),
        ({"x_target": np.stack([X, X])}, r"x_target has shape \(2, 6, 4\), but must be"),
        ({"context_mask": REAL[:5]}, r"context_mask has shape \(5,\)"),
        ({"target_mask": REAL[:5]}, r"target_mask has shape \(5,\)"),
        ({"y_context": LABELS, "ways": 3}, "this model is for regression"),
    ],
)
def test_a_wrong_shape_is_named_in_the_users_terms(regressor, change, message):
    arguments = {"x_context": X, "y_context": Y, "x_target": X} | change
    with pytest.raises(MetaFunError, match=message):
        jax.eval_shape(lambda: regressor(**arguments))


def test_a_part_of_the_wrong_size_is_named():
    def run(kind, *sizes, y, ways=None, **parts):
        jax.eval_shape(lambda: kind(*sizes, **parts, rngs=nnx.Rngs(0))(X, y, X, ways=ways))

    with pytest.raises(MetaFunError, match=r"decoder gave \(6, 4\), and not \(points, 2\)"):
        run(MetaFunRegressor, 4, 1, y=Y, decoder=lambda r, key: r.x)
    with pytest.raises(MetaFunError, match=r"decoder gave \(6, 5\), and not \(points, ways\)"):
        run(MetaFunClassifier, 4, y=LABELS, ways=3, decoder=lambda r, key: r.x)
    two_heads = type("TwoHeads", (KernelPooling,), {"heads": 2})
    with pytest.raises(MetaFunError, match="TwoHeads has 2 heads, which cannot share the 1 chan"):
        run(MetaFunClassifier, 4, y=LABELS, ways=3, pooling=two_heads())


@pytest.mark.parametrize("name, remedy", [("adapt_task", "prepare"), ("task_loss", "point_losses")])
def test_the_objective_never_skips_an_overridden_method(name, remedy):
    own = type("Own", (MetaFunRegressor,), {name: lambda *arguments: 0.0})
    with pytest.raises(MetaFunError, match=f"skip your {name}; override {remedy}"):
        jax.eval_shape(lambda: own(4, 1, SMALL, rngs=nnx.Rngs(0)).loss(Episode(X, Y, X, Y)))


def test_tabulate_lists_the_layers(regressor, classifier):
    encoder = FunctionalEncoder.create(4, 1, 8, rngs=nnx.Rngs(0))
    for model, y, options in (
        (regressor, Y, {}),
        (classifier, LABELS, {"ways": 3}),
        (encoder, Y, {}),
    ):
        table = nnx.tabulate(model, X, y, X, **options, console_kwargs={"width": 200})
        count = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model)))
        assert type(model).__name__ in table and f"Total Parameters: {count:,}" in table
