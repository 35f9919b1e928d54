"""One table of model variants, crossed with the properties that all of them must have."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, random_weights, structure
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from oracle import Reference

from metafun_jax import Episode
from metafun_jax.core import Context, pooling
from metafun_jax.core.episode import Size
from metafun_jax.core.precision import careful_products
from metafun_jax.layers.mlp import dropout

SMALL = {"num_iters": 3, "repr_dim": 8, "hidden_dim": 8, "num_layers": 2, "l2_weight": 0.01}
REGRESSORS = {
    "default": {"paper": False},
    "attention": {"initial": "constant"},
    "hypernetwork": {"decoder": "hypernetwork", "embedding_layers": 2, "loss": "gaussian"},
    "deep_kernel": {"pooling": "deep_kernel", "initial": "parametric", "anytime": True},
    "gradient": {"pooling": "se_kernel", "update": "gradient", "decoder": "none", "remat": True},
    "multiscale_neural": {"pooling": "multiscale", "loss": "gaussian"},
}
CLASSIFIERS = {
    "default": {"paper": False},
    "attention": {"initial": "constant", "label_smoothing": 0.1, "orthogonality_weight": 0.1},
    "deep_kernel": {"pooling": "deep_kernel", "embedding_layers": 2, "anytime": True},
    "parametric": {"pooling": "se_kernel", "initial": "parametric", "decoder": "none"},
    "gradient": {"update": "gradient", "label_smoothing": 0.2, "metric": True},
}
VARIANTS = [("regression", name) for name in REGRESSORS] + [
    ("classification", name) for name in CLASSIFIERS
]
POINTS, TARGETS, WAYS, X_DIM, Y_DIM = 7, 9, 3, 5, 2

seeds = st.integers(0, 2**32 - 1)
every_variant = pytest.mark.parametrize("variant", VARIANTS, ids="-".join, indirect=True)
classifiers = pytest.mark.parametrize(
    "variant", VARIANTS[len(REGRESSORS) :], ids="-".join, indirect=True
)
regressors = pytest.mark.parametrize(
    "variant", VARIANTS[: len(REGRESSORS)], ids="-".join, indirect=True
)


class Variant:
    def __init__(self, task, name):
        self.ways = WAYS if task == "classification" else None
        options = (CLASSIFIERS if self.ways else REGRESSORS)[name]
        self.build = structure(task, X_DIM, Y_DIM, **SMALL | options)
        self.weights = random_weights(self.build)
        self._predict = jax.jit(self.predict_with)

    def predict_with(self, weights, episode):
        """The prediction after every iteration."""
        model = self.build(weights)
        return model.predict(model.adapt(episode.context, history=True), episode.x_target)

    def predict(self, episode):
        return jax.tree.map(np.asarray, self._predict(self.weights, episode))

    def episode(self, seed=0):
        rng = np.random.default_rng(seed)

        def points(count):
            x = rng.normal(size=(count, X_DIM)).astype(np.float32)
            if self.ways:
                return x, rng.permutation(count) % WAYS
            return x, rng.normal(size=(count, Y_DIM)).astype(np.float32)

        masks = np.ones(POINTS, bool), np.ones(TARGETS, bool), self.ways and np.ones(WAYS, bool)
        return Episode(*points(POINTS), *points(TARGETS), *masks)

    @functools.cached_property
    def loss_and_gradients(self):
        function = jax.jit(jax.value_and_grad(lambda w, episode: self.build(w).loss(episode)))
        return functools.partial(function, self.weights)


make_variant = functools.cache(Variant)


@pytest.fixture(scope="module")
def variant(request):
    return make_variant(*request.param)


def padded(episode, extra=3):
    """With NaN padding in front of the context and the targets, and an absent class behind."""

    def pad(values):
        filler = {"f": np.nan, "i": 99, "b": False}[values.dtype.kind]
        return np.concatenate([np.full((extra, *values.shape[1:]), filler, values.dtype), values])

    class_mask = None if episode.class_mask is None else np.append(episode.class_mask, False)
    return Episode(*map(pad, episode[:6]), class_mask)


@every_variant
@given(seed=seeds, order=st.permutations(range(POINTS)))
def test_the_order_of_the_context_does_not_matter(variant, seed, order):
    episode = variant.episode(seed)
    shuffled = episode._replace(
        x_context=episode.x_context[order], y_context=episode.y_context[order]
    )
    assert_close(variant.predict(shuffled), variant.predict(episode))


@classifiers
@given(seed=seeds, names=st.permutations(range(WAYS)))
def test_renaming_classes_permutes_the_output(variant, seed, names):
    episode = variant.episode(seed)
    renamed = episode._replace(y_context=np.array(names)[episode.y_context])
    assert_close(variant.predict(renamed).logits[..., names], variant.predict(episode).logits)


@every_variant
@given(seed=seeds)
def test_a_target_does_not_depend_on_the_others(variant, seed):
    episode = variant.episode(seed)
    others = episode._replace(
        x_target=np.concatenate([episode.x_target[:1], 5 - episode.x_target[1:]])
    )
    first = functools.partial(jax.tree.map, lambda values: values[:, 0])
    assert_close(first(variant.predict(others)), first(variant.predict(episode)))


@every_variant
def test_masking_equals_removal(variant):
    episode = variant.episode()
    expected = variant.predict(episode)
    width = jax.tree.leaves(expected)[0].shape[-1]
    actual = jax.tree.map(lambda values: values[:, 3:, :width], variant.predict(padded(episode)))
    assert_close(actual, expected)
    assert_close(variant.loss_and_gradients(padded(episode)), variant.loss_and_gradients(episode))


@regressors
def test_an_empty_context_gives_the_prior(variant):
    episode = variant.episode()
    masked = variant.predict(episode._replace(context_mask=np.zeros(POINTS, bool)))
    assert_close(masked, jax.tree.map(lambda values: values[[0] * len(values)], masked))
    other = variant.episode(1)._replace(
        x_target=episode.x_target, context_mask=np.zeros(POINTS, bool)
    )
    assert_close(variant.predict(other), masked)
    assert not np.allclose(variant.predict(episode).mean[-1], masked.mean[-1], atol=1e-3)


@every_variant
def test_factored_equals_plain(variant):
    episode = variant.episode()

    def plain_loss(weights):
        plain = Reference(variant.build(weights))
        prediction = plain.predict(*episode[:3], variant.ways, history=True)
        return plain.task_loss(episode) + plain.penalty(), prediction

    (loss, expected), gradients = jax.jit(jax.value_and_grad(plain_loss, has_aux=True))(
        variant.weights
    )
    actual = jax.tree.leaves(variant.predict(episode))
    assert_close(actual, jax.tree.leaves(expected)[: len(actual)])
    assert_close(variant.loss_and_gradients(episode), (loss, gradients), 2e-4)


@every_variant
def test_pooling_in_blocks_changes_nothing_and_no_rank_is_promoted(variant, monkeypatch):
    episode = variant.episode()
    expected = variant.predict(episode)
    monkeypatch.setattr(pooling, "MAX_MATRIX_SIZE", 1)
    monkeypatch.setattr(pooling, "MIN_BLOCK_ROWS", 4)
    monkeypatch.setattr(pooling, "BLOCK_SIZE", 1)
    with jax.numpy_rank_promotion("raise"):
        assert_close(
            jax.jit(lambda *a: variant.predict_with(*a))(variant.weights, episode), expected
        )


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_leading_batch_axes_and_input_gradients(task):
    variant = make_variant(task, "default")
    episodes = [variant.episode(seed) for seed in range(6)]
    batch = jax.tree.map(lambda *parts: np.stack(parts).reshape(2, 3, *parts[0].shape), *episodes)
    last = jax.tree.map(lambda values: values[1, 2], variant.predict(batch))
    assert_close(last, variant.predict(episodes[-1]))

    def total(x_context, x_target):
        model = variant.build(variant.weights)
        first, *_ = model(x_context, batch.y_context, x_target, ways=variant.ways)
        return first[..., 0].sum()

    for gradient in jax.jit(jax.grad(total, (0, 1)))(batch.x_context, batch.x_target):
        assert np.isfinite(gradient).all() and np.abs(gradient).max(-1).min() > 0


def test_inlined_iterations_give_the_same_gradients(monkeypatch):
    variant = make_variant("regression", "attention")
    episode = variant.episode()
    inlined = variant.loss_and_gradients(episode)
    monkeypatch.setattr("metafun_jax.layers.learner._MOST_INLINED", 0)
    loss = jax.value_and_grad(lambda w, e: variant.build(w).loss(e))
    assert_close(jax.jit(loss)(variant.weights, episode), inlined)


def test_rotary_gradients_match_finite_differences():
    variant = make_variant("regression", "default")
    episode, name = variant.episode(), "encoder.pooling.frequency"

    def loss(frequency):
        return variant.build(variant.weights | {name: frequency}).loss(episode)

    check_grads(jax.jit(loss), (variant.weights[name],), 1, ["rev"], atol=1e-4, eps=1e-2)


def test_the_gradient_update_converges_to_the_kernel_solution():
    build = structure("regression", 1, 1, pooling="se_kernel", update="gradient", decoder="none")
    weights = {name: jnp.ones(array.shape) for name, array in build.shapes.items()}
    x, grid = np.array([[-3.0], [-1.0], [0.5], [2.5]]), np.linspace(-4, 4, 17)[:, None]

    def kernel(a, b):
        return np.exp(-((a - b.T) ** 2) / 2)

    expected = kernel(grid, x) @ np.linalg.solve(kernel(x, x), np.sin(x))
    model = build(weights)
    assert_close(model(x, np.sin(x), grid, num_iters=100).mean, expected)
    assert np.abs(model(x, np.sin(x), grid, num_iters=2).mean - expected).max() > 0.1


def test_training_noise_has_the_distribution_of_the_plain_form():
    options = SMALL | {"initial": "parametric", "dropout": 0.3}
    build = structure("classification", X_DIM, **options)
    model, task = (
        build(random_weights(build)),
        make_variant("classification", "default").episode()[:3],
    )
    keys = jax.random.split(jax.random.key(0), 20_000)
    ours = jax.jit(jax.vmap(lambda key: model(*task, ways=WAYS, key=key).logits))(keys)
    plain = jax.jit(jax.vmap(lambda key: Reference(model).predict(*task, WAYS, key=key)))(keys)
    np.testing.assert_allclose(ours.mean(0), plain.mean(0), atol=0.05 * plain.std(0).max())
    np.testing.assert_allclose(ours.std(0), plain.std(0), rtol=0.08)


@pytest.mark.parametrize("initial", ["constant", "parametric"])
@pytest.mark.parametrize("targets", [2, 60])  # Many targets are cheaper through the context.
def test_noisy_logits_and_gradients_equal_those_of_explicit_weights(initial, targets):
    options = SMALL | {"initial": initial, "repr_dim": 32, "dropout": 0.0}
    build, key = structure("classification", X_DIM, **options), jax.random.key(0)
    x, y = make_variant("classification", "default").episode()[:2]

    def ours(model, r):
        return model.decoder(r, key)

    def explicit(model, r):
        mean, spread = jnp.split(model.decoder.layer(r.value()), 2, -1)
        std = jnp.maximum(jnp.exp(spread) - 1 + (2 / (X_DIM + WAYS)) ** 0.5, 1e-10)
        noise = jax.random.normal(jax.random.split(key)[0], (targets, WAYS))
        return (r.x[:, None] * mean).sum(-1) + jnp.linalg.norm(r.x[:, None] * std, axis=-1) * noise

    def results(decode):
        @careful_products()  # As a model does around its inner layers.
        def total(weights, x_target):
            model = build(weights)
            context = Context(x, y, jnp.ones(POINTS, bool), jnp.ones(WAYS, bool))
            memory, adapted = model.encoder.adapt_task(context, 1, False, None)
            logits = decode(model, model.encoder.representation(memory, adapted, x_target, None))
            return jnp.sin(logits).sum(), logits

        x_target = jax.random.normal(key, (targets, X_DIM))
        weights = random_weights(build)
        weights["decoder.layer.bias"][-1] = -9  # So that one std is at its floor.
        return jax.jit(jax.grad(total, (0, 1), has_aux=True))(weights, x_target)

    assert_close(results(ours), results(explicit))


def test_training_noise_has_finite_gradients_at_padding():
    variant = make_variant("classification", "attention")
    loss = jax.jit(jax.grad(lambda w, e: variant.build(w).loss(e, jax.random.key(0))))
    gradients = loss(variant.weights, padded(variant.episode()))
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())


def test_a_known_bound_on_the_points_changes_no_loss():
    variant = Variant("regression", "hypernetwork")
    episode = variant.episode()._replace(
        context_mask=np.arange(POINTS) % 2 == 0, target_mask=np.arange(TARGETS) > 5
    )
    bounded = episode._replace(max_points=Size(8))
    assert_close(variant.loss_and_gradients(bounded), variant.loss_and_gradients(episode))


def test_dropout_drops_each_input_alone_at_its_rate():
    kept = np.asarray(dropout(jnp.ones((20_000, 5)), 0.2, jax.random.key(0)))
    assert set(kept.ravel()) == {0, 1.25}
    np.testing.assert_allclose(kept.mean(0), 1, atol=0.015)
    np.testing.assert_allclose(np.corrcoef(kept.T), np.eye(5), atol=0.03)
