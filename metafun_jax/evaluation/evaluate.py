"""Scoring a trained run."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from metafun_jax.config import DataConfig, EvalConfig, Range, memory
from metafun_jax.config.options import option_types
from metafun_jax.console import say, some
from metafun_jax.data import sharding
from metafun_jax.data.custom import EpisodeFunction
from metafun_jax.data.dataset import Dataset
from metafun_jax.data.samplers import Sampler
from metafun_jax.data.sources import load_dataset
from metafun_jax.data.splits import Seen
from metafun_jax.errors import MetaFunError
from metafun_jax.evaluation.scoring import Scorer, Scores, score_baselines
from metafun_jax.evaluation.summary import paired_difference, summarise
from metafun_jax.runs import checkpoints, seen
from metafun_jax.runs.build import ModelFactory, unfamiliar_policy
from metafun_jax.runs.directory import Record
from metafun_jax.runs.trained import TrainedRun

_TABLE_TARGETS = 1000


class Evaluation:
    """A trained run, and the episodes that `options` choose for it."""

    def __init__(
        self,
        workdir: str | os.PathLike[str],
        options: EvalConfig,
        model_factory: ModelFactory | None = None,
        episode_fn: EpisodeFunction | None = None,
    ):
        self.options = options
        self.run = TrainedRun.open(workdir, options.checkpoint, model_factory)
        record = self.run.record
        data = dataclasses.replace(record.config.data, data=options.data or record.config.data.data)
        self.dataset = _load(record, data, options, episode_fn)
        self.sizes = episode_sizes(data, record, options)
        self.sampler = self.dataset.sampler(options.split, self.sizes)
        if likelihood := self.run.structure(self.run.weights).likelihood:
            self.dataset.check_outputs(likelihood, options.split, self.sizes)
        # What reports say of the episodes: their shots and ways, and the classes or tasks in use.
        self.about: dict[str, Any] = {} if episode_fn else {"shots": str(self.sizes.shots)}
        self.about |= self.sampler.facts() if isinstance(self.sampler, Sampler) else {}
        if options.ways and (ways := self.about.get("ways", options.ways)) < options.ways:
            raise MetaFunError(f"the {options.split} split has only {ways} classes; lower --ways")

    def scorer(self, *, history: bool = False) -> Scorer:
        # Generated episodes are like those of training, so checking them would only take time.
        checks = (
            self.sizes.source.kind != "generated" and unfamiliar_policy(self.run.record) == "adapt"
        )
        return Scorer(
            self.run.guarded if checks else self.run.structure,
            self.sampler,
            self.options.split,
            self.options.episodes,
            num_iters=self.options.num_iters,
            history=history,
        )

    def baselines(self) -> dict[str, Scores]:
        return score_baselines(
            self.dataset, self.sampler, self.options.split, self.options.episodes
        )

    def scores(self, scorer: Scorer, weights: Mapping[str, np.ndarray] | None = None) -> Scores:
        scores = scorer(sharding.put(weights or self.run.weights, sharding.replicated()))
        if not all(np.isfinite(values).all() for values in scores.values()):
            raise MetaFunError(
                "the model's predictions are not finite on these episodes; try fewer --num_iters "
                "or sizes nearer those it was trained on"
            )
        return scores


def evaluate(
    workdir: str | os.PathLike[str],
    *,
    model_factory: ModelFactory | None = None,
    episode_fn: EpisodeFunction | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Scores a trained run on held-out episodes, beside simple rules such as ridge regression.

    Args:
      workdir: the run's directory.
      model_factory: the one that the run was trained with, if any.
      episode_fn: the one that the run was trained with, if any.
      **options: the flags of `metafun eval`, such as `shots=5`. As in `configure`, `data` may
        also be a data frame or a mapping of arrays.

    Returns:
      What `metafun eval --json` prints: each metric in your units, with the half-width of its
      95% interval as `<metric>_ci95`, and under "baselines" the same for each rule.
    """
    if unknown := options.keys() - option_types(EvalConfig).keys():
        raise MetaFunError(f"{', '.join(sorted(unknown))} is not an option of evaluate")
    options["data"] = memory.named(options.get("data"))
    evaluation = Evaluation(workdir, EvalConfig(**options), model_factory, episode_fn)
    run, config = evaluation.run, evaluation.options
    scorer = evaluation.scorer()
    scores, others = evaluation.scores(scorer), evaluation.baselines()
    if run.record.spec.task == "classification" and config.checkpoint != "initial":
        restored = checkpoints.restore(run.record.config.workdir, ["initial"])
        if restored and "initial" in restored[0]:  # A damaged run may have lost them.
            others["starting_rule"] = evaluation.scores(scorer, restored[0]["initial"])
    if dials := run.structure.dials:
        uncorrected = run.weights | {name: np.zeros((), np.float32) for name in dials}
        others["process"] = evaluation.scores(scorer, uncorrected)

    spec, trained_iters = run.record.spec, run.structure(run.weights).num_iters
    return {
        **summarise(scores, spec),
        "episodes": config.episodes,
        "step": run.step,
        "split": config.split,
        "num_iters": trained_iters if config.num_iters is None else config.num_iters,
        **evaluation.about,
        "baselines": {
            name: summarise(other, spec) | paired_difference(scores, other, spec)
            for name, other in others.items()
        },
    }


def _load(
    record: Record, data: DataConfig, options: EvalConfig, episode_fn: EpisodeFunction | None
) -> Dataset:
    """The data, split so that the model is tested on nothing that it has learned from."""

    def load(met: Seen) -> Dataset:
        return load_dataset(data, dataclasses.replace(record.spec, seen=met), episode_fn)

    if data.source.endless:
        return load({})
    if options.data is None:
        dataset = load(seen.inherited(record))
        if dataset.fingerprint != record.fingerprint:
            raise MetaFunError(
                f"{data.data} has changed since training; name it with --data to score the part "
                "that the run has not learned from"
            )
        # In format 1, a run split its data without regard to its --init_from.
        if options.split == "test" and record.config.training.init_from and not dataset.spec.seen:
            dataset = load(seen.recall(record) or {})
    else:
        dataset = load((met := seen.recall(record)) or {})
        if met is None and options.split == "test" and dataset.fingerprint != record.fingerprint:
            raise MetaFunError(
                f"{record.config.workdir} does not record what it was trained on, and "
                f"{record.config.data.data} has changed or gone; restore that, or give "
                "--split=all if none of it is in --data"
            )
        if sharding.is_writer():
            say("\n".join(dataset.summary))
    repeated = dataset.memory.repeated
    if options.split == "all" and (repeated or dataset.fingerprint == record.fingerprint):
        names = f" ({some(repeated)})" if repeated else ""
        raise MetaFunError(f"--split=all would score the training data{names}; use --split=test")
    return dataset


def episode_sizes(data: DataConfig, record: Record, options: EvalConfig) -> DataConfig:
    """The run's episode sizes, with those of `options` in their place."""
    given = {
        name: value
        for name in ("ways", "shots", "queries")
        if (value := getattr(options, name)) is not None
    }
    if given and data.source.sets_sizes:
        raise MetaFunError(f"{', '.join(given)} has no effect: episode_fn sets the sizes")
    if "ways" in given and record.spec.task == "regression":
        raise MetaFunError("--ways has no effect in regression; remove it")
    if given:
        given["max_points"] = 0
    if data.scores_all_rows:
        given.setdefault("queries", Range(_TABLE_TARGETS, _TABLE_TARGETS))
    return dataclasses.replace(data, empty_contexts=0.0, **given)
