"""The trainer, the run directory and evaluation."""

import json
import shutil

import chex
import jax
import numpy as np
import pytest
from helpers import (
    CLASSIFICATION,
    REGRESSION,
    TIMES,
    as_flags,
    assert_close,
    blobs,
    metrics,
    random_weights,
    saved,
)
from scipy import stats

from metafun_jax import MetaFunError, Model, configure, evaluate, load, train
from metafun_jax.config import TrainingConfig
from metafun_jax.data import feed
from metafun_jax.evaluation.summary import estimate
from metafun_jax.training.loop import Trainer
from metafun_jax.training.optimizer import schedule


@pytest.fixture
def copy(regression_run, tmp_path):
    return shutil.copytree(regression_run, tmp_path / "copy")


@pytest.fixture
def classes(features_file, tmp_path):
    """Configures a run like `classification_run`, with changes."""
    options = {"workdir": tmp_path / "run", "data": features_file, **CLASSIFICATION}
    return lambda **changes: configure(**options | changes)


def test_a_run_learns_and_leaves_its_record(regression_run):
    rows = metrics(regression_run)
    assert [row["step"] for row in rows] == list(range(0, 601, 50))
    assert rows[-1]["val_mse"] < rows[0]["val_mse"] / 10
    best = max(rows, key=lambda row: row["val_log_likelihood"])
    assert load(regression_run).step == best["step"]
    assert json.loads((regression_run / "config.json").read_text())["format_version"] == 3
    assert sorted(path.name for path in (regression_run / "checkpoints").iterdir()) == [
        "500",
        "600",
        "initial",
    ]
    for name in ("learning_curve.png", "fit.png"):
        assert (regression_run / name).read_bytes().startswith(b"\x89PNG")
    (events,) = (regression_run / "tensorboard").glob("events.out.tfevents.*")
    assert events.read_bytes().count(b"val_mse") == len(rows)


def test_eval_prints_one_object_and_repeats_its_episodes(regression_run, cli):
    arguments = "eval", f"--workdir={regression_run}", "--split=val", "--episodes=32"
    code, out, _ = cli(*arguments, "--json")
    result = json.loads(out)
    assert code == 0 and result["episodes"] == 32
    (row,) = [row for row in metrics(regression_run) if row["step"] == result["step"]]
    for name in ("mse", "log_likelihood", "coverage_90"):
        assert result[name] == pytest.approx(row[f"val_{name}"]) and result[f"{name}_ci95"] > 0
    assert result["rmse"] == pytest.approx(result["mse"] ** 0.5)
    assert f"mse {result['mse']:.4g} +- " in cli(*arguments)[1]


def test_eval_with_no_iterations_scores_the_prior_in_the_users_units(regression_run):
    result = evaluate(
        regression_run, data="sinusoid", num_iters=0, checkpoint="initial", episodes=2000
    )
    assert result["mse"] == pytest.approx(4.25, rel=0.25)  # The variance of y.
    assert result["step"] == 0


def test_a_classifier_runs_at_other_ways_and_shots_beside_its_baselines(classification_run):
    result = evaluate(classification_run, ways=3, shots=7, episodes=50)
    assert result["accuracy"] > 0.95 and (result["ways"], result["classes"]) == (3, 5)
    assert result["baselines"].keys() == {"nearest_centroid", "ridge", "starting_rule"}
    for baseline in result["baselines"].values():
        assert baseline["accuracy"] > 0.9
        assert baseline["difference"] == pytest.approx(result["accuracy"] - baseline["accuracy"])
    with pytest.raises(MetaFunError, match="only 5 classes"):
        evaluate(classification_run, ways=6)
    with pytest.raises(MetaFunError, match="training data"):
        evaluate(classification_run, split="all")


def test_intervals_count_what_is_independent():
    values = np.random.default_rng(0).normal(size=12)
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert estimate(values)[1] == pytest.approx((high - low) / 2)
    assert estimate(np.repeat(values, 50), np.repeat(np.arange(12), 50)) == pytest.approx(
        estimate(values)
    )
    assert estimate(values, np.zeros(12))[1] is None


def test_a_finished_run_is_left_as_it_is(copy, regression_run):
    train(configure(workdir=copy, **REGRESSION))
    np.testing.assert_equal(saved(copy), saved(regression_run))
    assert metrics(copy) == metrics(regression_run)


def test_a_run_never_overwrites_another(copy, tmp_path, cli):
    before = (copy / "config.json").read_bytes()
    code, _, err = cli("train", f"--workdir={copy}", *as_flags(REGRESSION), "--hidden_dim=9")
    assert code == 1 and "--hidden_dim=64 (now 9)" in err
    assert (
        "past --steps=5" in cli("train", f"--workdir={copy}", *as_flags(REGRESSION), "--steps=5")[2]
    )
    assert (copy / "config.json").read_bytes() == before
    (copy / "config.json").unlink()
    assert "choose another --workdir" in cli("train", f"--workdir={copy}")[2]


def test_changed_data_is_refused_and_moved_data_is_not(classes, features_file, tmp_path):
    data = shutil.copy(features_file, tmp_path / "mine.npz")
    config = classes(data=data)
    train(config)
    x, y = blobs(classes=25, size=60, seed=1)
    np.savez(data, x=x, y=y)
    with pytest.raises(MetaFunError, match="trained on other data"):
        train(config)
    with pytest.raises(MetaFunError, match="changed since training"):
        evaluate(config.workdir)
    assert train(classes()).step == 20


@pytest.mark.slow
def test_raising_steps_starts_a_new_cycle_that_learns(copy):
    progress = train(configure(workdir=copy, **REGRESSION | {"steps": 1500}))
    assert (progress.cycle_start, progress.step) == (600, 1500) and progress.best_step > 600
    for kind in ("linear", "cosine"):
        rates = schedule(TrainingConfig(steps=800, schedule=kind), 600)(np.arange(600, 800))
        assert rates.max() == pytest.approx(1e-3) and 0 < rates.min() < 1e-5


def test_a_run_keeps_a_mean_of_its_weights_that_turns_into_a_moving_average(classes):
    config = classes(average_decay=0.75, steps=7, schedule="constant")
    trainer, history = Trainer(config, None, None), []
    state, inputs = trainer.state, trainer.stepper.inputs(range(7))
    for _ in range(7):
        state = trainer.stepper.advance(state, inputs, 1)
        history.append(jax.tree.map(np.array, state.weights))
    # The plain mean lasts while it gives a new step more than 1 - 0.75 of the weight.
    shares = [0.75**3 / 4] * 4 + [0.25 * 0.75**2, 0.25 * 0.75, 0.25]
    average = jax.tree.map(lambda *arrays: np.average(arrays, 0, shares), *history)
    train(config)
    assert_close(saved(config.workdir)[0]["latest"], average, 1e-5)
    with pytest.raises(AssertionError):
        assert_close(history[-1], average, 1e-3)


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_only_matrices_decay_and_the_weights_on_x_decay_more(tmp_path, optimizer):
    rates = {"learning_rate": 0.1, "weight_decay": 0.5, "input_decay": 3, "schedule": "constant"}
    sizes = {"hidden_dim": 16, "repr_dim": 16, "num_layers": 2}  # The least that Muon takes.
    trainer = Trainer(
        configure(workdir=tmp_path, optimizer=optimizer, **rates, **sizes), None, None
    )
    weights, optimizer = random_weights(trainer.structure), trainer.stepper.optimizer
    params = {name: weights[name] for name in trainer.structure.trainable}
    # With no gradient, all that moves a weight is its decay.
    zeros = jax.tree.map(np.zeros_like, params)
    updates, _ = jax.jit(optimizer.update)(zeros, trainer.state.optimizer, params)
    decays = {
        name: 3.5 if name.endswith("x_weights") else 0.5 if np.ndim(param) > 1 else 0
        for name, param in params.items()
    }
    assert set(decays.values()) == {0, 0.5, 3.5}
    assert_close(updates, {name: -0.1 * decays[name] * params[name] for name in params}, 1e-5)


@pytest.mark.slow
def test_early_stopping_keeps_the_best(classes):
    progress = train(classes(steps=1000, patience=2))
    assert progress.step == progress.best_step + 20 < 1000
    assert train(classes(steps=1000, patience=2)).step == progress.step


@pytest.mark.slow
def test_training_on_val_keeps_the_final_weights(classes, capsys):
    progress = train(config := classes(train_on_val=True))
    assert "train: 1,200 rows, 20 classes" in capsys.readouterr().err
    items, best_step = saved(config.workdir)
    assert best_step == 20 and progress.rows[-1].keys() == {
        "step",
        "loss",
        "learning_rate",
        "gradient_norm",
        *TIMES,
    }
    np.testing.assert_equal(items["best"], items["latest"])


def test_fine_tuning_starts_from_the_other_runs_weights(classes, classification_run):
    train(config := classes(init_from=classification_run))
    np.testing.assert_equal(
        saved(config.workdir)[0]["initial"], saved(classification_run)[0]["best"]
    )
    with pytest.raises(MetaFunError, match="do not fit this model"):
        train(classes(init_from=classification_run, hidden_dim=3, workdir=config.workdir / "wider"))


@pytest.mark.slow
def test_data_too_large_for_the_device_trains_alike_from_the_host(
    classes, classification_run, monkeypatch
):
    monkeypatch.setattr(feed, "device_budget", lambda: 0)
    config = classes()
    assert Trainer(config, None, None).stepper.feed.on_host
    train(config)
    assert_close(metrics(config.workdir), metrics(classification_run))


def test_steps_move_nothing_to_or_from_the_host_and_fuse_without_change(classes):
    states = []
    for fused in (False, True):
        trainer = Trainer(classes(), None, None)
        stepper, start = trainer.stepper, trainer.state
        stepper.fused = fused
        with jax.transfer_guard("disallow"):
            states.append(stepper.advance(start, stepper.inputs(range(3)), 3))
        assert start.step.is_deleted() and states[-1].step == 3  # The state is donated.
    assert_close(states[0].loss_sum, states[1].loss_sum)


def test_a_run_traces_its_loss_once(classes, monkeypatch):
    chex.clear_trace_counter()
    monkeypatch.setattr(Model, "loss", chex.assert_max_traces(Model.loss, n=1))
    assert train(classes()).step == 20


@pytest.mark.parametrize("data", ["gp:rbf", "features"])
@pytest.mark.parametrize("compute_dtype", ["float32", "bfloat16"])
def test_the_step_lowers_for_cuda_and_tpu(tmp_path, features_file, data, compute_dtype):
    data = features_file if data == "features" else data
    trainer = Trainer(
        configure(workdir=tmp_path, data=data, compute_dtype=compute_dtype), None, None
    )
    item = next(trainer.stepper.feed.inputs([0]))
    traced = trainer.stepper.many_steps.trace(trainer.state, item, 10)
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "stablehlo.while" in text and "callback" not in text and "lapack" not in text
        # Only products are rounded: no array is bfloat16, and distances keep full precision.
        assert ("lhs_precision_type = bf16" in text) == (compute_dtype == "bfloat16")
        assert "xbf16>" not in text and "precision = [HIGHEST, HIGHEST]" in text
