"""From flat options, named as the flags are, to the resolved configuration of a run."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from metafun_jax.config import memory
from metafun_jax.config.data import DataConfig
from metafun_jax.config.metafun import ModelConfig
from metafun_jax.config.models import MODEL_OPTIONS, MODELS
from metafun_jax.config.options import Groups, Options, idle, option, option_types, select, settle
from metafun_jax.config.parsing import parse
from metafun_jax.config.presets import PRESETS
from metafun_jax.config.sources import SAMPLED, UNORDERED, Task
from metafun_jax.config.training import TrainingConfig
from metafun_jax.errors import MetaFunError
from metafun_jax.files import any_path


@dataclasses.dataclass(frozen=True)
class RunConfig(Options):
    """The run."""

    workdir: str = option("", "Run directory. Run the same command again to resume.")
    model: str = option("metafun", f"One of {', '.join(MODELS)}.")
    preset: str = option("", "paper: the model and the optimiser exactly as published.")


TRAIN_OPTIONS: Groups = (RunConfig, DataConfig, TrainingConfig, *MODEL_OPTIONS)


@dataclasses.dataclass(frozen=True)
class Config:
    """Every value that a run depends on. `configure` makes one, and `train` takes it.

    Attributes:
      workdir: the run's directory.
      model_name: the value of `--model`.
      task: "regression" or "classification".
      data, training, model: the other options, in their groups.
      defaults: the options that neither the user nor a preset chose, with the values they got.
    """

    workdir: Path
    model_name: str
    task: Task
    data: DataConfig
    training: TrainingConfig
    model: ModelConfig
    defaults: Mapping[str, Any] = dataclasses.field(compare=False, repr=False)

    def options(self) -> dict[str, Any]:
        """The value of each flag but `workdir`, by name, as `configure` takes them."""
        groups = (self.data, self.training, self.model)
        return {"model": self.model_name} | {k: v for g in groups for k, v in vars(g).items()}

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """The same with other values for some options that were left to their defaults."""
        options = {**self.options(), **defaults}
        return self.from_options(self.workdir, self.task, options, self.defaults)

    @classmethod
    def from_options(
        cls, workdir: Path, task: Task, options: Mapping[str, Any], defaulted: Iterable[str]
    ) -> "Config":
        """The inverse of `options`. It takes no default for one that is missing: a KeyError."""
        groups = _groups(options["model"], task)
        complete = {name: options[name] for group in groups for name in option_types(group)}
        values = settle(groups, given={}, inherited=complete, task=task)
        data, training, model = (select(group, values) for group in groups)
        defaults = {name: values[name] for name in defaulted if name in values}
        return cls(workdir, options["model"], task, data, training, model, defaults)


def configure(**options: Any) -> Config:
    """The configuration that `metafun train` would use with these flags.

    Later wins: the defaults for the source of data, the model's own, the preset, the file that
    `flagfile=` names, the other `options`.

    Args:
      **options: flags, by name, as Python values or as text. `workdir` is required. Besides what
        `--data` takes, `data` may be a pandas data frame, or a mapping of the arrays that an .npz
        file would hold.

    Returns:
      A `Config`, with its paths made absolute. Nothing is written, and no data is read.

    Raises:
      MetaFunError: for an option that is unknown, out of range, or of no effect in this run.

    >>> configure(workdir="runs/gp", data="gp:rbf", num_iters=6).training.steps
    30000
    """
    if (flagfile := options.pop("flagfile", None)) is not None:
        filed = parse(TRAIN_OPTIONS, [f"--flagfile={flagfile}"])
        options |= {name: value for name, value in filed.items() if options.get(name) is None}
    if "data" in options:
        options["data"] = memory.named(options["data"])
    if not (workdir := select(RunConfig, options).workdir):
        raise MetaFunError("--workdir is required: the directory to keep the run in")
    config = resolve(options)
    any_path(config.training.init_from, "init_from")  # Refuses a URL that is no bucket's.
    return dataclasses.replace(
        config, workdir=any_path(workdir, "workdir"), data=config.data.absolute()
    )


def resolve(options: Mapping[str, Any]) -> Config:
    """Fills in the defaults and checks the options. It asks no bucket, so `--help` can use it."""
    run, data = select(RunConfig, options), select(DataConfig, options)
    task, source = data.task, data.source
    groups = _groups(run.model, task)
    _check_names(options, (RunConfig, *groups), f"--model={run.model} in {task}")
    given = {name: value for name, value in options.items() if value is not None}
    given.setdefault("split_seed", select(TrainingConfig, given).seed)

    defaults = {**source.defaults[task], **(SAMPLED if data.sampled else {})}
    defaults |= UNORDERED if data.y_columns and not data.order_column else {}
    defaults |= model_config(run.model, task).defaults(source)
    if "shots" in given or "queries" in given:
        defaults.pop("max_points", None)  # It belongs to the default sizes of episodes.
    preset = _preset(run, task)

    values = settle(groups, given, defaults | preset, task=task, source=source.kind)
    defaulted = [name for name in values if name not in given and name not in preset]
    return Config.from_options(Path(run.workdir), task, values | {"model": run.model}, defaulted)


def idle_options(config: Config) -> dict[str, str]:
    """The options that have no effect in this run, each with the reason."""
    facts = {"task": config.task, "source": config.data.source.kind}
    return idle(_groups(config.model_name, config.task), config.options() | facts)


def _groups(model: str, task: Task) -> Sequence[type[Any]]:
    return DataConfig, TrainingConfig, model_config(model, task)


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


def _check_names(options: Mapping[str, Any], groups: Groups, chosen: str) -> None:
    known = [name for group in TRAIN_OPTIONS for name in option_types(group)]
    for name in options:
        if name not in known:
            guesses = "".join(f"; try --{g}" for g in difflib.get_close_matches(name, known, 1))
            raise MetaFunError(f"--{name} is not an option{guesses}")
        if not any(name in option_types(group) for group in groups):
            raise MetaFunError(f"--{name} does not apply to {chosen}; remove it")
