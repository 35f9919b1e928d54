"""Orbax checkpoints: checkpoints/<step>/ holds the initial, best and latest weights of that moment.

Saving them together keeps them consistent whenever the process dies. The newest two are kept.
"""

import dataclasses
import json
import os
import shutil
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp

from metafun_jax.console import say
from metafun_jax.errors import MetaFunError
from metafun_jax.files import write_text
from metafun_jax.runs.directory import CHECKPOINTS

Arrays = dict[str, np.ndarray]
ITEMS = ("initial", "best", "latest", "state")  # The state is all that training needs to go on.

_KEPT = 2
_PROGRESS = "progress.json"
_SCRATCH = "scratch"  # Checkpoints pass through here on their way in and out.


@dataclasses.dataclass
class Progress:
    """Where training stands."""

    steps: int  # The step at which the schedule ends...
    cycle_start: int = 0  # ...and the one at which it began. Extending a run starts a new cycle.
    step: int = 0
    best_step: int = 0
    best_score: float | None = None
    stale: int = 0  # Validations since the best.
    seconds: float = 0.0
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # Of metrics.jsonl.


def save(workdir: Path, items: Mapping[str, Arrays], progress: Progress) -> None:
    """Writes a checkpoint, which appears whole or not at all. Every process calls this."""
    root = workdir / CHECKPOINTS
    draft, final = root / _SCRATCH / "new", root / str(progress.step)
    if jax.process_index() > 0:  # The first writes, but Orbax waits for all of them.
        ocp.save_checkpointables(draft, dict(items))
        return
    shutil.rmtree(draft.parent, ignore_errors=True)
    try:
        draft.parent.mkdir(parents=True)
        ocp.save_checkpointables(draft, dict(items))
        stored = {"progress": vars(progress), "checksums": _checksums(items)}
        write_text(draft / _PROGRESS, json.dumps(stored | {"checksum": _checksum_of(stored)}))
        # Later steps are here only if they were damaged. Renaming is atomic; deleting is not.
        earlier = [step for step in saved_steps(workdir) if step < progress.step]
        for step in set(saved_steps(workdir)) - set(earlier):
            os.rename(root / str(step), draft.with_name(str(step)))
        os.rename(draft, final)
        for step in earlier[_KEPT - 1 :]:
            os.rename(root / str(step), draft.with_name(str(step)))
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        raise MetaFunError(
            f"cannot write a checkpoint in {root}: {_gist(error)}. Earlier ones are whole; make "
            "room or allow writing, then run the same command again"
        ) from error
    finally:
        shutil.rmtree(draft.parent, ignore_errors=True)


def restore(
    workdir: Path, names: Sequence[str] = ITEMS
) -> tuple[dict[str, Arrays], Progress] | None:
    """The named items of the newest checkpoint that is whole, or None if none was ever saved."""
    failed: set[int] = set()
    # List again after each failure: a running trainer may have replaced what was listed.
    while untried := [step for step in saved_steps(workdir) if step not in failed]:
        path = workdir / CHECKPOINTS / str(untried[0])
        try:
            return _read(path, names)
        except Exception as error:  # Damage surfaces as many types, from several libraries.
            failed.add(untried[0])
            if path.exists():
                say(f"Checkpoint {path} is damaged ({_gist(error)}); trying the one before.")
    if failed:
        raise MetaFunError(f"every checkpoint in {workdir} is damaged; restore them from a copy")
    return None


def saved_steps(workdir: Path) -> list[int]:
    """Newest first."""
    names = (path.name for path in (workdir / CHECKPOINTS).glob("*"))
    return sorted((int(name) for name in names if name.isdigit()), reverse=True)


def _read(path: Path, names: Sequence[str]) -> tuple[dict[str, Arrays], Progress]:
    stored = json.loads((path / _PROGRESS).read_text(encoding="utf-8"))
    if stored.pop("checksum") != _checksum_of(stored):
        raise ValueError(f"{_PROGRESS} fails its checksum")
    with _alone():
        items = ocp.load_checkpointables(path, dict.fromkeys(names))
    if _checksums(items) != {name: stored["checksums"][name] for name in names}:
        raise ValueError("its arrays fail their checksum")
    return items, Progress(**stored["progress"])


def _alone() -> ocp.Context:
    """Every process holds all the weights, so each reads them without waiting for others."""
    context = ocp.Context()
    context.multiprocessing.primary_host = jax.process_index()
    context.multiprocessing.active_processes = {jax.process_index()}
    context.multiprocessing.barrier_sync_key_prefix = f"process{jax.process_index()}"
    return context


def _checksums(items: Mapping[str, Arrays]) -> dict[str, dict[str, int]]:
    return {
        item: {name: zlib.crc32(array.tobytes()) for name, array in arrays.items()}
        for item, arrays in items.items()
    }


def _checksum_of(stored: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(stored).encode())


def _gist(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(" [")[0][:300] or type(error).__name__
