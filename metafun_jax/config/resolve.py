"""From flat options, named as the flags are, to the resolved configuration of a run."""

import dataclasses
import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from metafun_jax.config import memory
from metafun_jax.config.data import DataConfig
from metafun_jax.config.metafun import ModelConfig
from metafun_jax.config.models import MODEL_OPTIONS, MODELS
from metafun_jax.config.options import Options, option, option_types, typed, why_idle
from metafun_jax.config.parsing import parse
from metafun_jax.config.presets import PRESETS
from metafun_jax.config.sources import SAMPLED, Task
from metafun_jax.config.training import TrainingConfig
from metafun_jax.errors import MetaFunError
from metafun_jax.files import any_path


@dataclasses.dataclass(frozen=True)
class RunConfig(Options):
    """The run."""

    workdir: str = option("", "Run directory. Run the same command again to resume.")
    model: str = option("metafun", f"One of {', '.join(MODELS)}.")
    preset: str = option("", "paper: the model and the optimiser exactly as published.")


TRAIN_OPTIONS: tuple[type[Options], ...] = (RunConfig, DataConfig, TrainingConfig, *MODEL_OPTIONS)


@dataclasses.dataclass(frozen=True)
class Config:
    """Every value that a run depends on. `configure` makes one."""

    workdir: Path
    model_name: str
    task: Task
    data: DataConfig
    training: TrainingConfig
    model: ModelConfig

    def options(self) -> dict[str, Any]:
        """The flat form, less the workdir."""
        groups = (self.data, self.training, self.model)
        return {"model": self.model_name} | {k: v for g in groups for k, v in vars(g).items()}

    @classmethod
    def from_options(cls, workdir: Path, task: Task, options: Mapping[str, Any]) -> "Config":
        name = options["model"]
        data, training = select(DataConfig, options), select(TrainingConfig, options)
        return cls(workdir, name, task, data, training, select(model_config(name, task), options))


def configure(**options: Any) -> Config:
    """The configuration that `metafun train` would use with these flags.

    Later wins: the defaults for the kind of data, the model's own, the preset, the file that
    `flagfile=` names, the other `options`. Besides what `--data` takes, `data` may be a pandas
    data frame, or a mapping of the arrays that an .npz file would hold.

    >>> configure(workdir="runs/gp", data="gp:rbf", num_iters=6).model.num_iters
    6
    """
    if (flagfile := options.pop("flagfile", None)) is not None:
        filed = parse(TRAIN_OPTIONS, [f"--flagfile={flagfile}"])
        options |= {name: value for name, value in filed.items() if options.get(name) is None}
    if "data" in options:
        options["data"] = memory.named(options["data"])
    run = select(RunConfig, options)
    if not run.workdir:
        raise MetaFunError("--workdir is required: the directory to keep the run in")
    data = select(DataConfig, options).absolute()
    task, source = data.task, data.source
    model = model_config(run.model, task)
    _check_names(options, model, f"--model={run.model} in {task}")

    defaults = dict(source.defaults[task]) | (SAMPLED if data.sampled else {})
    defaults |= model.defaults(source) | _preset(run, task)
    if "shots" in options or "queries" in options:
        defaults.pop("max_points", None)  # It belongs to the default episode sizes.
    if data.split_seed is None:
        defaults["split_seed"] = select(TrainingConfig, options).seed
    given = {name: value for name, value in options.items() if value is not None}
    given |= {"model": run.model, "data": data.data}

    any_path(given.get("init_from", ""), "init_from")
    workdir = any_path(run.workdir, "workdir")
    config = Config.from_options(workdir, task, defaults | given)
    _check_effect(config, given, defaults)
    return config


def select[Group: Options](group: type[Group], options: Mapping[str, Any]) -> Group:
    """The dataclass `group`, from those of `options` that it has.

    A preset or a stored run may hold options that its model ignores. These get their defaults.
    """
    values = typed(group, options)
    if issubclass(group, ModelConfig):
        values |= {f.name: f.default for f in dataclasses.fields(group) if why_idle(f, values)}
    return group(**values)


def model_config(name: str, task: Task) -> type[ModelConfig]:
    if name not in MODELS:
        raise MetaFunError(f"--model={name} is not one of {', '.join(MODELS)}")
    if task not in MODELS[name]:
        raise MetaFunError(f"--model={name} does not do {task}, which this data calls for")
    return MODELS[name][task].config


def _preset(run: RunConfig, task: Task) -> dict[str, Any]:
    if not run.preset:
        return {}
    if run.preset not in PRESETS:
        raise MetaFunError(f"--preset={run.preset} is not one of {', '.join(PRESETS)}")
    if run.model != "metafun":
        raise MetaFunError(f"--preset={run.preset} is for --model=metafun, not {run.model}")
    return PRESETS[run.preset][task]


def _check_names(options: Mapping[str, Any], model: type[ModelConfig], chosen: str) -> None:
    known = [name for group in TRAIN_OPTIONS for name in option_types(group)]
    groups = (RunConfig, DataConfig, TrainingConfig, model)
    for name in options:
        if name not in known:
            guesses = "".join(f"; try --{g}" for g in difflib.get_close_matches(name, known, 1))
            raise MetaFunError(f"--{name} is not an option{guesses}")
        if not any(name in option_types(group) for group in groups):
            raise MetaFunError(f"--{name} does not apply to {chosen}; remove it")


def idle_options(config: Config) -> dict[str, str]:
    """The options that have no effect in this run, each with the reason."""
    values = config.options() | {"task": config.task, "source": config.data.source.kind}
    fields = (
        f for g in (config.data, config.training, config.model) for f in dataclasses.fields(g)
    )
    return {field.name: reason for field in fields if (reason := why_idle(field, values))}


def _check_effect(config: Config, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Refuses an option that was moved from its default to no effect."""
    idle = idle_options(config)
    for group in map(type, (config.data, config.training, config.model)):
        unmoved = typed(group, defaults), typed(group, {})
        for name, value in typed(group, given).items():
            if name in idle and all(value != each[name] for each in unmoved):
                raise MetaFunError(f"--{name} {idle[name]}; remove it")
