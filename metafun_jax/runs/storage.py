"""One Orbax checkpoint, on a disk or in a bucket. No other module knows Orbax.

Orbax commits a checkpoint on a disk by renaming it, and in a bucket by writing a marker last.
"""

import contextlib
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp

from metafun_jax.errors import MetaFunError
from metafun_jax.files import is_remote

Arrays = dict[str, np.ndarray]
Notes = dict[str, Any]  # The JSON that is committed with the arrays. It holds their checksums.

_MARKER = "commit_success.txt"
_METADATA = "_CHECKPOINT_METADATA"
_EARLIER_NOTES = "progress.json"  # Formats 1 and 2 kept the notes here.
_SCRATCH = "scratch"  # On a disk, a checkpoint is renamed to this and then deleted.
# Orbax or TensorStore would misread a path that holds one of these, as a glob or a bucket, say.
_MISREAD = re.compile(r"[\[*?\\\ud800-\udfff]|\.__lock/|^/(gs|s3|az|hf)/")
_TENSORSTORE_DAMAGE = ("DATA_LOSS", "NOT_FOUND", "OUT_OF_RANGE")


class _BadChecksum(ValueError):
    pass


def check_path(workdir: Path) -> None:
    """Refuses a path that Orbax would misread, where a local link cannot stand in for it."""
    found = _MISREAD.search(f"{workdir}/")
    if is_remote(workdir) and (found := found or re.search("#", str(workdir))):
        cause = "a bucket cannot keep checkpoints"
    elif found and jax.process_count() > 1:
        cause = "several hosts cannot save"
    else:
        return
    raise MetaFunError(
        f"{cause} under {workdir}, as it has {found[0]!r} in it; choose another --workdir"
    )


def start_writing(path: Path, items: Mapping[str, Arrays], notes: Notes) -> Callable[[], None]:
    """Copies `items` and `notes`, and gives a function that returns once they are committed.

    Every process calls this between steps, as Orbax runs a collective before it returns.
    """
    text = json.dumps(notes | {"checksums": _checksums(items)})
    stored = json.loads(text) | {"checksum": zlib.crc32(text.encode())}
    with contextlib.ExitStack() as stack:
        alias = stack.enter_context(_alias(path))
        response = ocp.save_checkpointables_async(alias, dict(items), custom_metadata=stored)
        held = stack.pop_all()

    def finish() -> None:
        with held:
            response.result()

    return finish


def read_notes(path: Path) -> Notes:
    if (path / _EARLIER_NOTES).exists():
        notes = json.loads((path / _EARLIER_NOTES).read_bytes())
    else:
        # Orbax's own reader would open every array too.
        notes = json.loads((path / _METADATA).read_bytes())["custom_metadata"] or {}
    if notes.pop("checksum") != zlib.crc32(json.dumps(notes).encode()):
        raise _BadChecksum("its metadata fails its checksum")
    return notes


def read_items(path: Path, notes: Notes, names: Iterable[str]) -> dict[str, Arrays]:
    if not (checksums := {name: notes["checksums"][name] for name in names}):
        return {}
    with _alone(), _alias(path) as alias:
        items = ocp.load_checkpointables(alias, dict.fromkeys(checksums))
    if _checksums(items) != checksums:
        raise _BadChecksum("its arrays fail their checksum")
    return items


def is_committed(path: Path) -> bool:
    return (path / _MARKER if is_remote(path) else path).exists()


def is_leftover(path: Path) -> bool:
    """Whether this is what a process left on a disk when it died in a save or in `discard`."""
    return path.name == _SCRATCH or ".orbax-checkpoint-tmp" in path.name


def discard(path: Path) -> None:
    """Deletes a checkpoint. That is not atomic, so it first stops counting as committed."""
    if is_remote(path):
        (path / _MARKER).unlink(missing_ok=True)
        path.rmtree(missing_ok=True)  # type: ignore[attr-defined]
        return
    scratch = path.with_name(_SCRATCH)
    shutil.rmtree(scratch, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.rename(scratch), ignore_errors=True)


def is_damage(error: BaseException) -> bool:
    """Whether stored bytes are missing or wrong, rather than out of reach."""
    cause = _root_cause(error)
    kinds = (_BadChecksum, FileNotFoundError, KeyError, json.JSONDecodeError, UnicodeDecodeError)
    return isinstance(cause, kinds) or str(cause).startswith(_TENSORSTORE_DAMAGE)


def gist(error: BaseException) -> str:
    cause = _root_cause(error)
    return re.split(r"\n| \[\w+=| \[source", str(cause))[0][:300] or type(cause).__name__


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error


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
    if is_remote(path):
        check_path(path)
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
