"""A run's score in every episode, kept in its directory so that nothing is scored twice."""

import json
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from metafun_jax import __version__
from metafun_jax.config import Config, EvalConfig
from metafun_jax.config.training import JOB_OPTIONS
from metafun_jax.console import say
from metafun_jax.data import sharding
from metafun_jax.data.custom import EpisodeFunction
from metafun_jax.data.dataset import fingerprint
from metafun_jax.evaluation.evaluate import Evaluation
from metafun_jax.evaluation.scoring import Scores
from metafun_jax.evaluation.summary import in_user_units
from metafun_jax.files import replacing
from metafun_jax.runs.build import ModelFactory
from metafun_jax.runs.trained import TrainedRun

STUDY = "study"  # The folder, in a run directory, of what studies keep there.
_MODEL = "model"  # Its name among the rules in a file of scores.


class Scored(NamedTuple):
    """Scores in the user's units, which may be NaN or infinite where the model is unstable."""

    about: dict[str, Any]  # The episodes' shots and ways, and how many classes or tasks they use.
    model: Scores
    baselines: dict[str, Scores]
    tasks: np.ndarray | None  # Whose episode each was, if the tasks are a finite set.


def deciding(config: Config) -> dict[str, Any]:
    """The options that decide a run's weights and scores."""
    return {name: value for name, value in config.options().items() if name not in JOB_OPTIONS}


def score(
    run: TrainedRun,
    options: EvalConfig,
    model_factory: ModelFactory | None = None,
    episode_fn: EpisodeFunction | None = None,
    history: bool = False,
) -> Scored:
    """With `history`, scores are (episodes, T + 1) and there are no baselines."""
    record = run.record
    if model_factory or episode_fn or options.data:  # No record tells whether these have changed.
        return _unpack(_compute(run, options, model_factory, episode_fn, history))
    cause = repr((__version__, deciding(record.config), record.fingerprint, options, history))
    weights = (run.weights[name] for name in sorted(run.weights))
    path = record.config.workdir / STUDY / f"{fingerprint(np.array(cause), *weights)}.npz"
    if (arrays := _read(path)) is None:
        arrays = _compute(run, options, None, None, history)
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as draft:
            np.savez(draft, allow_pickle=False, **arrays)
    return _unpack(arrays)


def _compute(
    run: TrainedRun,
    options: EvalConfig,
    model_factory: ModelFactory | None,
    episode_fn: EpisodeFunction | None,
    history: bool,
) -> dict[str, np.ndarray]:
    workdir = run.record.config.workdir
    evaluation = Evaluation(workdir, options, model_factory, episode_fn)
    about = evaluation.about
    say(f"Scoring {workdir} on {options.episodes:,} {options.split} episodes ({describe(about)})")
    scorer = evaluation.scorer(history=history)
    scores = {_MODEL: scorer(sharding.put(run.weights, sharding.replicated()))}
    scores |= {} if history else evaluation.baselines()
    arrays = {
        f"{rule}/{metric}": values
        for rule, each in scores.items()
        for metric, values in in_user_units(each, run.record.spec).items()
    }
    if "task" in scores[_MODEL]:
        arrays["tasks"] = scores[_MODEL]["task"]
    return arrays | {"about": np.array(json.dumps(about))}


def describe(about: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in about.items()) or "from episode_fn"


def _read(path: Path) -> dict[str, np.ndarray] | None:
    try:
        with np.load(path) as file:
            return dict(file)
    except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
        return None


def _unpack(arrays: dict[str, np.ndarray]) -> Scored:
    rules: dict[str, Scores] = {}
    for name, values in arrays.items():
        rule, _, metric = name.partition("/")
        if metric:
            rules.setdefault(rule, {})[metric] = values
    return Scored(json.loads(str(arrays["about"])), rules.pop(_MODEL), rules, arrays.get("tasks"))
