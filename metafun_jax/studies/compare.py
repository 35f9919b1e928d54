"""Several models, several seeds, the same episodes."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from metafun_jax.config import DataConfig
from metafun_jax.config.models import MODELS
from metafun_jax.config.options import select
from metafun_jax.config.studies import CompareConfig, StudyConfig
from metafun_jax.errors import MetaFunError
from metafun_jax.evaluation.scoring import Scores
from metafun_jax.evaluation.seeds import Estimate, common_metric, over_seeds, paired
from metafun_jax.plots.studies import plot_comparison
from metafun_jax.studies.jobs import Outcome, by_seed, finished, run_entries
from metafun_jax.studies.plan import Flags, common_episodes, folder, input_files, plan, separate
from metafun_jax.studies.report import (
    Report,
    check_report,
    interval_note,
    number,
    section,
    with_interval,
)
from metafun_jax.training.signals import Deadline

Outcomes = Mapping[str, Sequence[Outcome]]
Seeds = Mapping[int, Scores]
HEADER = "entry,trained,metric,score,"
_METRICS = ("accuracy", "log_loss", "brier", "log_likelihood", "mse", "coverage_90")


def compare(
    workdir: str | os.PathLike[str],
    models: Sequence[str] | Mapping[str, Flags] = (),
    **options: Any,
) -> Report:
    """Trains and scores each entry, and writes compare.md, compare.csv and compare.png.

    Args:
      workdir: holds each run, in ENTRY/seedN. The same call resumes, or joins as another worker.
      models: names of models, or a mapping from each entry's name to its own training options,
        which may include a `model_factory`. By default, every model that does the task.
      **options: the other flags of `metafun compare`, and any `episode_fn`.

    Returns:
      A `Report` with a row for each entry and each simple rule, at each size of episode.
    """
    names = tuple(models) if isinstance(models, Mapping) else models
    study, shared = separate(CompareConfig, options | {"workdir": workdir, "models": names})
    if "model" in shared:
        raise MetaFunError(f"a comparison takes a list of entries: use --models={shared['model']}")
    entries = {name: {"model": name} for name in study.models or _models_for(shared)}
    chosen = models if isinstance(models, Mapping) and models else entries
    inputs = input_files(shared, *chosen.values())
    check_report(folder(study), "compare", HEADER, inputs, figure=True)
    outcomes = run_comparison(study, chosen, shared)
    report = tabulate(study, outcomes)
    report.write(folder(study), "compare")
    curves = {
        name: [each.run.progress.rows for each in seeds if each.run]
        for name, seeds in outcomes.items()
    }
    plot_comparison(report.table, curves, folder(study) / "compare.png")
    return report


def run_comparison(
    study: StudyConfig, entries: Mapping[str, Flags], shared: Flags, stop: Deadline | None = None
) -> Outcomes:
    """Trains and scores each entry. A larger study passes its own deadline as `stop`."""
    stop = stop or Deadline(study.max_minutes)
    jobs = plan(study, entries, shared)
    evaluations = common_episodes(study, [seeds[0].config for seeds in jobs.values()])
    return run_entries(jobs, lambda _: evaluations, stop=stop)


def tabulate(study: StudyConfig, outcomes: Outcomes) -> Report:
    """A row for each entry and each simple rule, at each size of episode."""
    done = finished(outcomes)
    metric = common_metric(study.rank_by, [each.scores[0].model for each in done])
    rows, sections = [], []
    for index, example in enumerate(done[0].scores):
        scores = {name: by_seed(seeds, index) for name, seeds in outcomes.items()}
        reference = next(iter(scores.values()))
        new = [
            {"entry": name, "trained": True}
            | _figures(each, {} if each is reference else each, reference, metric, example.tasks)
            | _effort(outcomes[name])
            for name, each in scores.items()
        ]
        for name, rule in example.baselines.items():
            # A rule has no seed: its own interval is over episodes, and it pairs with every seed.
            figures = _figures(
                {0: rule}, dict.fromkeys(reference, rule), reference, metric, example.tasks
            )
            new.append({"entry": name, "trained": False} | figures)
        facts = {"split": study.split, "episodes": study.episodes} | example.about
        rows += [row | facts for row in new]
        sections.append(section(study.split, study.episodes, example.about, [*map(_shown, new)]))
    table = pd.DataFrame(rows).astype(dict.fromkeys(("seeds", "diverged", "parameters"), "Int64"))
    notes = [interval_note(table.interval_over[table.trained])]
    if table.difference.notna().any():
        notes.append("A difference is the row less the first, paired by seed and episode.")
    if table.diverged.any():
        notes.append("Seeds that diverged are left out, which flatters their entry.")
    return Report(table, "\n\n".join([*sections, "\n".join(notes)]))


def _models_for(shared: Flags) -> list[str]:
    task = select(DataConfig, shared).task
    return [name for name, tasks in MODELS.items() if task in tasks]


def _figures(
    scores: Seeds, compared: Seeds, reference: Seeds, metric: str, tasks: np.ndarray | None
) -> dict[str, Any]:
    """Each metric of `scores`, and the difference of `compared` from `reference` in `metric`."""

    def pick(seeds: Seeds, name: str) -> dict[int, np.ndarray]:
        return {seed: each[name] for seed, each in seeds.items() if name in each}

    every = {name: over_seeds(v, tasks) for name in _METRICS if (v := pick(scores, name))}
    score = every.get(metric, Estimate())
    difference = paired(pick(compared, metric), pick(reference, metric), tasks)
    figures = {
        "metric": metric,
        "score": score.mean,
        "score_ci95": score.ci95,
        "interval_over": score.over,
        "difference": difference.mean,
        "difference_ci95": difference.ci95,
    }
    for name, estimate in every.items():
        figures |= {name: estimate.mean, f"{name}_ci95": estimate.ci95}
    return figures


def _effort(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    runs = [each.run for each in outcomes if each.run]
    effort: dict[str, Any] = {"seeds": len(runs), "diverged": len(outcomes) - len(runs)}
    effort |= {"parameters": None, "train_seconds": math.nan}
    if runs:
        effort["parameters"] = sum(runs[0].weights[n].size for n in runs[0].structure.trainable)
        effort["train_seconds"] = float(np.mean([run.progress.seconds for run in runs]))
    return effort


def _shown(row: Mapping[str, Any]) -> dict[str, str]:
    def figure(name: str, sign: str = "") -> str:
        return with_interval(row.get(name, math.nan), row.get(f"{name}_ci95", math.nan), sign)

    metric, seeds = row["metric"], str(row.get("seeds", ""))
    failure = "not finite" if row.get("seeds") else "diverged" if row["trained"] else ""
    return {
        "entry": row["entry"] if row["trained"] else f"{row['entry']} (no training)",
        metric: figure("score") or failure,
        "difference": figure("difference", "+"),
        **{name: figure(name) for name in _METRICS if name != metric},
        "parameters": number(row.get("parameters", math.nan), ","),
        "training (s)": number(row.get("train_seconds", math.nan), ",.1f"),
        "seeds": seeds + (f" ({row['diverged']} diverged)" if row.get("diverged") else ""),
    }
