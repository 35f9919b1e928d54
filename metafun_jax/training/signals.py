"""Turning SIGTERM, Ctrl-C and a time limit into a request to save and stop."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType


class Deadline(threading.Event):
    """An event that also counts as set once `minutes` have passed. With 0, they never do."""

    def __init__(self, minutes: float = 0):
        super().__init__()
        self._end = time.monotonic() + (60 * minutes or math.inf)

    def is_set(self) -> bool:
        return super().is_set() or time.monotonic() >= self._end


@contextlib.contextmanager
def stop_requests(event: threading.Event | None = None) -> Iterator[threading.Event]:
    """An event that either signal sets. A second Ctrl-C stops at once."""
    requested = event or threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield requested  # Python lets only the main thread handle signals.
        return

    def handle(number: int, frame: FrameType | None) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
