"""Properties that every baseline has, then what defines each."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy
from flax import nnx
from numpy.testing import assert_allclose
from sklearn.svm import LinearSVC

import metafun_jax
from metafun_jax import Context, Episode, MetaFunError, configure
from metafun_jax.config.models import MODELS
from metafun_jax.config.sources import SOURCES
from metafun_jax.core.precision import careful_products
from metafun_jax.data.dataset import Spec
from metafun_jax.models.baselines import leo, svm
from metafun_jax.models.structure import Structure
from metafun_jax.predictor.export import export
from metafun_jax.runs.build import model_class

X_DIM, Y_DIM, WAYS = 4, 2, 3
FIRST_FIELD = {"regression": "mean", "classification": "logits"}
TINY = {
    ("maml", "regression"): {"hidden_dim": 8, "num_layers": 1, "num_iters": 2},
    ("process", "regression"): {},
    ("cnp", "regression"): {"hidden_dim": 8, "num_layers": 1},
    ("anp", "regression"): {
        "hidden_dim": 8,
        "num_layers": 1,
        "heads": 2,
        "self_attention_layers": 1,
    },
    ("maml", "classification"): {"num_iters": 2, "step_size": 1.0},
    ("protonet", "classification"): {},
    ("leo", "classification"): {"latent_dim": 4, "num_iters": 2, "finetune_step_size": 1.0},
    ("metaoptnet", "classification"): {"num_iters": 4},
}
every_model = pytest.mark.parametrize(("name", "task"), TINY)


@pytest.fixture(autouse=True)
def strict_broadcasting():
    with jax.numpy_rank_promotion("raise"):
        yield


@functools.cache
def tiny(name, task, **options):
    """A model's structure, and random weights: no initial symmetry can then hide a fault."""
    config = MODELS[name][task].config(**TINY[name, task] | options)
    dims = (X_DIM, Y_DIM) if task == "regression" else (X_DIM,)
    structure = Structure(
        nnx.eval_shape(lambda: model_class(name, task)(*dims, config, rngs=nnx.Rngs(0)))
    )
    rng = np.random.default_rng(0)
    weights = {
        key: np.asarray(rng.normal(-2 * ("log_step" in key), 0.5, array.shape), np.float32)
        for key, array in structure.shapes.items()
    }
    if name == "process":  # It magnifies its weights.
        weights = {key: array / 25 for key, array in weights.items()}
    if "spread" in weights:
        weights["spread"] = np.ones((), np.float32)
    return structure, weights


def episode(task, points=7, targets=5):
    rng = np.random.default_rng(1)

    def draw(count):
        x = rng.normal(size=(count, X_DIM)).astype(np.float32)
        return x, np.sin(x[:, :Y_DIM]) if task == "regression" else np.arange(count) % WAYS

    class_mask = None if task == "regression" else np.ones(WAYS, bool)
    masks = np.ones(points, bool), np.ones(targets, bool), class_mask
    return Episode(*draw(points), *draw(targets), *masks)


def padded_and_shuffled(plain):
    """The same task in another order, among junk. Also where its targets and classes went."""
    rng, classes = np.random.default_rng(2), np.array([6, 1, 3])

    def scatter(x, y, size):
        rows = rng.permutation(size)[: len(x)]
        y = y if y.ndim == 2 else classes[y]
        new_x = np.full((size, X_DIM), np.nan, np.float32)
        new_y = np.full((size, *y.shape[1:]), np.nan if y.ndim == 2 else 99, y.dtype)
        new_x[rows], new_y[rows] = x, y
        return new_x, new_y, np.isin(np.arange(size), rows), rows

    *context, context_mask, _ = scatter(plain.x_context, plain.y_context, 12)
    *target, target_mask, rows = scatter(plain.x_target, plain.y_target, 9)
    class_mask = None if plain.class_mask is None else np.isin(np.arange(8), classes)
    return Episode(*context, *target, context_mask, target_mask, class_mask), rows, classes


def predict(structure, weights, task, **options):
    def run(weights, task):
        model = structure(weights)
        return model.predict(model.adapt(task.context, **options), task.cleaned().x_target)

    return jax.device_get(jax.jit(run)(weights, task))


def test_the_table_has_every_baseline():
    assert {(n, task) for n, tasks in MODELS.items() for task in tasks if n != "metafun"} == {*TINY}


@every_model
def test_masking_equals_removal_in_any_order(name, task):
    structure, weights = tiny(name, task)
    plain = episode(task)
    padded, rows, classes = padded_and_shuffled(plain)
    expected, found = (predict(structure, weights, each) for each in (plain, padded))
    if task == "classification":
        assert_allclose(found.logits[rows][:, classes], expected.logits, rtol=1e-4, atol=1e-4)
        assert (found.logits[:, ~padded.class_mask] < -1e20).all()
    else:
        for part, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            assert_allclose(part[rows], wanted, rtol=1e-4, atol=1e-5)


@every_model
def test_padding_reaches_neither_the_loss_nor_its_gradient(name, task):
    structure, weights = tiny(name, task)
    plain = episode(task)
    loss, gradient = jax.jit(jax.value_and_grad(lambda w, e: structure(w).loss(e)))(
        weights, padded_and_shuffled(plain)[0]
    )
    assert_allclose(loss, jax.jit(lambda w: structure(w).loss(plain))(weights), rtol=1e-4)
    for key in structure.trainable:
        assert np.isfinite(gradient[key]).all(), key
        assert np.any(gradient[key]) or key.endswith("bias"), key


@every_model
def test_history_holds_the_prediction_after_each_step(name, task):
    structure, weights = tiny(name, task)
    steps = TINY[name, task].get("num_iters", 0)

    def first(**options):
        return getattr(predict(structure, weights, episode(task), **options), FIRST_FIELD[task])

    history = first(history=True)
    assert len(history) == steps + 1
    assert_allclose(history[-1], first(), atol=1e-4)
    if steps:
        one = first(num_iters=1)
        assert_allclose(history[1], one, atol=1e-4)
        assert not np.allclose(history[0], one, atol=1e-3)
    else:
        with pytest.raises(MetaFunError, match="does not iterate"):
            predict(structure, weights, episode(task), num_iters=1)


@every_model
def test_export_takes_any_sizes(name, task):
    structure, weights = tiny(name, task)
    spec = Spec(task, (X_DIM,), Y_DIM)
    exported = export(types.SimpleNamespace(spec=spec, model=structure(jax.device_put(weights))))
    plain = episode(task)
    classes = () if task == "regression" else (plain.class_mask,)
    found = exported.call(plain.x_context, plain.y_context, plain.x_target, *classes)
    expected = predict(structure, weights, plain)
    assert_allclose(found[FIRST_FIELD[task]], getattr(expected, FIRST_FIELD[task]), atol=1e-4)


@pytest.mark.parametrize("name", ["maml", "process", "cnp", "anp"])
def test_an_empty_context_gives_a_finite_prior(name):
    padded, *_ = padded_and_shuffled(episode("regression"))
    empty = padded._replace(context_mask=np.zeros_like(padded.context_mask))
    assert np.isfinite(jax.tree.leaves(predict(*tiny(name, "regression"), empty))).all()


@pytest.mark.parametrize("source", [s for s in SOURCES if s.kind != "images"], ids=lambda s: s.name)
def test_defaults_name_their_own_optimiser(source):
    for name, task in TINY:
        assert {"optimizer", "learning_rate", "weight_decay"} <= {
            *MODELS[name][task].config.defaults(source)
        }


def test_maml_trains_evaluates_and_predicts_more_ways_than_it_saw(tmp_path):
    rng = np.random.default_rng(0)
    y = np.repeat(np.arange(30), 8)
    x = 3 + rng.normal(size=(30, 16))[y] + 0.1 * rng.normal(size=(len(y), 16))
    np.savez(tmp_path / "data.npz", x=x, y=y)
    sizes = {"ways": 3, "shots": 2, "queries": 2, "steps": 4, "eval_episodes": 8}
    run = tmp_path / "run"
    metafun_jax.train(configure(workdir=run, data=tmp_path / "data.npz", model="maml", **sizes))
    assert metafun_jax.evaluate(run, episodes=8)["accuracy"] > 0.9
    found = metafun_jax.load(run).predict(x[:88:8], y[:88:8], x[1:88:8])
    assert found.labels.tolist() == list(range(11))


def test_maml_steps_down_the_context_loss_and_is_differentiated_through():
    structure, weights = tiny("maml", "regression")
    task = episode("regression")
    names = [f"network.layers.{i}.{part}" for i in (0, 1) for part in ("bias", "kernel")]

    @careful_products()
    def error(params, x, y):
        first_bias, first, last_bias, last = params
        return jnp.mean(
            (jax.nn.silu(x @ first + first_bias[None]) @ last + last_bias[None] - y) ** 2
        )

    def by_hand(params, through):
        for _ in range(2):
            slopes = through(jax.grad(error)(params, task.x_context, task.y_context))
            sizes = np.exp(weights["inner_loop.log_step_sizes"])
            params = [p - size * g for p, size, g in zip(params, sizes, slopes, strict=True)]
        return error(params, task.x_target, task.y_target)

    outer = jax.jit(jax.grad(by_hand), static_argnums=1)
    start = [weights[name] for name in names]
    found = jax.jit(jax.grad(lambda w: structure(w).loss(task)))(weights)[names[1]]
    assert_allclose(found, outer(start, lambda slopes: slopes)[1], atol=1e-5)
    assert not np.allclose(found, outer(start, jax.lax.stop_gradient)[1], atol=1e-3)


def test_cnp_summarises_by_a_mean():
    structure, weights = tiny("cnp", "regression")
    x, y, mask, _ = episode("regression").context
    summary = jax.jit(lambda *context: structure(weights).adapt(Context(*context)).adapted)
    each = summary(x[:, None], y[:, None], mask[:, None])
    assert_allclose(summary(x, y, mask), np.mean(each, 0), atol=1e-5)


def test_anp_attends_to_near_points_from_the_start():
    def influence():
        config = MODELS["anp"]["regression"].config(self_attention_layers=0, num_layers=1)
        model = model_class("anp", "regression")(1, 1, config, rngs=nnx.Rngs(0))
        x = jnp.linspace(-1.7, 1.7, 7)[:, None]
        return jax.jacfwd(lambda y: model(x, y, x).mean[:, 0])(jnp.zeros((7, 1)))[..., 0]

    sizes = np.abs(jax.jit(influence)())
    assert np.trace(sizes) > 0.5 * sizes.sum()  # A seventh, with no locality.


def test_anp_context_points_see_each_other():
    structure, weights = tiny("anp", "regression")
    x, y, mask, _ = episode("regression").context
    first = jax.jit(lambda y: structure(weights).adapt(Context(x, y, mask)).adapted[0])
    assert not np.allclose(first(y), first(np.concatenate([y[:1], -y[1:]])), atol=1e-3)


def test_anp_refuses_heads_that_do_not_divide_the_width():
    with pytest.raises(MetaFunError, match="multiple of --heads=3"):
        configure(workdir="unused", model="anp", heads=3)


def test_protonet_scores_by_distance_to_class_means():
    structure, w = tiny("protonet", "classification")
    task = episode("classification")

    def embed(x):
        x = x / np.linalg.norm(x, axis=1, keepdims=True) - w["centre"]
        x = x @ w["embedding.kernel"] + w["embedding.bias"]
        return x / np.linalg.norm(x, axis=1, keepdims=True)

    means = np.stack([embed(task.x_context)[task.y_context == c].mean(0) for c in range(WAYS)])
    distances = ((embed(task.x_target)[:, None] - means) ** 2).sum(-1)
    expected = -np.exp(w["log_scale"]) * distances
    assert_allclose(predict(structure, w, task).logits, expected, atol=1e-5)


@careful_products()  # As a model does around its inner layers.
def test_leo_relates_every_pair_whole_or_in_blocks(monkeypatch):
    structure, weights = tiny("leo", "classification")
    relation = structure(jax.device_put(weights)).relation
    x, mask = episode("classification").x_context, np.ones(7, bool)
    pairs = np.concatenate(np.broadcast_arrays(x[:, None], x[None]), -1)
    expected = jax.jit(lambda: relation.mlp(pairs).mean(1))()
    assert_allclose(jax.jit(lambda: relation(x, mask))(), expected, atol=1e-5)
    monkeypatch.setattr(leo, "_BLOCK_PAIRS", 21)
    assert_allclose(jax.jit(lambda: relation(x, mask))(), expected, atol=1e-5)
    with pytest.raises(MetaFunError, match="at most 4,096"):
        jax.eval_shape(relation, np.zeros((5000, X_DIM), np.float32), np.ones(5000, bool))


def test_leo_adapts_within_the_decoders_span_and_then_fine_tunes():
    task = episode("classification")
    task = task._replace(x_target=task.x_context, y_target=task.y_context, target_mask=None)

    def adapted(finetune_steps):
        structure, weights = tiny(
            "leo", "classification", latent_dim=2, finetune_steps=finetune_steps
        )

        def run(weights):
            model = structure(weights)
            state = model.adapt(task.context, history=True)
            return state.adapted, model.predict(state, task.x_target).logits

        classifiers, logits = jax.device_get(jax.jit(run)(weights))
        losses = scipy.special.logsumexp(logits, -1) - logits[:, np.arange(7), task.y_target]
        outside = scipy.linalg.null_space(weights["decoder.kernel"][:, :X_DIM])
        return losses.mean(1), np.abs((classifiers[-1] - classifiers[0]) @ outside).max()

    (latent_losses, latent_outside), (tuned_losses, tuned_outside) = adapted(0), adapted(3)
    assert (np.diff(latent_losses) < 0).all() and (tuned_losses < latent_losses).all()
    assert latent_outside < 1e-5 < 1e-3 < tuned_outside


def svm_problem(points, width):
    rng = np.random.default_rng(3)
    y = np.arange(points) % 4
    x = (rng.normal(size=(4, width))[y] + rng.normal(size=(points, width))) / width**0.5
    return x, y, np.eye(4, dtype=np.float32)[y]


def liblinear(x, y, cost):
    options = {"multi_class": "crammer_singer", "fit_intercept": False, "random_state": 0}
    return LinearSVC(C=cost, tol=1e-10, **options).fit(x, y).coef_.T


@pytest.mark.parametrize(("points", "width", "cost"), [(12, 20, 0.5), (12, 20, 10), (30, 5, 1)])
def test_svm_and_its_gradient_match_liblinear(points, width, cost):
    x, y, one_hot = svm_problem(points, width)
    rng = np.random.default_rng(4)
    probe, direction = rng.normal(size=(width, 4)), rng.normal(size=x.shape)

    def probed(x):
        weights = svm.fit_svm(x, one_hot, np.ones(4, bool), cost, 3000)
        return jnp.sum(weights * probe), weights

    gradient, weights = jax.jit(jax.grad(probed, has_aux=True))(x)
    assert_allclose(weights, liblinear(x, y, cost), atol=1e-4)
    change = liblinear(x + 1e-5 * direction, y, cost) - liblinear(x - 1e-5 * direction, y, cost)
    assert_allclose(np.sum(gradient * direction), np.sum(change * probe) / 2e-5, rtol=0.02)


def test_the_default_number_of_svm_steps_is_enough():
    x, y, one_hot = svm_problem(25, 384)
    config = MODELS["metaoptnet"]["classification"].config()
    fit = jax.jit(lambda: svm.fit_svm(x, one_hot, np.ones(4, bool), config.svm_c, config.num_iters))
    expected = liblinear(x, y, config.svm_c)
    assert np.linalg.norm(fit() - expected) < 0.01 * np.linalg.norm(expected)
