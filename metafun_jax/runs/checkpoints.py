"""Orbax checkpoints: checkpoints/<step>/ holds the initial, best and latest weights of that moment.

Saving them together keeps them consistent whenever the process dies. The newest two are kept.
"""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
from jax.experimental import multihost_utils

from metafun_jax.console import say
from metafun_jax.errors import MetaFunError
from metafun_jax.files import write_text
from metafun_jax.runs.directory import CHECKPOINTS

Arrays = dict[str, np.ndarray]
ITEMS = ("initial", "best", "latest", "state")  # The state is all that training needs to go on.

_KEPT = 2
_PROGRESS = "progress.json"
_SCRATCH = "scratch"  # Checkpoints pass through here on their way in and out.
# Orbax takes some of these for a pattern. TensorStore takes the rest amiss, or not at all.
_MISREAD = re.compile(r"[\[*?\\\ud800-\udfff]|\.__lock/")
_TENSORSTORE_DAMAGE = ("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE")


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


class _BadChecksum(ValueError):
    pass


def check_path(workdir: Path) -> None:
    """Hosts save together under one name, so they cannot go through an `_alias`."""
    if jax.process_count() > 1 and (found := _MISREAD.search(f"{workdir}/")):
        raise MetaFunError(
            f"several hosts cannot save under {workdir}, as it has {found[0]!r} in it; choose "
            "another --workdir"
        )


class Saver:
    """Writes a run's checkpoints, in every process. Leaving its context waits for the last one."""

    def __init__(self, workdir: Path):
        self._workdir, self._has_saved = workdir, False

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

    def save(self, items: Mapping[str, Arrays], progress: Progress) -> None:
        save(self._workdir, items, progress, verify=not self._has_saved)
        self._has_saved = True

    def wait(self) -> None:
        """Returns once every process can rely on what was saved."""
        multihost_utils.sync_global_devices("saved")


def save(
    workdir: Path, items: Mapping[str, Arrays], progress: Progress, *, verify: bool = False
) -> None:
    """Writes a checkpoint, which appears whole or not at all. Every process calls this.

    With `verify`, it appears only once it has been read back.
    """
    root = workdir / CHECKPOINTS
    draft, final = root / _SCRATCH / "new", root / str(progress.step)
    if jax.process_index() > 0:  # The first writes, but Orbax waits for all of them.
        _write_items(draft, items, verify)
        return
    shutil.rmtree(draft.parent, ignore_errors=True)
    try:
        draft.parent.mkdir(parents=True)
        _write_items(draft, items, verify)
        stored = {"progress": vars(progress), "checksums": _checksums(items)}
        write_text(draft / _PROGRESS, json.dumps(stored | {"checksum": _checksum_of(stored)}))
        # Later steps are here only if they were damaged. Renaming is atomic; deleting is not.
        earlier = [step for step in saved_steps(workdir) if step < progress.step]
        for step in set(saved_steps(workdir)) - set(earlier):
            os.rename(root / str(step), draft.with_name(str(step)))
        os.rename(draft, final)
        for step in earlier[_KEPT - 1 :]:
            os.rename(root / str(step), draft.with_name(str(step)))
    except Exception as error:  # Orbax and TensorStore raise many types, for a full disk too.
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
        except Exception as error:
            failed.add(untried[0])
            if not path.exists():
                continue
            # Training on from the one before would delete this one, so it must truly be lost.
            if not _is_damage(_root_cause(error)):
                raise MetaFunError(f"cannot read the checkpoint {path}: {_gist(error)}") from error
            say(f"Checkpoint {path} is damaged ({_gist(error)}); trying the one before.")
    if failed:
        raise MetaFunError(f"every checkpoint in {workdir} is damaged; restore them from a copy")
    return None


def saved_steps(workdir: Path) -> list[int]:
    """Newest first."""
    try:
        names = os.listdir(workdir / CHECKPOINTS)
    except FileNotFoundError:
        return []
    return sorted((int(name) for name in names if name.isdigit()), reverse=True)


def _read(path: Path, names: Sequence[str]) -> tuple[dict[str, Arrays], Progress]:
    stored = json.loads((path / _PROGRESS).read_text(encoding="utf-8"))
    if stored.pop("checksum") != _checksum_of(stored):
        raise _BadChecksum(f"{_PROGRESS} fails its checksum")
    items = _read_items(path, {name: stored["checksums"][name] for name in names})
    return items, Progress(**stored["progress"])


def _write_items(path: Path, items: Mapping[str, Arrays], verify: bool) -> None:
    with _alias(path) as alias:
        ocp.save_checkpointables(alias, dict(items))
    if verify:  # In every process, as Orbax pairs up their saves by counting their calls.
        _read_items(path, _checksums(items))
        multihost_utils.sync_global_devices("read back")


def _read_items(path: Path, checksums: Mapping[str, Mapping[str, int]]) -> dict[str, Arrays]:
    with _alone(), _alias(path) as alias:
        items = ocp.load_checkpointables(alias, dict.fromkeys(checksums))
    if _checksums(items) != checksums:
        raise _BadChecksum("its arrays fail their checksum")
    return items


def _alone() -> ocp.Context:
    """Every process holds all the weights, so each reads them without waiting for others."""
    # On a TPU slice, Orbax's number for a process is not JAX's.
    process, context = ocp.multihost.process_index(), ocp.Context()
    context.multiprocessing.primary_host = process
    context.multiprocessing.active_processes = {process}
    context.multiprocessing.barrier_sync_key_prefix = f"process{process}"
    return context


@contextlib.contextmanager
def _alias(path: Path) -> Iterator[Path]:
    """A name for `path` that Orbax cannot misread."""
    if not _MISREAD.search(str(path)):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, "link")
        link.symlink_to(path.parent.absolute(), target_is_directory=True)
        yield link / path.name


def _checksums(items: Mapping[str, Arrays]) -> dict[str, dict[str, int]]:
    return {
        item: {name: zlib.crc32(array.tobytes()) for name, array in arrays.items()}
        for item, arrays in items.items()
    }


def _checksum_of(stored: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(stored).encode())


def _is_damage(error: BaseException) -> bool:
    """Whether stored bytes are missing or wrong, rather than out of reach."""
    kinds = (_BadChecksum, FileNotFoundError, KeyError, json.JSONDecodeError, UnicodeDecodeError)
    return isinstance(error, kinds) or str(error).startswith(_TENSORSTORE_DAMAGE)


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error


def _gist(error: BaseException) -> str:
    cause = _root_cause(error)
    return re.split(r"\n| \[\w+=| \[source", str(cause))[0][:300] or type(cause).__name__
