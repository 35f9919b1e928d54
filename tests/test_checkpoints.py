"""Saving in the background, and the initial weights once."""

import shutil
import threading

import numpy as np
import pytest

from metafun_jax import MetaFunError, evaluate, load
from metafun_jax.runs import storage
from metafun_jax.runs.checkpoints import Progress, Saver, restore, save, saved_steps


def items(value):
    return {name: {"w": np.full(3, value)} for name in ("initial", "best", "latest", "state")}


@pytest.fixture
def before_commit(monkeypatch):
    """Has Orbax call a function when it has written a step's arrays, and is about to commit."""
    from orbax.checkpoint._src.path import atomicity

    def install(action, commit=atomicity.on_commit_callback):
        async def delayed(path, **options):
            if path.get_final().name.isdigit():
                action()
            await commit(path, **options)

        monkeypatch.setattr(atomicity, "on_commit_callback", delayed)

    return install


def test_a_save_returns_before_its_commit_and_keeps_what_it_was_given(tmp_path, before_commit):
    save(tmp_path, items(1), Progress(9, step=1))
    go_on = threading.Event()
    before_commit(lambda: go_on.wait(60))
    given, progress = items(2), Progress(9, step=2, rows=[{"step": 2}])
    with Saver(tmp_path) as saver:
        saver.save(given, progress)
        given["best"]["w"][:], given["latest"], progress.step = 7, {}, 7
        progress.rows[0]["loss"] = 7
        progress.rows.append({"step": 7})
        assert restore(tmp_path)[1].step == 1
        go_on.set()
    now, progress = restore(tmp_path)
    np.testing.assert_equal(now, items(2) | {"initial": items(1)["initial"]})
    assert progress == Progress(9, step=2, rows=[{"step": 2}])


@pytest.mark.parametrize("then", [Saver.wait, lambda s: s.save(items(3), Progress(9, step=3))])
def test_a_failed_save_is_raised_by_the_next_call_and_leaves_nothing(tmp_path, before_commit, then):
    def fail():
        raise OSError("no room")

    save(tmp_path, items(1), Progress(9, step=1))
    before_commit(fail)
    with Saver(tmp_path) as saver:
        saver.save(items(2), Progress(9, step=2))
        with pytest.raises(MetaFunError, match=r"cannot write a checkpoint .*: no room\. Earlier"):
            then(saver)
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == {"initial", "1"}


def test_the_initial_weights_are_written_once_and_two_steps_are_kept(tmp_path, monkeypatch):
    written, write = [], storage.start_writing
    monkeypatch.setattr(storage, "start_writing", lambda *a: written.extend(a[1]) or write(*a))
    for steps in ([1, 2], [3, 4]):
        with Saver(tmp_path) as saver:
            for step in steps:
                saver.save(items(step), Progress(9, step=step))
    assert (written.count("initial"), written.count("latest")) == (1, 4)
    assert saved_steps(tmp_path) == [4, 3]


def test_what_a_killed_start_left_is_replaced_and_other_files_stay(tmp_path):
    save(tmp_path, items(1), Progress(9, step=1))
    root = tmp_path / "checkpoints"
    (root / "1").rename(root / "1.orbax-checkpoint-tmp")
    (root / "1-copy").mkdir()
    save(tmp_path, items(2), Progress(9, step=2))
    np.testing.assert_equal(restore(tmp_path)[0], items(2))
    assert {path.name for path in root.iterdir()} == {"initial", "2", "1-copy"}


def test_damaged_initial_weights_cost_only_themselves(classification_run, tmp_path, capsys):
    workdir = shutil.copytree(classification_run, tmp_path / "run")
    (workdir / "checkpoints/initial/initial/manifest.ocdbt").write_bytes(b"spoilt")
    assert restore(workdir)[0].keys() == {"best", "latest", "state"}
    assert "initial is damaged" in capsys.readouterr().err
    assert "starting_rule" not in evaluate(workdir, episodes=8)["baselines"]
    with pytest.raises(MetaFunError, match="lost its initial weights"):
        load(workdir, checkpoint="initial")


def test_changed_progress_fails_its_checksum(tmp_path, capsys):
    for step in (1, 2):
        save(tmp_path, items(step), Progress(9, step=step, best_step=1234))
    path = tmp_path / "checkpoints/2/_CHECKPOINT_METADATA"
    path.write_text(path.read_text().replace('"best_step": 1234', '"best_step": 1235'))
    assert restore(tmp_path)[1].step == 1 and "2 is damaged" in capsys.readouterr().err
