"""The lock that lets one trainer at a time write in a run directory."""

import contextlib
import errno
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from metafun_jax.errors import RunBusy
from metafun_jax.files import is_remote
from metafun_jax.runs.bucket import Lease

LEASE_SECONDS = 20.0
_LEASE = ".lease"
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def locked(workdir: Path) -> contextlib.AbstractContextManager[Callable[[], None]]:
    """Holds the directory's lock, and gives a function that raises if the lock has been lost."""
    if is_remote(workdir):
        return Lease(workdir / _LEASE, LEASE_SECONDS).held()
    return _locked_on_disk(workdir)


@contextlib.contextmanager
def _locked_on_disk(workdir: Path) -> Iterator[Callable[[], None]]:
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
    path = workdir / _LEASE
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
