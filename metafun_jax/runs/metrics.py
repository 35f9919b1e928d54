"""The metrics of a run, as metrics.jsonl and as TensorBoard events."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter
from tensorboardX.summary import scalar

from metafun_jax.files import write_text
from metafun_jax.runs.directory import METRICS, TENSORBOARD

Row = Mapping[str, Any]


class MetricsLog:
    """Starts again from the `rows` that a checkpoint holds, so none is repeated or missing."""

    def __init__(self, workdir: Path, rows: Sequence[Row]):
        self._path = workdir / METRICS
        write_text(self._path, "".join(json.dumps(row) + "\n" for row in rows))
        (workdir / TENSORBOARD).mkdir(exist_ok=True)
        # SummaryWriter would write from a thread, where a full disk goes unreported.
        self._events = RecordWriter(str(workdir / TENSORBOARD / "events.out.tfevents.metafun"))
        self._events.write(Event(file_version="brain.Event:2").SerializeToString())
        for row in rows:
            self._write_events(row)

    def append(self, row: Row) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        self._write_events(row)

    def close(self) -> None:
        self._events.close()

    def _write_events(self, row: Row) -> None:
        for name, value in row.items():
            if name not in ("step", "seconds"):
                event = Event(
                    wall_time=row["seconds"], step=row["step"], summary=scalar(name, value)
                )
                self._events.write(event.SerializeToString())
        self._events.flush()
