"""Quality and cost against the number of iterations T."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from metafun_jax.config import EvalConfig
from metafun_jax.config.studies import MAX_CURVE, IterationsConfig
from metafun_jax.console import say
from metafun_jax.data.samplers import first_episodes
from metafun_jax.errors import MetaFunError
from metafun_jax.evaluation.cache import score
from metafun_jax.evaluation.evaluate import Evaluation
from metafun_jax.evaluation.seeds import common_metric, over_seeds, smallest_as_good
from metafun_jax.plots.studies import plot_iterations
from metafun_jax.runs.directory import RECORD
from metafun_jax.runs.trained import TrainedRun
from metafun_jax.studies.costs import measure_costs
from metafun_jax.studies.jobs import Job, Outcome, by_seed, finished, run_entries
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

Models = Mapping[int, Sequence[Outcome]]  # The seeds of each trained T.

# On a trained run, these flags mean what they do in `metafun eval`.
_AS_IN_EVAL = {
    "shots": "eval_shots",
    "ways": "eval_ways",
    "queries": "eval_queries",
    "num_iters": "max_iters",
}
_COSTED = 16  # Each cost takes a compilation, so past this T only some are measured.


def iterations(workdir: str | os.PathLike[str], **options: Any) -> Report:
    """Scores and times each T, and writes iterations.md, iterations.csv and iterations.png.

    Args:
      workdir: a trained run or, given `counts` or `seeds`, the directory of a sweep.
      **options: the flags of `metafun iterations`, and any `model_factory` or `episode_fn`.

    Returns:
      A `Report` with a row for each trained T and each T that it is run at.
    """
    study, flags = separate(IterationsConfig, options | {"workdir": workdir})
    header = "trained_iters,loss,num_iters,metric,"
    check_report(folder(study), "iterations", header, input_files(flags), figure=True)
    sweep = bool(study.counts or study.seeds)
    if not sweep:
        study, flags = _as_in_eval(study, flags)
    models, evaluations = (_sweep if sweep else _trained_run)(study, flags)
    done = finished(models)
    metric = common_metric(study.rank_by, [each.scores[0].model for each in done])
    tables, sections = [], []
    for index, evaluation in enumerate(evaluations):
        table = _quality(models, index, metric)
        # A sweep shows each model at its trained T. A single model is shown at every T.
        shown = table.num_iters == table.trained_iters if len(models) > 1 else table.num_iters >= 0
        verdict, table["recommended"] = _verdict(models, table, shown, index + len(evaluations))
        costs, cost_note = _costs(done[-1], evaluation, table)
        about = done[0].scores[index].about
        table = table.join(costs, on="num_iters").assign(
            split=study.split, episodes=study.episodes, **about
        )
        tables.append(table)
        rows = [_shown(row) for row in table[shown].to_dict("records")]
        text = section(study.split, study.episodes, about, rows)
        sections.append(f"{text}\n\n{verdict}\n{cost_note}")
    table = pd.concat(tables, ignore_index=True)
    report = Report(table, "\n\n".join([*sections, interval_note(table.interval_over)]))
    report.write(folder(study), "iterations")
    plot_iterations(tables, folder(study) / "iterations.png")
    return report


def _as_in_eval(study: IterationsConfig, flags: Flags) -> tuple[IterationsConfig, dict[str, Any]]:
    changes: dict[str, Any] = {}
    for flag, name in _AS_IN_EVAL.items():
        if flag in flags:
            if getattr(study, name):
                raise MetaFunError(f"--{flag} and --{name} say the same on a run; give one")
            value = getattr(EvalConfig(**{flag: flags[flag]}), flag)
            changes[name] = (value,) if flag in ("shots", "ways") else value
    rest = {flag: value for flag, value in flags.items() if flag not in _AS_IN_EVAL}
    limit = ["max_minutes"] if study.max_minutes else []
    for flag in sorted(rest.keys() - {"data", "model_factory", "episode_fn"}) + limit:
        raise MetaFunError(f"--{flag} is for training: add --counts or --seeds, or remove it")
    return dataclasses.replace(study, **changes), rest


def _trained_run(study: IterationsConfig, flags: Flags) -> tuple[Models, list[EvalConfig]]:
    if not (folder(study) / RECORD).exists():
        raise MetaFunError(
            f"{study.workdir} is not a trained run; to train a sweep there, give --counts"
        )
    hooks = flags.get("model_factory"), flags.get("episode_fn")
    run = TrainedRun.open(study.workdir, "best", hooks[0])
    job = Job(run.record.config, *hooks)
    count = run.structure(jax.device_put(run.weights)).num_iters
    evaluations = [
        dataclasses.replace(each, data=flags.get("data"))
        for each in common_episodes(study, [job.config])
    ]
    passes = _passes(study, job, count, evaluations)
    scores = tuple(score(run, each, *hooks, history=True) for each in passes)
    return {count: [Outcome(job, run, scores)]}, evaluations


def _sweep(study: IterationsConfig, flags: Flags) -> tuple[Models, list[EvalConfig]]:
    shared = dict(flags)
    if not study.seeds:
        study = dataclasses.replace(study, seeds=(shared.pop("seed", 0),))
    if study.counts and "num_iters" in shared:
        say("--counts takes the place of --num_iters.")  # Flag files often hold one.
        del shared["num_iters"]

    def count_of(job: Job) -> int:
        return getattr(job.config.model, "num_iters", 0)

    probe = plan(study, {shared.get("model", "metafun"): {}}, shared).popitem()[1][0]
    evaluations = common_episodes(study, [probe.config])
    counts = sorted(study.counts if count_of(probe) else ()) or [count_of(probe)]
    _passes(study, probe, counts[-1], evaluations)  # Refuses a model that does not iterate.
    if (study.max_iters or MAX_CURVE) < counts[-1]:
        raise MetaFunError(f"the curve must reach the trained T, {counts[-1]}; raise --max_iters")
    jobs = plan(study, {f"T{count}": {"num_iters": count} for count in counts}, shared)
    done = run_entries(
        jobs,
        lambda j: _passes(study, j, count_of(j), evaluations),
        history=True,
        stop=Deadline(study.max_minutes),
    )
    return dict(zip(counts, done.values(), strict=True)), evaluations


def _passes(
    study: IterationsConfig, job: Job, count: int, evaluations: Sequence[EvalConfig]
) -> list[EvalConfig]:
    """`evaluations` along the whole curve, then each on validation episodes if there are any."""
    if not count:
        raise MetaFunError(f"--model={job.config.model_name} does not iterate, so it has no curve")
    last = study.max_iters or min(2 * count, MAX_CURVE)
    passes = [dataclasses.replace(each, num_iters=last) for each in evaluations]
    if job.config.data.train_on_val or study.split == "all":
        return passes
    # Validation may have fewer classes than the test asks for, so it keeps the ways of training.
    judged = {} if study.split == "val" else {"split": "val", "ways": None}
    return passes + [dataclasses.replace(each, **judged) for each in passes]  # type: ignore[arg-type]


def _at(seeds: Sequence[Outcome], index: int, metric: str, count: int) -> dict[int, np.ndarray]:
    return {seed: scores[metric][:, count] for seed, scores in by_seed(seeds, index).items()}


def _quality(models: Models, index: int, metric: str) -> pd.DataFrame:
    rows = []
    for trained, seeds in models.items():
        scored = [each.scores[index] for each in seeds if each.run]
        anytime = getattr(seeds[0].job.config.model, "anytime", False)
        tasks = scored[0].tasks if scored else None
        for count in range(scored[0].model[metric].shape[1]) if scored else [trained]:
            figure = over_seeds(_at(seeds, index, metric, count), tasks)
            rows.append(
                {
                    "trained_iters": trained,
                    "loss": "anytime" if anytime else "last-iteration",
                    "num_iters": count,
                    "metric": metric,
                    "score": figure.mean,
                    "score_ci95": figure.ci95,
                    "interval_over": figure.over,
                    "seeds": len(scored),
                    "diverged": len(seeds) - len(scored),
                }
            )
    return pd.DataFrame(rows)


def _verdict(
    models: Models, table: pd.DataFrame, shown: pd.Series, index: int
) -> tuple[str, pd.Series]:
    """Names the smallest of the `shown` T that is as good as their best, and marks its row."""
    example, none = finished(models)[0], shown & False
    if index >= len(example.scores):
        return "No T is recommended, as there are no validation episodes to judge on.", none
    metric, validation = table.metric[0], example.scores[index]
    candidates = {
        row.num_iters: _at(models[row.trained_iters], index, metric, row.num_iters)
        for row in table[shown].itertuples()
    }
    choice = smallest_as_good(candidates, metric, validation.tasks)
    if choice is None:
        return "No T is recommended, as no validation score is finite.", none
    verdict = (
        f"T = {choice[0]} is the smallest that is statistically as good as the best "
        f"(T = {choice[1]}) on validation episodes."
    )
    return verdict, shown & (table.num_iters == choice[0])


def _costs(outcome: Outcome, options: EvalConfig, table: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """The models of a sweep differ only in their weights, so one of them serves for all."""
    job = outcome.job
    evaluation = Evaluation(job.config.workdir, options, job.model_factory, job.episode_fn)
    episode = jax.tree.map(lambda array: array[0], first_episodes(evaluation.sampler, 1))
    counts = {int(t) for t in table.num_iters if t <= _COSTED or math.log2(t).is_integer()}
    counts |= {*map(int, table.trained_iters), int(table.num_iters.max())}
    costs = measure_costs(evaluation.run, episode, sorted(counts & set(table.num_iters)))
    device = jax.local_devices()[0].device_kind
    note = (
        f"Costs are for one task of {len(episode.x_context):,} context points and "
        f"{len(episode.x_target):,} targets, on {device}."
    )
    return costs.assign(device=device), note


def _shown(row: Mapping[str, Any]) -> dict[str, str]:
    failure = "not finite" if row["seeds"] else "diverged"
    return {
        "T": str(row["num_iters"]),
        "trained T": str(row["trained_iters"]),
        "loss": row["loss"],
        row["metric"]: with_interval(row["score"], row["score_ci95"]) or failure,
        "adapt (ms)": number(row["adapt_ms"], ",.3f"),
        "predict (ms)": number(row["predict_ms"], ",.3f"),
        "compile (s)": number(row["compile_seconds"], ".2f"),
        "MFLOPs": number((row["adapt_flops"] + row["predict_flops"]) / 1e6, ",.3f"),
        "peak (MiB)": number(row["peak_bytes"] / 2**20, ",.3f"),
        "seeds left out as diverged": str(row["diverged"] or ""),
    }
