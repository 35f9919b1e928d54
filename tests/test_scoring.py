"""Reading each row once, for all the episodes that hold it, changes no score."""

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, random_weights

from metafun_jax import ClassifierConfig, MetaFunClassifier
from metafun_jax.config import Range
from metafun_jax.data import feed
from metafun_jax.data.classes import ClassPicker
from metafun_jax.data.samplers import RowSampler, sample_batch
from metafun_jax.evaluation import sweep
from metafun_jax.evaluation.scoring import Scorer
from metafun_jax.layers.backbones import Conv4
from metafun_jax.models.structure import Structure
from metafun_jax.models.wrappers import WithBackbone

IMAGE, WIDTH, EPISODES = (16, 16, 1), 8, 30


def classifier(kind=MetaFunClassifier):
    return kind(WIDTH, ClassifierConfig(num_iters=2), rngs=nnx.Rngs(0))


def with_conv4():
    return WithBackbone(Conv4(IMAGE, WIDTH, rngs=nnx.Rngs(0)), classifier())


@pytest.mark.parametrize(
    "build, shape, on_host", [(classifier, (WIDTH,), True), (with_conv4, IMAGE, False)]
)
def test_scores_equal_those_of_the_whole_model(build, shape, on_host, monkeypatch):
    monkeypatch.setattr(sweep, "_batch_size", lambda *_: 7)  # Leaves a last batch part empty.
    if on_host:
        monkeypatch.setattr(feed, "device_budget", lambda: 0)
    structure = Structure(nnx.eval_shape(build))
    weights, sizes = random_weights(structure), np.array([9, 3, 8, 10])
    x = np.random.default_rng(0).uniform(0, 255, (sizes.sum(), *shape)).astype(np.float32)
    one_task = np.array([0]), np.array([len(sizes)])
    picker = ClassPicker(np.cumsum(sizes) - sizes, sizes, *one_task, 3, Range(1, 3), Range(5, 5))
    sampler = RowSampler(picker, x)

    scorer = Scorer(structure, sampler, "val", EPISODES)
    assert scorer.feed(weights) is not scorer.feed(weights), "the rows were not encoded"
    keys = jax.numpy.concatenate([scorer.sweep.keys(index) for index in range(5)])[:EPISODES]
    episodes = sample_batch(sampler, keys)

    @jax.jit
    def accuracies(weights, episodes):
        model = structure(weights)
        labels = model.predict(model.adapt(episodes.context), episodes.x_target).labels
        return (labels == episodes.y_target).mean(-1, where=episodes.target_mask)

    expected = accuracies(weights, episodes)
    assert len(np.unique(expected)) > 5
    assert_close(scorer(weights)["accuracy"], expected)


def test_a_subclass_and_a_users_backbone_keep_their_raw_inputs():
    class Own(MetaFunClassifier):
        pass

    def build():
        return classifier(Own), WithBackbone(lambda x, key: x - x.mean(0), classifier())

    for model in nnx.eval_shape(build):
        assert model.split_front() == ([], model)
