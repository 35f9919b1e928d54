"""Small models and data that several test files use."""

import json
import subprocess
import sys

import jax
import numpy as np
from flax import nnx

from metafun_jax import ClassifierConfig, MetaFunClassifier, MetaFunRegressor, RegressorConfig
from metafun_jax.config.options import select
from metafun_jax.config.presets import PRESETS
from metafun_jax.models.structure import Structure
from metafun_jax.runs import checkpoints

_SHORT = {"num_iters": 3, "batch_size": 6, "eval_episodes": 32}
REGRESSION = _SHORT | {"shots": "3:10", "steps": 600, "eval_every": 50, "checkpoint_every": 100}
CLASSIFICATION = _SHORT | {"steps": 20, "eval_every": 10, "checkpoint_every": 10}
TIMES = {"seconds", "time", "steps_per_second", "episodes_per_second"}


def structure(task, x_dim, y_dim=None, *, paper=True, **options):
    options = (PRESETS["paper"][task] if paper else {}) | options

    def build():
        if task == "regression":
            return MetaFunRegressor(
                x_dim, y_dim, select(RegressorConfig, options), rngs=nnx.Rngs(0)
            )
        return MetaFunClassifier(x_dim, select(ClassifierConfig, options), rngs=nnx.Rngs(0))

    return Structure(nnx.eval_shape(build))


def random_weights(structure, seed=0):
    """No zeros or ones, which would hide mistakes that real training reveals."""
    rng = np.random.default_rng(seed)

    def draw(shape):
        if not shape:
            return rng.uniform(0.5, 1)
        return rng.normal(size=shape) / np.sqrt(shape[0] + 2)

    return {name: np.float32(draw(array.shape)) for name, array in structure.shapes.items()}


def assert_close(actual, expected, tolerance=1e-4):
    """Within `tolerance` of each array's largest magnitude."""
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        atol = tolerance * np.abs(other).max(initial=0) + 1e-6
        np.testing.assert_allclose(one, other, rtol=0, atol=atol, equal_nan=False)


def blobs(classes=15, size=12, width=8, seed=0):
    """Well separated classes with text labels."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(classes), size)
    x = rng.normal(size=(classes, width))[labels] + 0.2 * rng.normal(size=(len(labels), width))
    return x.astype(np.float32), np.array([f"class {label:02}" for label in labels])


def as_flags(options):
    return [f"--{name}={value}" for name, value in options.items()]


def start(*arguments, script=None, **popen):
    """`metafun`, or else a `script`, as a process of its own."""
    program = ("-c", script) if script else ("-m", "metafun_jax")
    command = [sys.executable, *program, *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **popen
    )


def metrics(workdir):
    """The rows of a run, less their times."""
    rows = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in row.items() if name not in TIMES} for row in rows]


def saved(workdir):
    """Every array in a run's newest checkpoint, and the step of its best weights."""
    items, progress = checkpoints.restore(workdir)
    return items, progress.best_step
