"""A bucket cannot lock a file or append to one. These stand in for both."""

import contextlib
import math
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from metafun_jax.errors import RunBusy
from metafun_jax.files import reaching, upload

UPLOAD_SECONDS = 30.0


class Lease:
    """A lock: a file in the bucket that names its holder, who keeps rewriting it.

    Another process takes it only after watching it stay the same for `seconds`, so the clocks of
    two hosts are never compared.
    """

    def __init__(self, path: Path, seconds: float):
        self._path, self._seconds, self._holder = path, seconds, uuid.uuid4().hex
        self._renewed, self._lost, self._renewing = -math.inf, False, threading.Lock()

    @contextlib.contextmanager
    def held(self) -> Iterator[Callable[[], None]]:
        if not self._acquire():
            raise RunBusy(f"another process is training in {self._path.parent}; stop it first")
        try:
            with _repeating(self._renew, self._seconds / 8):
                yield self._check
        finally:
            with contextlib.suppress(Exception):  # If this fails, the lease runs out by itself.
                if self._read().startswith(self._holder):
                    self._path.unlink()

    def _acquire(self) -> bool:
        first = now = self._read()
        deadline = time.monotonic() + self._seconds
        while now and time.monotonic() < deadline:
            time.sleep(self._seconds / 20)
            if (now := self._read()) not in (first, ""):
                return False
        self._write(time.time())
        # Of two processes that found it free together, the one that wrote last has it.
        time.sleep(self._seconds / 20)
        return self._read().startswith(self._holder)

    def _check(self) -> None:
        """Raises if the lease is lost. It asks the bucket only when a renewal is overdue."""
        if time.time() - self._renewed > self._seconds / 2:
            self._renew()
        if self._lost:
            raise RunBusy(f"another process took over {self._path.parent}, so this one stops")

    def _renew(self) -> None:
        with self._renewing:
            now = time.time()  # Unlike the monotonic clock, it runs while a machine is suspended.
            self._lost = self._lost or not self._read().startswith(self._holder)
            if not self._lost:
                self._write(now)

    def _read(self) -> str:
        with reaching(self._path), contextlib.suppress(FileNotFoundError):
            return self._path.read_text()
        return ""

    def _write(self, now: float) -> None:
        with reaching(self._path):
            self._path.write_text(f"{self._holder} {now}")
        self._renewed = now


@contextlib.contextmanager
def mirrored(path: Path) -> Iterator[Path]:
    """Gives a local file to append to. If it grows, it is uploaded on a timer and at the end."""
    with tempfile.TemporaryDirectory() as folder:
        local, uploaded = Path(folder, path.name), -1
        local.touch()

        def update() -> None:
            nonlocal uploaded
            if (size := local.stat().st_size) != uploaded:
                upload(local, path)
                uploaded = size

        try:
            with _repeating(update, UPLOAD_SECONDS):
                yield local
        finally:
            update()


@contextlib.contextmanager
def _repeating(action: Callable[[], None], seconds: float) -> Iterator[None]:
    """Calls `action` from a thread. Failures are ignored, as the next call tries again."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(seconds):
            with contextlib.suppress(Exception):
                action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
