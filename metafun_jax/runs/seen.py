"""seen.json: the tasks and classes that a run has met, so that no later test split holds them."""

import contextlib
import json
from pathlib import Path

from metafun_jax.config import Config
from metafun_jax.console import warn
from metafun_jax.data.sources import load_dataset
from metafun_jax.data.splits import Seen, merged
from metafun_jax.errors import MetaFunError
from metafun_jax.files import write_text
from metafun_jax.runs.directory import RECORD, SEEN, Record


def write(record: Record, own: Seen) -> None:
    """Stores what the run inherited and what its `own` data holds, unless that is done already."""
    config, inherited = record.config, record.spec.seen
    if not all((config.workdir / name).exists() for name in (RECORD, SEEN)):
        seen = merged(inherited or of_source(config), own)
        write_text(config.workdir / SEEN, json.dumps({"inherited": inherited, "seen": seen}))


def inherited(record: Record) -> Seen:
    """What earlier runs had met, as this run knew it when it split its own data."""
    return _read(record.config.workdir).get("inherited", {})


def recall(record: Record) -> Seen | None:
    """All that the run and its ancestors have met, or None if that cannot be known.

    A run of format 1 has no file, so its data is split again, if it is still as it was.
    """
    if stored := _read(record.config.workdir):
        return stored["seen"]
    if record.config.data.data.startswith("custom:"):
        return of_source(record.config)
    try:
        dataset = load_dataset(record.config.data, record.spec)
    except (MetaFunError, OSError):
        return None
    if dataset.fingerprint != record.fingerprint:
        return None
    return merged(of_source(record.config), dataset.memory.seen)


def of_source(config: Config) -> Seen:
    """What the run of `--init_from` has met."""
    if not (source := config.training.init_from):
        return {}
    with contextlib.suppress(MetaFunError):
        earlier = Record.read(source)
        if earlier.config.workdir != config.workdir and (seen := recall(earlier)) is not None:
            return seen
    warn(source, ["what it was trained on is not recorded, so the test split may hold some of it"])
    return {}


def _read(workdir: Path) -> dict[str, Seen]:
    try:
        return json.loads((workdir / SEEN).read_text(encoding="utf-8"))
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise MetaFunError(f"{workdir / SEEN} is damaged ({error}); restore it") from None
