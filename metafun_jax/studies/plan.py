"""From a study's options to its jobs, and to the episodes on which all of them are scored."""

import dataclasses
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from metafun_jax.config import (
    Config,
    DataConfig,
    EvalConfig,
    ModelConfig,
    TrainingConfig,
    configure,
    memory,
)
from metafun_jax.config.models import MODEL_OPTIONS
from metafun_jax.config.options import as_text, option_types, select
from metafun_jax.config.resolve import RunConfig, idle_options, model_config
from metafun_jax.config.studies import StudyConfig
from metafun_jax.console import say, some
from metafun_jax.errors import MetaFunError
from metafun_jax.files import local_path
from metafun_jax.runs.directory import RECORD
from metafun_jax.studies.jobs import Job

Flags = Mapping[str, Any]  # Training options, and perhaps a model_factory and an episode_fn.

SIZES = ("ways", "shots", "queries")
# Data options that may differ between entries. Any other would change what the test set is.
FREE_DATA_OPTIONS = (*SIZES, "max_points", "standardize", "train_on_val", "image_size")
HOOKS = ("model_factory", "episode_fn")


def separate[Study: StudyConfig](kind: type[Study], options: Flags) -> tuple[Study, dict[str, Any]]:
    """The study's own options, and the rest."""
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(memory.named(given.get("data")), memory.InMemory):
        raise MetaFunError("a study's runs read their data again, so save it and pass the file")
    study = select(kind, given)
    if not study.workdir:
        raise MetaFunError("--workdir is required: the directory to keep the study in")
    for name, values in vars(study).items():
        if type(values) is tuple and len(set(values)) < len(values):
            raise MetaFunError(f"--{name}={as_text(values)} has a repeat; give each once")
    return study, {name: value for name, value in given.items() if name not in vars(study)}


def folder(study: StudyConfig) -> Path:
    return local_path(study.workdir, "workdir").resolve()


def input_files(*flags: Flags) -> list[str]:
    """The files that these flags name."""
    given = (each.get(name) for each in flags for name in ("data", "space"))
    return [os.path.expanduser(path) for path in given if path]


def check_trains(study: StudyConfig) -> None:
    """Refuses what makes no sense in a study that trains its own runs."""
    if (folder(study) / RECORD).exists():
        raise MetaFunError(f"{study.workdir} holds one run; give the study a --workdir of its own")
    if study.split == "all":
        raise MetaFunError("--split=all would score the training data; choose test or val")
    if not study.seeds:
        raise MetaFunError("--seeds is empty; give a list, such as 0,1,2")


def make_job(workdir: Path, flags: Flags) -> Job:
    options = {name: value for name, value in flags.items() if name not in HOOKS}
    # Left alone, the split would follow the seed, and each seed would have its own test set.
    config = configure(**{"split_seed": 0} | options | {"workdir": workdir})
    return Job(config, *(flags.get(name) for name in HOOKS))


def plan(study: StudyConfig, entries: Mapping[str, Flags], shared: Flags) -> dict[str, list[Job]]:
    """A job for each entry and seed, in NAME/seedN. `shared` overrides each entry's own flags."""
    check_trains(study)
    if "seed" in shared:
        raise MetaFunError(f"a study takes a list of seeds: use --seeds={shared['seed']}")
    if bad := [name for name in entries if name in ("", "..") or Path(name).name != name]:
        raise MetaFunError(f"{some(bad)} cannot name a folder; rename the entry")
    taken = {name: applicable(own, shared) for name, own in entries.items()}
    for flag in shared:
        without = [name for name in entries if flag not in taken[name]]
        if len(without) == len(entries):
            raise MetaFunError(f"--{flag} applies to none of {some(entries)}; remove it")
        if without:
            say(f"--{flag} does not apply to {some(without)}, and is left out there.")
    return {
        name: [
            make_job(folder(study) / name / f"seed{seed}", {**own, **taken[name], "seed": seed})
            for seed in study.seeds
        ]
        for name, own in entries.items()
    }


def applicable(own: Flags, extra: Flags) -> dict[str, Any]:
    """`extra`, less what belongs to other models or has no effect in this one."""
    both = {**own, **extra}
    name = select(RunConfig, both).model
    model = model_config(name, select(DataConfig, both).task)
    every = {flag for config in MODEL_OPTIONS for flag in option_types(config)}
    foreign = every - set(option_types(model))
    if name != "metafun":
        foreign.add("preset")
    kept = {flag: value for flag, value in extra.items() if flag not in foreign}

    sure = {flag: value for flag, value in kept.items() if not conditions(model, flag)}
    idle = idle_options(make_job(Path(), {**own, **sure}).config)
    return {flag: value for flag, value in kept.items() if flag in sure or flag not in idle}


def conditions(model: type[ModelConfig], flag: str) -> list[str]:
    """The options that decide whether an option of the model or of training has an effect."""
    fields = (field for group in (model, TrainingConfig) for field in dataclasses.fields(group))
    return [name for f in fields if f.name == flag for each in f.metadata["needs"] for name in each]


def common_episodes(study: StudyConfig, configs: Sequence[Config]) -> list[EvalConfig]:
    """An evaluation for each of the ways and shots asked for, the same for all of `configs`.

    Where they were trained on episodes of different sizes, all are scored at the first's.
    """
    first = configs[0].data
    differing = {
        name: getattr(config.data, name)
        for config in configs
        for name in option_types(DataConfig)
        if getattr(config.data, name) != getattr(first, name)
    }
    for name in differing.keys() - FREE_DATA_OPTIONS:
        raise MetaFunError(
            f"the entries differ in --{name} ({as_text(getattr(first, name))} and "
            f"{as_text(differing[name])}), so they share no episodes; give --{name} to the study"
        )
    if study.eval_ways and configs[0].task == "regression":
        raise MetaFunError("--eval_ways has no effect in regression; remove it")
    if any(shots.low < 1 for shots in study.eval_shots):
        raise MetaFunError(f"--eval_shots={as_text(study.eval_shots)} must be at least 1")
    for_classes = study.rank_by in ("accuracy", "log_loss", "brier")
    if study.rank_by and for_classes != (configs[0].task == "classification"):
        raise MetaFunError(f"--rank_by={study.rank_by} is not one of {configs[0].task}; remove it")
    sizes = {name: getattr(first, name) for name in SIZES if name in differing}
    if "max_points" in differing:
        sizes["shots"] = first.shots  # An evaluation that names a size ignores --max_points.
    if first.scores_all_rows:
        sizes.pop("queries", None)  # A table's tasks are scored on all their other rows.
    return [
        EvalConfig(
            split=study.split,
            episodes=study.episodes,
            ways=ways,
            shots=shots,
            queries=study.eval_queries or sizes.get("queries"),
        )
        for ways, shots in itertools.product(
            study.eval_ways or [sizes.get("ways")], study.eval_shots or [sizes.get("shots")]
        )
    ]
