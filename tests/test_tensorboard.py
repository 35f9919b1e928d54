"""The events of a run, as TensorBoard's own reader sees them."""

import shutil
import time

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboardX import SummaryWriter

from metafun_jax.runs.metrics import MetricsLog


def row(step, loss=1.0):
    return {"step": step, "seconds": step / 2, "time": 2e9 + step, "loss": loss}


def log(workdir, restored, new):
    metrics = MetricsLog(workdir, restored)
    for each in new:
        metrics.append(each)
    metrics.close()


def reader(workdir):
    return EventAccumulator(str(workdir / "tensorboard"), tensor_size_guidance={"scalars": 0})


def points(board, tag="loss"):
    return [(e.step, e.tensor_proto.float_val[0]) for e in board.Reload().Tensors(tag)]


def test_rows_have_their_own_keys_and_real_times(tmp_path):
    log(tmp_path, [], [row(1), row(2) | {"val_mse": 3.0}])
    board = reader(tmp_path)
    assert points(board, "val_mse") == [(2, 3)]
    assert sorted(board.Tags()["tensors"]) == ["loss", "val_mse"]
    assert [event.wall_time for event in board.Tensors("loss")] == [2e9 + 1, 2e9 + 2]


def test_a_running_board_and_a_new_one_agree_after_each_resume(tmp_path):
    log(tmp_path, [], map(row, range(9)))
    running, rows = reader(tmp_path), list(map(row, range(9)))
    assert len(points(running)) == 9
    for kept, end in ((3, 5), (5, 12)):
        new = [row(step, loss=end) for step in range(kept, end)]
        log(tmp_path, rows[:kept], new)
        rows[kept:] = new
        assert points(running) == points(reader(tmp_path)) == [(r["step"], r["loss"]) for r in rows]


def test_a_run_of_format_2_goes_on_in_a_running_board(tmp_path):
    old = [{"step": step, "seconds": 10.0 * step, "loss": 1.0} for step in range(3)]
    with SummaryWriter(tmp_path / "tensorboard") as writer:
        for each in old:
            writer.add_scalar("loss", 1.0, each["step"], each["seconds"])
    (events,) = (tmp_path / "tensorboard").iterdir()
    shutil.move(events, events.with_name("events.out.tfevents.metafun"))
    running = reader(tmp_path)
    assert len(points(running)) == 3
    log(tmp_path, old[:2], [row(2, loss=5)])
    assert points(running) == [(0, 1), (1, 1), (2, 5)]
    first, second, _ = (event.wall_time for event in running.Tensors("loss"))
    assert second - first == pytest.approx(10) and second == pytest.approx(time.time(), abs=86_400)
