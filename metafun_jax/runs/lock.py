"""The lock that lets one trainer at a time write in a run directory."""

import contextlib
import errno
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from metafun_jax.errors import RunBusy

LEASE_SECONDS = 20.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def locked(workdir: Path) -> Iterator[Callable[[], None]]:
    """Holds the directory's lock, which no killed process keeps. Gives a check that it is held."""
    workdir.mkdir(parents=True, exist_ok=True)
    try:
        held = _acquire(workdir)
    except filelock.Timeout:
        raise RunBusy(f"another process is training in {workdir}; stop it first") from None

    def check() -> None:
        if isinstance(held.lock, filelock.SoftFileLease) and held.lock.compromise:
            raise RunBusy(f"another process took over {workdir} while this one was paused")

    with held:
        yield check


def _acquire(workdir: Path) -> filelock.AcquireReturnProxy:
    try:
        return filelock.FileLock(workdir / ".lock", fallback_to_soft=False).acquire(blocking=False)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    # Without flock, the holder keeps touching a file, and one that stays untouched is taken over.
    path = workdir / ".lease"
    lease = filelock.SoftFileLease(
        path, lease_duration=LEASE_SECONDS, heartbeat_interval=LEASE_SECONDS / 20
    )
    first = _touched(path)
    return lease.acquire(
        2 * LEASE_SECONDS, cancel_check=lambda: _touched(path) not in (first, None)
    )


def _touched(path: Path) -> float | None:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return None
