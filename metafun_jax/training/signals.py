"""Turning SIGTERM and Ctrl-C into a request to save and stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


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
