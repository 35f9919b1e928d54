"""A run's record, config.json, and the names of the files beside it."""

import dataclasses
import json
import os
from pathlib import Path

from metafun_jax.config import Config
from metafun_jax.config.options import as_text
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

# These may differ when a run resumes. The data may move, as its fingerprint is compared instead.
_FREE_OPTIONS = (
    "steps",
    "checkpoint_every",
    "eval_every",
    "log_every",
    "max_minutes",
    "profile",
    "patience",
    "remat",
    "data",
    "init_from",
)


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
            spec = Spec.from_json(stored["spec"])
            config = Config.from_options(path.parent, spec.task, stored["options"])
            return cls(config, spec, stored["fingerprint"], stored["custom_model"])
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise MetaFunError(f"{path} is damaged or not a run's record: {error!r}") from None

    def write(self) -> None:
        stored = {
            "format_version": FORMAT_VERSION,
            "options": self.config.options(),
            "spec": self.spec.to_json(),
            "fingerprint": self.fingerprint,
            "custom_model": self.custom_model,
        }
        write_text(self.config.workdir / RECORD, json.dumps(stored, indent=1) + "\n")

    def check_resumes(self, config: Config, custom_model: bool) -> None:
        """Refuses a configuration that would make this run into another."""
        old, new = self.config.options(), config.options()
        changes = [
            f"--{name}={as_text(old[name])} (now {as_text(new[name])})"
            for name in old
            if name in new and name not in _FREE_OPTIONS and old[name] != new[name]
        ]
        if self.config.task != config.task:
            changes = [f"--data={old['data']} (now {new['data']})"]
        if bool(old["init_from"]) != bool(new["init_from"]):
            changes.append(f"--init_from={old['init_from']} (now {new['init_from'] or 'none'})")
        if self.custom_model != custom_model:
            changes.append("a model_factory" if self.custom_model else "no model_factory")
        if changes:
            raise MetaFunError(
                f"{config.workdir} holds a run with {', '.join(changes)}; repeat its flags to "
                "resume it, or choose another --workdir"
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
