"""What a job shows while it runs, and the ways to stop it."""

import itertools
import json
import shlex
import signal
import time

import jax
import numpy as np
import optax
import pytest
from helpers import as_flags, metrics, saved
from matplotlib.image import imread
from test_sharding import ends, two_hosts

from metafun_jax import Diverged, Interrupted, MetaFunError, compare, configure, load, search, train
from metafun_jax.evaluation import cache
from metafun_jax.plots.training import plot_learning_curve
from metafun_jax.runs.checkpoints import saved_steps
from metafun_jax.studies import jobs
from metafun_jax.training import loop, reporting, signals
from metafun_jax.training.optimizer import schedule
from metafun_jax.training.step import Stepper

TINY = {"model": "cnp", "hidden_dim": 4, "batch_size": 3, "eval_episodes": 4}
RUN = TINY | {"steps": 24, "eval_every": 12}
INSTANT = 1e-9  # Minutes.


@pytest.fixture(scope="module", autouse=True)
def without_plots():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reporting, "plot_learning_curve", lambda rows, step, path: path.touch())
        patch.setattr(reporting.Reporter, "_plot_fit", lambda *_: None)
        yield


def run(workdir, callback=None, **changes):
    return train(configure(workdir=workdir, **RUN | changes), callback=callback)


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    """An uninterrupted run with a row every 5 steps."""
    run(workdir := tmp_path_factory.mktemp("logged"), log_every=5)
    return workdir


def test_the_first_and_last_lines(tmp_path, cli):
    workdir = tmp_path / "it's $HOME"
    code, _, err = cli("train", f"--workdir={workdir}", *as_flags(RUN), "--log_every=1")
    lines, predictor = err.splitlines(), load(workdir)
    size = sum(array.size for array in predictor.weights.values())
    kind = jax.devices()[0].device_kind
    assert code == 0 and lines[1] == f"Training cnp, with {size} parameters, on 1 device ({kind})."
    assert lines[2] == "A step has 3 episodes of 1 to 12 shots and 16 queries."
    progress = [line for line in lines if line.startswith("step ")]
    assert len(progress) == 3 and all("(mixing 1 to 12 shots)" in line for line in progress)
    best = metrics(workdir)[predictor.step]
    assert lines[-3].startswith(f"Best: val_mse {best['val_mse']:.4g} ")
    assert shlex.split(lines[-1]) == ["Next:", "metafun", "eval", f"--workdir={workdir}"]


def test_a_classifier_names_its_ways_and_its_one_size(tmp_path, features_file, capsys):
    sizes = {"ways": 3, "shots": 1, "batch_size": 3, "steps": 1, "eval_episodes": 4}
    train(configure(workdir=tmp_path, model="protonet", data=features_file, **sizes))
    err = capsys.readouterr().err
    assert "3 episodes of 3 ways, 1 shot and 10 queries." in err
    assert err.endswith("(at 1 shot)\n")


def test_rows_hold_the_figures_of_their_steps(logged, tmp_path):
    started = time.time()
    rows = run(tmp_path, log_every=1).rows
    assert rows == list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()))
    assert [row["step"] for row in rows] == list(range(25))
    times = [started - 0.001, *(row["time"] for row in rows), time.time() + 0.001]
    assert times == sorted(times)
    rates = schedule(load(tmp_path).config.training)(np.arange(24))
    np.testing.assert_allclose([row["learning_rate"] for row in rows[1:]], rates, rtol=1e-5)
    for row in rows[1:]:
        assert row["episodes_per_second"] == pytest.approx(3 * row["steps_per_second"], rel=1e-4)

    fewer = metrics(logged)
    assert [row["step"] for row in fewer] == [0, 5, 10, 12, 15, 20, 24]
    assert [row["step"] for row in fewer if "val_mse" in row] == [0, 12, 24]
    for before, row in itertools.pairwise(fewer):
        own = rows[before["step"] + 1 : row["step"] + 1]
        assert row["loss"] == pytest.approx(np.mean([each["loss"] for each in own]), rel=1e-5)
        assert row["gradient_norm"] == own[-1]["gradient_norm"]
    np.testing.assert_equal(saved(tmp_path), saved(logged))


def test_the_gradient_norm_is_that_before_clipping(tmp_path):
    config = configure(workdir=tmp_path, **RUN | {"optimizer": "adam", "clip_norm": 0, "steps": 1})
    norm = train(config).rows[-1]["gradient_norm"]
    # After one step, Adam's first moment is a tenth of the gradient.
    moment = [array for name, array in saved(tmp_path)[0]["state"].items() if ".mu." in name]
    assert norm == pytest.approx(10 * float(optax.tree.norm(moment)), rel=1e-4)
    clipped = run(tmp_path / "clipped", optimizer="adam", clip_norm=norm / 10, steps=1)
    assert clipped.rows[-1]["gradient_norm"] == pytest.approx(norm, rel=1e-4)


@pytest.mark.parametrize("sync_seconds", [1e-9, 1e3])
def test_a_row_is_logged_only_once_later_steps_are_dispatched(tmp_path, monkeypatch, sync_seconds):
    counts, ahead, advance = [], {}, Stepper.advance

    def counting(self, state, inputs, count):
        counts.append(count)
        return advance(self, state, inputs, count)

    monkeypatch.setattr(Stepper, "advance", counting)
    monkeypatch.setattr(loop, "_SYNC_SECONDS", sync_seconds)
    run(tmp_path, lambda row: ahead.update({row["step"]: sum(counts) > row["step"]}), log_every=5)
    assert [step for step, is_ahead in ahead.items() if is_ahead] == [5, 10, 15, 20]


def test_stops_on_and_between_rows_change_no_figure(logged, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_SYNC_SECONDS", 1e-9)  # The loop looks up after every step.

    def signal_at_5(row):
        if row["step"] == 5:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Interrupted, match="saved at step 6;"):
        run(tmp_path, signal_at_5, log_every=5)
    with pytest.raises(Interrupted, match="saved at step 7;"):
        run(tmp_path, log_every=0, max_minutes=INSTANT)
    assert run(tmp_path, lambda row: row["step"] == 12, log_every=10).step == 12
    run(tmp_path, log_every=5, checkpoint_every=15)
    assert metrics(tmp_path) == metrics(logged)
    np.testing.assert_equal(saved(tmp_path), saved(logged))


def test_max_minutes_exits_as_a_signal_does_and_keeps_the_last_row(tmp_path, cli):
    flags = *as_flags(RUN), f"--max_minutes={INSTANT}", "--log_every=1"
    code, _, err = cli("train", f"--workdir={tmp_path}", *flags)
    assert code == 75 and "saved at step 1;" in err and saved_steps(tmp_path) == [1]
    assert [row["step"] for row in run(tmp_path, max_minutes=60).rows] == [0, 1, 12, 24]


@pytest.mark.slow
def test_hosts_stop_together_when_the_time_of_one_is_up(tmp_path):
    script = f"""
import sys
from metafun_jax.cli.main import main
main(sys.argv[1:] + ["--max_minutes={INSTANT}"] * ("--process_id=1" in sys.argv))
"""
    codes, errors = ends(two_hosts(tmp_path, RUN | {"log_every": 1}, script=script))
    assert codes == [75, 75], errors
    assert "in 2 processes" in errors[0] and "Training" not in errors[1]
    assert saved_steps(tmp_path) == [metrics(tmp_path)[-1]["step"]] == [1]


def test_a_deadline_counts_minutes(monkeypatch):
    monkeypatch.setattr(signals.time, "monotonic", lambda: now)
    now = 1000
    limited, unlimited = signals.Deadline(2), signals.Deadline(0)
    now = 1119
    assert not limited.is_set()
    now = 1120
    assert limited.is_set() and not unlimited.is_set()


def test_a_callback_gets_a_copy_of_each_row_and_only_true_stops_the_run(logged, tmp_path):
    steps = []

    def careless(row):
        steps.append(row["step"])
        row.clear()
        return 1

    rows = run(tmp_path, careless, log_every=5).rows
    assert steps == [row["step"] for row in rows] == [row["step"] for row in metrics(logged)]


def test_a_failing_callback_loses_no_step(tmp_path):
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, lambda row: 1 / (row["step"] - 12))
    assert saved_steps(tmp_path) == [12]


def test_no_row_holds_a_diverged_step(tmp_path):
    with pytest.raises(Diverged, match="at step 2"):
        run(tmp_path, log_every=1, learning_rate=1e9, hidden_dim=8)
    assert [row["step"] for row in metrics(tmp_path)] == [0, 1]


def test_the_learning_curve_shows_the_same_panels_whichever_row_is_last(logged, tmp_path):
    rows, sizes = metrics(logged), []
    for last in (rows, rows[:-1], [{"step": 1, "loss": 1.0}]):
        plot_learning_curve(last, 0, tmp_path / "curve.png")
        sizes.append(imread(tmp_path / "curve.png").shape[1])
    assert sizes[0] == sizes[1] == 4 * sizes[2]


def test_too_many_rows_are_refused(tmp_path):
    with pytest.raises(MetaFunError, match="at least 3"):
        configure(workdir=tmp_path, steps=100_001, log_every=2)
    assert configure(workdir=tmp_path, steps=100_000, log_every=2).training.log_every == 2


def test_a_profile_holds_compiled_steps_and_changes_nothing(logged, tmp_path, capsys):
    run(tmp_path, log_every=5, profile=True)
    (folder,) = (tmp_path / "tensorboard/plugins/profile").iterdir()
    (trace,) = (path.read_bytes() for path in folder.glob("*.xplane.pb"))
    assert b"PjitFunction(" in trace and b"lower_sharding_computation" not in trace
    assert "steps 2 to 11" in capsys.readouterr().err
    assert metrics(tmp_path) == metrics(logged)
    run(tmp_path, profile=True)
    assert "--profile wrote no trace" in capsys.readouterr().err


@pytest.fixture
def slow_runs(monkeypatch):
    """A clock on which a minute passes after each run of a study."""
    ended = []
    monkeypatch.setattr(jobs, "train", lambda *a, **k: ended.append(train(*a, **k)))
    clock = type("Clock", (), {"monotonic": lambda: 60 * len(ended)})
    monkeypatch.setattr(signals, "time", clock)


@pytest.mark.slow
def test_a_study_has_one_time_limit_and_watching_it_repeats_no_work(
    tmp_path, slow_runs, monkeypatch
):
    options = RUN | {"model": None, "models": ["cnp"], "seeds": (0, 1, 2), "episodes": 4}
    with pytest.raises(Interrupted):
        compare(tmp_path, max_minutes=1.5, log_every=5, **options)
    assert [saved_steps(tmp_path / f"cnp/seed{seed}") for seed in range(3)] == [[24], [24], []]
    options["seeds"] = (0, 1)
    monkeypatch.setattr(jobs, "train", None)
    text = compare(tmp_path, **options).text
    monkeypatch.setattr(cache, "_compute", None)
    assert compare(tmp_path, log_every=3, profile=True, **options).text == text


@pytest.mark.slow
def test_a_search_counts_its_trials_and_its_winner_against_one_limit(tmp_path, slow_runs):
    (space := tmp_path / "mine.json").write_text('{"learning_rate": [0.001]}')
    options = RUN | {"trials": 1, "seeds": (0,), "episodes": 4, "space": space}
    with pytest.raises(Interrupted):
        search(tmp_path, max_minutes=1.5, log_every=5, **options)
    best = (tmp_path / "best.flags").read_text()
    assert "--learning_rate" in best and "max_minutes" not in best and "log_every" not in best


def test_a_worker_stops_waiting_for_others_when_time_is_up(tmp_path):
    def busy(_):
        raise jobs.RunBusy

    with pytest.raises(Interrupted, match="other workers"):
        jobs.share([tmp_path], busy, signals.Deadline(INSTANT))
