"""The paper's study: python experiments/paper_study.py COMMAND --workdir=DIR [--flag=value ...]

  sinusoid    MetaFun's and MAML's curves after each iteration, with the context on one side
  ablations   attention, deep kernel, SE kernel, gradient update, no decoder, T = 1; needs --data
  context     GP log-likelihood against the size of the context, for CNP, ANP and MetaFun
  tables      the three tables of accuracy; needs --embeddings, the folder of LEO's embeddings

Each takes training flags, such as --steps, and resumes. `sinusoid` and `context` use the runs of a
`metafun compare` --workdir as they are. COMMAND --help lists the flags.
"""

import dataclasses
import itertools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from metafun_jax.cli import flags, runtime

if __name__ == "__main__":
    runtime.prepare()  # Before the imports below start JAX.

from sinusoid_figure import plot_sinusoid

from metafun_jax.cli.compare import read_entries
from metafun_jax.cli.main import plain_errors
from metafun_jax.config.options import Options, option, select
from metafun_jax.config.resolve import TRAIN_OPTIONS
from metafun_jax.config.studies import CompareConfig, SearchConfig, StudyConfig
from metafun_jax.console import say
from metafun_jax.errors import MetaFunError
from metafun_jax.files import local_path
from metafun_jax.plots.studies import plot_context_sizes
from metafun_jax.predictor import load
from metafun_jax.runs.directory import existing_record
from metafun_jax.studies import plan
from metafun_jax.studies.compare import HEADER, compare, run_comparison, tabulate
from metafun_jax.studies.jobs import run_entries
from metafun_jax.studies.report import Report, check_report, markdown, with_interval
from metafun_jax.studies.search import search
from metafun_jax.training.signals import Deadline

HERE = Path(__file__).parent
Flags = dict[str, Any]

ABLATIONS = (
    "attention",
    "deep_kernel",
    "se_kernel",
    "gradient_update",
    "no_decoder",
    "one_iteration",
)

TABLES = ("miniImageNet/center", "miniImageNet/multiview", "tieredImageNet/center")
METHODS = {
    "leo": {"model": "leo"},
    "metaoptnet": {"model": "metaoptnet"},
    "deep_kernel": {"pooling": "deep_kernel"},
    "attention": {"pooling": "attention"},
}
# 5-way accuracy in percent at 1 and 5 shots, in each of TABLES, as Xu et al. (2020) print it.
PUBLISHED = {
    "leo": ((61.76, 77.59), (63.97, 79.49), (66.33, 81.44)),
    "metaoptnet": ((None, None), (64.09, 80.00), (65.81, 81.75)),
    "deep_kernel": ((61.16, 78.20), (63.39, 80.81), (67.27, 83.28)),
    "attention": ((62.12, 77.78), (64.13, 80.82), (67.72, 82.81)),
}
RECIPES = {
    ("tieredImageNet/center", "attention", "1"): "tiered_1shot_attention",
    ("tieredImageNet/center", "deep_kernel", "5"): "tiered_5shot_kernel",
}
SHOTS = ("1", "5")


@dataclasses.dataclass(frozen=True)
class Figure(Options):
    """The task in the figure: y = amplitude sin(x - phase)."""

    amplitude: float = option(3.0, "Training draws it from 0.1 to 5.", above=0)
    phase: float = option(1.0, "Training draws it from 0 to pi.")
    context_x: tuple[float, ...] = option((0.6, 1.5, 2.6, 3.5, 4.6), "Where the context lies.")


@dataclasses.dataclass(frozen=True)
class Tables(Options):
    """Which cells to fill."""

    embeddings: str = option("", "The unpacked archive: it holds miniImageNet and tieredImageNet.")
    tables: tuple[str, ...] = option(TABLES, "The tables.")
    methods: tuple[str, ...] = option(tuple(METHODS), "Their rows. The last two are MetaFun.")
    columns: tuple[str, ...] = option(SHOTS, "Their columns: the shots.")


def sinusoid(options: Flags) -> None:
    task = _take(Figure, options)
    study, entries, shared = _reusing(options, "sinusoid", {"models": "metafun,maml"})
    # The figure is of one run for each model, and needs no scores.
    jobs = plan.plan(dataclasses.replace(study, seeds=study.seeds[:1]), entries, shared)
    if any(job.config.data.source.name != "sinusoid" for (job,) in jobs.values()):
        raise MetaFunError(f"the figure is of --data=sinusoid, unlike the runs of {study.workdir}")
    x, grid = np.array(task.context_x), np.linspace(-5, 5, 400)
    y, truth = (task.amplitude * np.sin(points - task.phase) for points in (x, grid))
    curves = {}
    outcomes = run_entries(jobs, lambda _: (), stop=Deadline(study.max_minutes))
    for name, (outcome,) in outcomes.items():
        if outcome.run is None:
            raise MetaFunError(f"{name} diverged; lower --learning_rate, in another --workdir")
        model = load(outcome.job.config.workdir).model
        mean = model(x[:, None], y[:, None], grid[:, None], history=True).mean
        curves[{"metafun": "MetaFun", "maml": "MAML"}.get(name, name)] = np.asarray(mean[..., 0])
    plot_sinusoid(grid, truth, (x, y), curves, figure := plan.folder(study) / "sinusoid.png")
    say(f"Wrote {figure}.")


def ablations(options: Flags) -> None:
    flags.require(options, "data")
    files = options.pop("models", [str(HERE / f"ablations/{name}.flags") for name in ABLATIONS])
    entries = read_entries(CompareConfig(models=files).models)
    common = _flag_file("ablations/common") | {"data": options["data"]}
    entries = {name: plan.applicable({}, common | own) for name, own in entries.items()}
    print(compare(models=entries, **options).text)


def context(options: Flags) -> None:
    sizes = {"eval_shots": "3,5,10,20,40,80,160", "eval_queries": 20, "episodes": 2000}
    study, entries, shared = _reusing(options, "gp:rbf", {"models": "metafun,anp,cnp"} | sizes)
    if any(shots.low != shots.high for shots in study.eval_shots):
        raise MetaFunError("--eval_shots must be single sizes here, such as 5,10,20")
    check_report(plan.folder(study), "context", HEADER, plan.input_files(shared), figure=True)
    outcomes = run_comparison(study, entries, shared)
    report = tabulate(study, outcomes)
    report.write(plan.folder(study), "context")
    trained = min(seeds[0].job.config.data.shots.high for seeds in outcomes.values())
    plot_context_sizes(report.table, trained, plan.folder(study) / "context.png")
    print(report.text)


def tables(options: Flags) -> None:
    flags.require(options, "embeddings")
    chosen = _take(Tables, options)
    for name, known in (("tables", TABLES), ("methods", METHODS), ("columns", SHOTS)):
        if not getattr(chosen, name) or set(getattr(chosen, name)) - set(known):
            raise MetaFunError(f"--{name} takes one or more of {', '.join(known)}")
    for name in options.keys() & {"data", "model", "pooling", "shots", "eval_shots", "eval_ways"}:
        raise MetaFunError(f"each cell sets its own --{name}; remove it")
    embeddings = local_path(chosen.embeddings, "embeddings")
    for table in chosen.tables:
        if not (embeddings / table).is_dir():
            raise MetaFunError(f"{embeddings / table} does not exist; leave it out of --tables")
    workdir = local_path(options["workdir"], "workdir")
    check_report(workdir, "tables", "table,method,shots,accuracy,", ())
    cells = itertools.product(chosen.tables, chosen.methods, chosen.columns)
    rows = [_cell(embeddings, *cell, options) for cell in cells]
    sections = [
        f"{table}: accuracy in percent\n\n"
        + markdown([_shown(row) for row in rows if row["table"] == table])
        for table in chosen.tables
    ]
    note = "Published figures are from the paper. MetaOptNet's come from a backbone of its own."
    report = Report(pd.DataFrame(rows), "\n\n".join([*sections, note]))
    report.write(workdir, "tables")
    print(report.text)


def _cell(embeddings: Path, table: str, method: str, shots: str, options: Flags) -> Flags:
    """The authors' recipe on train + validation if there is one, and otherwise their search."""
    workdir = Path(options["workdir"], table, f"{method}_{shots}shot")
    cell = {"data": f"leo:{embeddings / table}", "shots": shots, **METHODS[method]}
    study, extra = plan.separate(SearchConfig, options | {"workdir": workdir})
    if recipe := RECIPES.get((table, method, shots)):
        own = _flag_file(f"paper/{recipe}") | cell | {"train_on_val": True}
        extra.pop("seed", None)  # It seeds searches.
        outcomes = run_comparison(study, {recipe: own}, plan.applicable(own, extra))
        result = tabulate(study, outcomes).table
    else:
        fixed = _flag_file("paper/search")
        own = ({"queries": fixed["queries"]} if "model" in cell else fixed) | cell
        result = search(**vars(study) | own | plan.applicable(own, extra)).table
    row, published = result.iloc[0], PUBLISHED[method][TABLES.index(table)][SHOTS.index(shots)]
    return {
        "table": table,
        "method": method,
        "shots": shots,
        "accuracy": row.score,
        "accuracy_ci95": row.score_ci95,
        "interval_over": row.interval_over,
        "settings": "published recipe" if recipe else f"search (--trials={study.trials})",
        "published_percent": published,
    }


def _shown(row: Flags) -> dict[str, str]:
    return {
        "method": row["method"],
        "shots": row["shots"],
        "measured": with_interval(100 * row["accuracy"], 100 * row["accuracy_ci95"]),
        "95% interval over": row["interval_over"],
        "settings": row["settings"],
        "published": "" if row["published_percent"] is None else f"{row['published_percent']:.2f}",
    }


def _reusing(
    options: Flags, data: str, defaults: Flags
) -> tuple[StudyConfig, dict[str, Flags], Flags]:
    """A comparison whose entries keep the flags and the seeds of any runs that they have."""
    study, shared = plan.separate(CompareConfig, defaults | options)
    entries, seeds = read_entries(study.models), set()
    for name, own in entries.items():
        records = map(existing_record, sorted((plan.folder(study) / name).glob("seed*")))
        configs = [record.config for record in records if record]
        entries[name] = configs[0].options() if configs else {"data": data} | own
        seeds |= {config.training.seed for config in configs}
    if seeds and "seeds" not in options:
        study = dataclasses.replace(study, seeds=tuple(sorted(seeds)))
    return study, entries, shared


def _take[Group: Options](group: type[Group], options: Flags) -> Group:
    """Moves the flags of `group` out of `options`."""
    taken = select(group, options)
    for name in vars(taken):
        options.pop(name, None)
    return taken


def _flag_file(name: str) -> Flags:
    return flags.parse(TRAIN_OPTIONS, [f"--flagfile={HERE / name}.flags"])


COMMANDS: dict[str, tuple[Callable[[Flags], None], flags.Groups]] = {
    "sinusoid": (sinusoid, (Figure, CompareConfig)),
    "ablations": (ablations, (CompareConfig,)),
    "context": (context, (CompareConfig,)),
    "tables": (tables, (Tables, SearchConfig)),
}


def main(arguments: Sequence[str]) -> None:
    name, *rest = arguments or ["--help"]
    with plain_errors():
        if name in ("--help", "-h"):
            return print(__doc__)
        if name not in COMMANDS:
            raise MetaFunError(f"{name!r} is not a command; choose from {', '.join(COMMANDS)}")
        command, groups = COMMANDS[name]
        if "--help" in rest:
            return print(__doc__, flags.describe(groups))
        options = flags.parse((*groups, *TRAIN_OPTIONS), rest)
        flags.require(options, "workdir")
        command(options)


if __name__ == "__main__":
    main(sys.argv[1:])
