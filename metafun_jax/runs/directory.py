"""A run's record, config.json, and the names of the files beside it."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from metafun_jax.config import Config
from metafun_jax.config.options import as_text
from metafun_jax.config.resolve import idle_options
from metafun_jax.config.training import JOB_OPTIONS
from metafun_jax.console import say
from metafun_jax.data.dataset import Spec
from metafun_jax.errors import MetaFunError
from metafun_jax.files import any_path, check_output, head, write_text
from metafun_jax.runs.migrations import FORMAT_VERSION, migrate

RECORD = "config.json"
SEEN = "seen.json"
CHECKPOINTS = "checkpoints"
METRICS = "metrics.jsonl"
TENSORBOARD = "tensorboard"
LEARNING_CURVE = "learning_curve.png"
FIT = "fit.png"

# These may differ when a run resumes.
_FREE_OPTIONS = {"steps", "checkpoint_every", "eval_every", "patience", *JOB_OPTIONS}
_FREE_OPTIONS |= {"remat", "unfamiliar"}
_PATHS = {"data", "init_from"}  # These may move. The data is known by its fingerprint instead.
_OF_THE_WEIGHTS = {"start", "learn_prior", "loss", "num_iters"}  # --init_from keeps such defaults.


@dataclasses.dataclass(frozen=True)
class Record:
    """All that a run needs, besides a checkpoint, to resume or to predict."""

    config: Config
    spec: Spec
    fingerprint: str
    custom_model: bool  # Whether a model factory built the model.

    @classmethod
    def read(cls, workdir: str | os.PathLike[str]) -> "Record":
        path = any_path(workdir, "workdir") / RECORD
        if not path.is_file():
            raise MetaFunError(f"{workdir} is not a run directory: it has no {RECORD}")
        try:
            stored = json.loads(path.read_text(encoding="utf-8"))
            if stored["format_version"] > FORMAT_VERSION:
                raise MetaFunError(
                    f"{workdir} has format version {stored['format_version']}, and this release "
                    f"reads up to {FORMAT_VERSION}; upgrade metafun-jax"
                )
            migrate(stored)
            spec, options = Spec.from_json(stored["spec"]), stored["options"]
            config = Config.from_options(path.parent, spec.task, options, stored["defaulted"])
            return cls(config, spec, stored["fingerprint"], stored["custom_model"])
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise MetaFunError(f"{path} is damaged or not a run's record: {error!r}") from None

    def write(self) -> None:
        stored = {
            "format_version": FORMAT_VERSION,
            "options": self.config.options(),
            "defaulted": _defaulted(self.config),
            "spec": self.spec.to_json(),
            "fingerprint": self.fingerprint,
            "custom_model": self.custom_model,
        }
        write_text(self.config.workdir / RECORD, json.dumps(stored, indent=1) + "\n")

    def check_resumes(self, config: Config, custom_model: bool) -> None:
        """Refuses a configuration that would make this run into another."""
        old, new = self.config.options(), config.options()
        # Only the user may change a free option. A new default must not.
        free = _FREE_OPTIONS - _outdated(self.config, config).keys()
        ignored = free | _PATHS | idle_options(config).keys()
        changes = [
            f"--{name}={as_text(old[name])} (now {as_text(new[name])})"
            for name in old
            if name in new and name not in ignored and old[name] != new[name]
        ]
        if self.config.task != config.task:
            changes = [f"--data={old['data']} (now {new['data']})"]
        if bool(old["init_from"]) != bool(new["init_from"]):
            changes.append(f"--init_from={old['init_from']} (now {new['init_from'] or 'none'})")
        if self.custom_model != custom_model:
            changes.append("a model_factory" if self.custom_model else "no model_factory")
        if changes:
            raise MetaFunError(
                f"{config.workdir} holds a run with {', '.join(changes)}; to resume it, give it "
                "what it had, or else choose another --workdir"
            )


def existing_record(workdir: Path) -> Record | None:
    """The run in `workdir`, or None if a new one can start there without overwriting anything."""
    if (workdir / RECORD).exists():
        return Record.read(workdir)
    try:
        check_output(workdir / SEEN, lambda path: head(path).startswith('{"inherited": '))
        for name in (CHECKPOINTS, METRICS, TENSORBOARD, LEARNING_CURVE, FIT):
            check_output(workdir / name)
    except MetaFunError as error:
        raise MetaFunError(f"{error} (choose another --workdir)") from None
    return None


def with_first_defaults(config: Config) -> Config:
    """`config`, with the defaults that its run, or else its weights, began with."""
    if record := existing_record(config.workdir):
        kept = _outdated(record.config, config)
    elif source := config.training.init_from:
        outdated = _outdated(Record.read(source).config, config)
        kept = {name: outdated[name] for name in outdated if name in _OF_THE_WEIGHTS}
    else:
        return config
    if not kept:
        return config
    flags = " ".join(f"--{name}={as_text(value)}" for name, value in kept.items())
    say(f"The run keeps the defaults that it began with: {flags}")
    return config.with_defaults(kept)


def _outdated(stored: Config, config: Config) -> dict[str, Any]:
    """The stored values of the options that both left to a default, and that differ even so."""
    if (stored.model_name, stored.task) != (config.model_name, config.task):
        return {}
    old, new = stored.defaults, config.defaults
    return {name: old[name] for name in _defaulted(config) if old.get(name, new[name]) != new[name]}


def _defaulted(config: Config) -> list[str]:
    """It compares values, as `dataclasses.replace` may have changed one since `configure`."""
    options = config.options()
    return [name for name, default in config.defaults.items() if options[name] == default]
