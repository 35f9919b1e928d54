"""Episodes from pools of classes, and generated tasks."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from metafun_jax import configure
from metafun_jax.config import DataConfig
from metafun_jax.data import generated
from metafun_jax.data.classes import class_dataset
from metafun_jax.data.dataset import Spec
from metafun_jax.data.samplers import draw_distinct, first_episodes
from metafun_jax.data.sources import load_dataset

KEYS = jax.random.split(jax.random.key(0), 12_000)


def pool(sizes, **options):
    """A sampler whose every input is its own row number, and each row's class."""
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    x, config = np.arange(len(labels), dtype=np.float32)[:, None], DataConfig(**options)
    dataset = class_dataset(x, labels, 0 * labels, config, Spec("classification", (1,)))
    return dataset.sampler("train", config), labels


def generate(data, count, **options):
    config = configure(workdir="unused", data=data, standardize=False, **options).data
    return first_episodes(load_dataset(config).sampler("test", config), count)


def test_distinct_draws_are_uniform_over_ordered_choices():
    draws = np.asarray(jax.jit(jax.vmap(lambda key: draw_distinct(key, 5, 3)))(KEYS))
    choices, counts = np.unique(draws, axis=0, return_counts=True)
    assert list(map(tuple, choices)) == list(itertools.permutations(range(5), 3))
    assert stats.chisquare(counts).pvalue > 0.001


@settings(max_examples=6)
@given(
    sizes=st.lists(st.integers(2, 12), min_size=3, max_size=6),
    shots=st.integers(1, 5),
    queries=st.integers(1, 6),
)
def test_episodes_are_disjoint_labelled_right_and_as_full_as_the_classes_allow(
    sizes, shots, queries
):
    sampler, labels = pool(sizes, ways=3, shots=(1, shots), queries=queries)
    batch = first_episodes(sampler, 30)
    for episode in (jax.tree.map(lambda leaf, i=i: leaf[i], batch) for i in range(30)):
        context, targets = episode.context_mask, episode.target_mask
        rows = np.r_[episode.x_context[context, 0], episode.x_target[targets, 0]].astype(int)
        assert len(set(rows)) == len(rows)
        pairs = set(
            zip(
                np.r_[episode.y_context[context], episode.y_target[targets]],
                labels[rows],
                strict=True,
            )
        )
        assert len(pairs) == len({label for _, label in pairs}) == 3
        for way, label in pairs:
            taken = np.sum(episode.y_context[context] == way)
            assert 1 <= taken <= shots
            assert (
                np.sum(episode.y_target[targets] == way) == min(queries, sizes[label] - taken) > 0
            )


def test_every_example_is_equally_likely_in_the_context_and_in_the_targets():
    sampler, labels = pool([4, 9, 20], ways=2, shots=1, queries=2)
    batch = first_episodes(sampler, 12_000)
    for rows in (batch.x_context, batch.x_target):
        counts = np.bincount(rows.astype(int).ravel())
        chance = 1 / 3 / np.bincount(labels)[labels]
        assert stats.chisquare(counts, chance * counts.sum()).pvalue > 0.001


def test_the_host_draws_the_same_episodes_as_the_device():
    sampler, _ = pool([5, 6, 7], ways=2, shots=2, queries=3)
    np.testing.assert_equal(first_episodes(sampler.on_host(), 8), first_episodes(sampler, 8))


def test_sinusoids_follow_the_protocol():
    batch = generate("sinusoid", 2000, shots="1:9", queries="1:9", max_points=10)
    shots, queries = batch.context_mask.sum(1), batch.target_mask.sum(1)
    assert set(shots) == set(range(1, 10)) and queries.min() == 1 and (shots + queries).max() == 10
    x, y = batch.x_context[..., 0], batch.y_context
    basis = np.stack([np.sin(x), -np.cos(x)], -1)
    solution = np.linalg.pinv(basis) @ y
    np.testing.assert_allclose(basis @ solution, y, atol=1e-4)
    amplitude, phase = np.hypot(*solution[..., 0].T), np.arctan2(*solution[..., 0].T[::-1])
    for values, low, high in ((amplitude, 0.1, 5), (phase, 0, np.pi), (x.ravel(), -5, 5)):
        assert stats.kstest(values, stats.uniform(low, high - low).cdf).pvalue > 0.001


@pytest.mark.parametrize("kernel", ["rbf", "matern", "periodic"])
def test_gp_tasks_carry_the_exact_posterior(kernel):
    key, sizes = jax.random.key(3), DataConfig(shots=6, queries=4)
    episode = jax.jit(lambda key: generated.gp_episode(kernel, sizes, key))(key)
    length, scale, period = 0.1 + np.array([0.5, 0.9, 0.4]) * np.asarray(
        jax.random.uniform(jax.random.split(key, 3)[1], (3,)), float
    )
    x = np.r_[episode.x_context, episode.x_target].astype(float)
    d = np.abs(x - x.T) / length
    shape = {
        "rbf": np.exp(-(d**2) / 2),
        "matern": (1 + 5**0.5 * d + 5 * d**2 / 3) * np.exp(-(5**0.5) * d),
        "periodic": np.exp(-2 * np.sin(np.pi * d * length / period) ** 2 / length**2),
    }[kernel]
    k = scale**2 * shape + 0.02**2 * np.eye(10)
    gain = k[6:, :6] @ np.linalg.inv(k[:6, :6])
    np.testing.assert_allclose(
        episode.posterior.mean, gain @ np.asarray(episode.y_context), atol=1e-3
    )
    variance = np.diag(k[6:, 6:] - gain @ k[:6, 6:])
    np.testing.assert_allclose(episode.posterior.std[:, 0], variance**0.5, rtol=1e-2)


def test_gp_tasks_follow_the_protocol():
    batch = generate("gp:rbf", 4000)
    shots, queries = batch.context_mask.sum(1), batch.target_mask.sum(1)
    assert set(shots) == set(range(3, 47)) and queries.min() == 3 and (shots + queries).max() == 49
    errors = ((batch.y_target - batch.posterior.mean) / batch.posterior.std)[batch.target_mask]
    assert errors.std() == pytest.approx(1, abs=0.02)
    scaling = load_dataset(DataConfig("gp:rbf")).spec.y_scaling
    assert batch.y_context.std() == pytest.approx(scaling.scale.item(), rel=0.03)


@pytest.mark.parametrize("data", ["sinusoid", "gp:rbf"])
def test_a_share_of_training_contexts_is_empty_and_nothing_else_changes(data):
    def draw(split, **options):
        config = configure(workdir="unused", data=data, shots="1:4", queries=2, **options).data
        return first_episodes(load_dataset(config).sampler(split, config), 2000)

    ours, plain = draw("train"), draw("train", empty_contexts=0)
    kept = ours.context_mask.any(-1)
    assert kept.mean() == pytest.approx(0.95, abs=0.015)
    assert np.array_equal(ours.context_mask[kept], plain.context_mask[kept])
    assert np.array_equal(ours.y_target, plain.y_target)
    assert np.array_equal(draw("val").context_mask, plain.context_mask)
    assert configure(workdir="unused", data=data, preset="paper").data.empty_contexts == 0
