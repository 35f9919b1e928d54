"""Options of the studies: iterations, compare and search."""

import dataclasses
from typing import Literal

from metafun_jax.config.options import Options, Range, option

MAX_CURVE = 512  # Scoring holds the prediction after every iteration at once.


@dataclasses.dataclass(frozen=True)
class StudyConfig(Options):
    """The study, and how it scores each run."""

    workdir: str = option(
        "", "The study's directory. Run the same command again to resume, or to add a worker."
    )
    seeds: tuple[int, ...] = option((0, 1, 2), "The seeds to train with, as a list.", at_least=0)
    split: Literal["test", "val", "all"] = option(
        "test", "Which classes or tasks to report on; all is for --data that a run has not seen."
    )
    episodes: int = option(10_000, "Episodes to score.", at_least=2, below=1_000_001)
    eval_shots: tuple[Range, ...] = option(
        (), "Score at each of these, such as 1,5. Defaults to the shots of training."
    )
    eval_ways: tuple[int, ...] = option(
        (), "Score at each of these. Defaults to the ways of training.", at_least=2
    )
    eval_queries: Range | None = option(None, "Targets per class or task in scoring.", at_least=1)
    rank_by: Literal["brier", "accuracy", "log_loss", "log_likelihood", "mse"] | None = option(
        None, "The metric. Defaults to the first of these that every model has."
    )
    max_minutes: float = option(
        0.0,
        "Save and exit with code 75 once the study has run this long. 0 sets no limit.",
        at_least=0,
    )


@dataclasses.dataclass(frozen=True)
class IterationsConfig(StudyConfig):
    """The benchmark. With --counts or --seeds it trains a sweep, which takes training flags."""

    workdir: str = option("", "A trained run, or the directory of a sweep.")
    seeds: tuple[int, ...] = option((), "Sweep: train a model with each of these.", at_least=0)
    counts: tuple[int, ...] = option(
        (), "Sweep: train a model with each of these T.", at_least=1, below=MAX_CURVE + 1
    )
    max_iters: int | None = option(
        None, "Where the curve ends. Defaults to twice the trained T.", above=0, below=MAX_CURVE + 1
    )


@dataclasses.dataclass(frozen=True)
class CompareConfig(StudyConfig):
    """The comparison. Training flags apply to each entry that has them."""

    models: tuple[str, ...] = option(
        (),
        "The entries: names of models, or paths of flag files. Differences are from the first. "
        "Defaults to every model that does the task.",
    )


@dataclasses.dataclass(frozen=True)
class SearchConfig(StudyConfig):
    """The search. Training flags apply to every trial, and --seed also seeds the sampler."""

    seeds: tuple[int, ...] = option((0, 1, 2, 3, 4), "Seeds to retrain the winner.", at_least=0)
    trials: int = option(20, "Trials. Raise it to extend a search.", at_least=1, below=10_001)
    space: str = option(
        "",
        "A JSON file of the options to vary. Defaults to the authors' space with --preset=paper, "
        "and otherwise to one around the model's defaults.",
    )
    sampler: Literal["random", "tpe"] = option(
        "random", "The authors' random search, or optuna's TPE, which learns from earlier trials."
    )
