"""The metrics of a run, as metrics.jsonl and as TensorBoard events."""

import contextlib
import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from metafun_jax.files import contents, is_remote, write_text
from metafun_jax.runs.bucket import mirrored
from metafun_jax.runs.directory import METRICS, TENSORBOARD

Row = Mapping[str, Any]

_EVENTS = "events.out.tfevents.metafun"
_NOT_PLOTTED = ("step", "seconds", "time")


class MetricsLog:
    """Starts again from the `rows` that a checkpoint holds, so none is repeated or missing."""

    def __init__(self, workdir: Path, rows: Sequence[Row]):
        self._began = _beginning(rows)
        with contextlib.ExitStack() as stack:
            self._path, events = (
                stack.enter_context(mirrored(path)) if is_remote(path) else path
                for path in (workdir / METRICS, _next_events(workdir / TENSORBOARD))
            )
            write_text(self._path, "".join(json.dumps(row) + "\n" for row in rows))
            # SummaryWriter would write from a thread, where a full disk goes unreported.
            self._events = RecordWriter(str(events))
            stack.callback(self._events.close)
            # A START makes TensorBoard forget earlier rows. It ignores its first, so write two.
            restart = Event(wall_time=self._began, session_log=SessionLog(status=SessionLog.START))
            version = Event(wall_time=self._began, file_version="brain.Event:2")
            self._write(version, restart, restart, *map(self._event, rows))
            self._open = stack.pop_all()

    def append(self, row: Row) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        self._write(self._event(row))

    def close(self) -> None:
        self._open.close()

    def _event(self, row: Row) -> Event:
        values = [
            Summary.Value(tag=name, simple_value=value)
            for name, value in row.items()
            if name not in _NOT_PLOTTED
        ]
        when = row.get("time", self._began + row["seconds"])
        return Event(wall_time=when, step=row["step"], summary=Summary(value=values))

    def _write(self, *events: Event) -> None:
        for event in events:
            self._events.write(event.SerializeToString())
        self._events.flush()


def _beginning(rows: Sequence[Row]) -> float:
    """A start time from which to date the rows of formats 1 and 2, which hold no time."""
    dated = (row["time"] - row["seconds"] for row in rows if "time" in row)
    return next(dated, time.time() - (rows[-1]["seconds"] if rows else 0))


def _next_events(folder: Path) -> Path:
    """Empties the earlier files of events, and names one that sorts after them.

    A running TensorBoard never reads a file's start again, and stalls on one that is deleted.
    """
    folder.mkdir(exist_ok=True)
    earlier = sorted(path for path in contents(folder) if path.name.startswith(_EVENTS))
    for path in earlier[-1:]:  # The others were emptied before this one was made.
        write_text(path, "")
    number = earlier[-1].suffix[1:] if earlier else ""
    return folder / f"{_EVENTS}.{int(number) + 1 if number.isdigit() else 0:06}"
