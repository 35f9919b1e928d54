"""The authors' protocol: search on validation data, retrain the winner on both, test once."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from metafun_jax.config import Config, EvalConfig
from metafun_jax.config.options import as_text
from metafun_jax.config.studies import SearchConfig
from metafun_jax.config.training import JOB_OPTIONS
from metafun_jax.errors import MetaFunError
from metafun_jax.evaluation.seeds import common_metric
from metafun_jax.evaluation.summary import merit
from metafun_jax.files import check_output, head, local_path, write_text
from metafun_jax.studies import plan
from metafun_jax.studies.compare import HEADER, run_comparison, tabulate
from metafun_jax.studies.jobs import Runner, share
from metafun_jax.studies.plan import Flags
from metafun_jax.studies.report import Report, check_report, markdown, number
from metafun_jax.studies.space import Space, default_space, option_kinds, read_space
from metafun_jax.training.signals import Deadline

_DRAWN = "drawn.json"


class Trial(NamedTuple):
    drawn: dict[str, Any]  # What the sampler chose.
    flags: Flags  # All that it was trained with.
    scores: dict[str, np.ndarray]  # On validation episodes. Empty if it diverged.
    best_step: int = 0


@dataclasses.dataclass(frozen=True)
class SearchReport(Report):
    """A `Report` of the winner's test scores, with every trial and the options in best.flags."""

    trials: pd.DataFrame
    best: dict[str, Any]


def search(workdir: str | os.PathLike[str], **options: Any) -> SearchReport:
    """Searches, then writes trials.csv, best.flags, and the winner's search.md and search.csv.

    Args:
      workdir: holds each trial. The same call resumes, or joins as another worker.
      **options: the flags of `metafun search`, and any `model_factory` or `episode_fn`.

    Returns:
      A `SearchReport`.
    """
    study, flags = plan.separate(SearchConfig, options | {"workdir": workdir})
    stop = Deadline(study.max_minutes)
    plan.check_trains(study)
    root = plan.folder(study)
    inputs = plan.input_files(options)
    check_report(root, "trials", "trial,metric,val_score,best_step,", inputs)
    check_report(root, "search", HEADER, inputs)
    check_output(
        root / "best.flags", lambda path: re.match(r"# Trial \d+ of \d+", head(path)), inputs
    )
    config = plan.make_job(root, flags).config
    if config.data.train_on_val or study.split != "test":
        raise MetaFunError(
            "a search judges on val and reports on test; remove --train_on_val or --split"
        )
    if study.space:
        space = read_space(local_path(study.space, "space"), flags, config)
    else:
        space = default_space(flags, config)
    study = _with_fixed_sizes(study, config, space)
    searcher = _Searcher(study, flags, config, space, stop)
    _keep_space(root / "space.json", space)
    workdirs = [root / "trials" / str(index) for index in range(study.trials)]
    trials = list(share(workdirs, searcher.run, stop).values())

    table = _trial_table(trials, study.rank_by)
    winner = int(table.index[0])
    trial = trials[winner]
    # If the starting weights were never beaten, one step is the nearest that a run can come.
    steps = max(trial.best_step, 1)
    best = {"split_seed": 0, **trial.flags, "data": config.data.data}
    best |= {"steps": steps, "train_on_val": True}
    best = {name: value for name, value in best.items() if name not in ("seed", "patience")}
    written = {name: value for name, value in best.items() if name not in plan.HOOKS + JOB_OPTIONS}
    Report(table, markdown([_shown(row) for row in table.to_dict("records")])).write(root, "trials")
    write_text(root / "best.flags", _flag_file(written, f"Trial {winner} of {len(trials)}."))

    final = dataclasses.replace(study, workdir=str(root / "final"), rank_by=table.metric[winner])
    tested = tabulate(final, run_comparison(final, {f"trial{winner}-steps{steps}": best}, {}, stop))
    summary = (
        f"Trial {winner} won on validation episodes, of {len(trials)} of which "
        f"{table.diverged.sum()} diverged. Retrained on train + validation to step {steps:,}:"
    )
    report = SearchReport(tested.table, f"{summary}\n\n{tested.text}", table, written)
    report.write(root, "search")
    return report


class _Searcher:
    """Draws and runs trials. Each draw is kept with its run, so a search resumes from files."""

    def __init__(
        self,
        study: SearchConfig,
        flags: Flags,
        config: Config,
        space: Space,
        stop: Deadline | None = None,
    ):
        self.study, self.flags, self.config = study, flags, config
        self.optuna, self.runner = _optuna(), Runner(stop)
        self.known: list[Trial] = []
        kinds, made = option_kinds(config), self.optuna.distributions
        ranges = {int: made.IntDistribution, float: made.FloatDistribution}
        self.distributions = {
            name: made.CategoricalDistribution(each)
            if isinstance(each, list)
            else ranges[kinds[name]](**each)
            for name, each in space.items()
        }
        # Validation may have fewer classes than the test, so it keeps the ways of training.
        ways = config.data.ways if "ways" in space else None
        self.validation: list[EvalConfig] = [
            dataclasses.replace(
                each, split="val", episodes=config.training.eval_episodes, ways=ways
            )
            for each in plan.common_episodes(
                dataclasses.replace(study, eval_ways=study.eval_ways[:1]), [config]
            )
        ]

    def run(self, workdir: Path) -> Trial:
        path = workdir / _DRAWN
        if not path.exists():
            write_text(path, json.dumps(self._draw(int(workdir.name))))
        drawn = _read_json(path)
        flags = {name: value for name, value in self.flags.items() if name not in drawn} | drawn
        if flags.get("preset") == "paper" and "hidden_dim" in drawn:
            flags.setdefault("repr_dim", drawn["hidden_dim"])  # The authors keep R = H.
        flags = plan.applicable({}, flags)
        outcome = self.runner.finish(plan.make_job(workdir, flags), self.validation)
        trial = Trial(drawn, flags, {})
        if outcome.run:
            every = [each.model for each in outcome.scores]
            scores = {name: np.concatenate([s[name] for s in every]) for name in every[0]}
            trial = Trial(drawn, flags, scores, outcome.run.step)
        self.known.append(trial)
        return trial

    def _draw(self, index: int) -> dict[str, Any]:
        """The seed depends on the trial's number, not on which worker draws it or when."""
        optuna = self.optuna
        seed = int(np.random.SeedSequence([self.config.training.seed, index]).generate_state(1)[0])
        samplers = {"random": optuna.samplers.RandomSampler, "tpe": optuna.samplers.TPESampler}
        study = optuna.create_study(
            direction="maximize", sampler=samplers[self.study.sampler](seed=seed)
        )
        if self.study.sampler == "tpe" and any(trial.scores for trial in self.known):
            _, merits = _merits(self.known, self.study.rank_by)
            for trial, value in zip(self.known, merits, strict=True):
                seen = {"params": trial.drawn, "distributions": self.distributions, "value": value}
                study.add_trial(optuna.trial.create_trial(**seen))
        return study.ask(self.distributions).params


def _optuna() -> ModuleType:
    try:
        import optuna
    except ImportError:
        raise MetaFunError("a search needs its extra: pip install '.[search]'") from None
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return optuna


def _with_fixed_sizes(study: SearchConfig, config: Config, space: Space) -> SearchConfig:
    """If trials vary the sizes of training episodes, all are scored at those of the flags."""
    if space.keys().isdisjoint((*plan.SIZES, "max_points")):
        return study
    data = config.data
    return dataclasses.replace(
        study,
        eval_shots=study.eval_shots or (data.shots,),
        eval_ways=study.eval_ways or ((data.ways,) if "ways" in space else ()),
        eval_queries=study.eval_queries or (data.queries if "queries" in space else None),
    )


def _keep_space(path: Path, space: Space) -> None:
    """Keeps a copy that users can start their own from, and refuses to mix two spaces."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = (f"  {json.dumps(name)}: {json.dumps(each)}" for name, each in space.items())
        write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")
    elif _read_json(path) != space:
        raise MetaFunError(f"{path} is not this search's space; choose another --workdir")


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise MetaFunError(f"{path} is damaged ({error}); remove it") from None


def _merits(trials: list[Trial], wanted: str | None) -> tuple[str, list[float]]:
    """The metric, and each trial's merit in it. A trial with no finite score is the worst."""
    metric = common_metric(wanted, [trial.scores for trial in trials if trial.scores])
    means = (
        float(merit(metric, t.scores[metric]).mean()) if t.scores else math.nan for t in trials
    )
    return metric, [mean if math.isfinite(mean) else -math.inf for mean in means]


def _trial_table(trials: list[Trial], wanted: str | None) -> pd.DataFrame:
    """A row for each trial, the best first."""
    metric, merits = _merits(trials, wanted)
    if max(merits) == -math.inf:
        raise MetaFunError("no trial has a finite validation score; score nearer the trained sizes")
    rows = [
        {
            "trial": index,
            "metric": metric,
            "val_score": merit(metric, np.array(value)) if value > -math.inf else math.nan,
            "best_step": trial.best_step,
            "diverged": value == -math.inf,
            **{name: trial.flags.get(name) for name in trial.drawn},
        }
        for index, (trial, value) in enumerate(zip(trials, merits, strict=True))
    ]
    return pd.DataFrame(rows).iloc[np.argsort(np.negative(merits), kind="stable")]


def _shown(row: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: number(value, ".4g") if isinstance(value, float | None) else as_text(value)
        for name, value in row.items()
    }


def _flag_file(options: Flags, comment: str) -> str:
    lines = [f"--{name}={as_text(value)}" for name, value in options.items()]
    for line in lines:
        if line != line.strip() or len(line.splitlines()) > 1:
            raise MetaFunError(f"a flag file cannot hold {line!r}; rename that file or column")
    return "\n".join([f"# {comment}", *lines]) + "\n"
