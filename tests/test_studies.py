"""The studies and the paper's script from end to end, on tiny runs."""

import json
import pickle
import runpy
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import metafun_jax
from metafun_jax.cli import flags
from metafun_jax.cli.compare import read_entries
from metafun_jax.config.resolve import TRAIN_OPTIONS
from metafun_jax.config.studies import StudyConfig
from metafun_jax.errors import Interrupted
from metafun_jax.evaluation import cache
from metafun_jax.runs.directory import Record
from metafun_jax.studies import jobs, plan
from metafun_jax.training import reporting

EXPERIMENTS = Path(__file__).parents[1] / "experiments"
TINY = {"steps": 4, "eval_every": 2, "eval_episodes": 16, "episodes": 16, "batch_size": 2}
SINUSOID = TINY | {"hidden_dim": 4, "num_layers": 1, "shots": 5, "optimizer": "adam"}
MODELS = {
    "T1": {"model": "maml", "num_iters": 1},
    "=$a|b$": {"model": "maml", "num_iters": 1, "step_size": 1e9, "learning_rate": 1e9},
}


def as_flags(options):
    return [f"--{name}={value}" for name, value in options.items()]


def forbid(monkeypatch, *steps):
    for module, name in steps:
        monkeypatch.setattr(module, name, lambda *_, name=name, **__: pytest.fail(f"{name} ran"))


TRAINING, SCORING = (jobs, "train"), (cache, "_compute")


@pytest.fixture(scope="module", autouse=True)
def quickly():
    """Optimising programs and drawing each run's own figures would take most of the time here."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reporting.Reporter, "finish", lambda *_: None)
        yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(EXPERIMENTS / "paper_study.py"))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A comparison of MAML with one and two steps. Its entries are named as a sweep's are."""
    workdir = tmp_path_factory.mktemp("study")
    models = {f"T{count}": {"model": "maml", "num_iters": count} for count in (1, 2)}
    return workdir, metafun_jax.compare(workdir, models, seeds=(0, 1), **SINUSOID)


def test_compare_reports_what_eval_gives_each_seed(study):
    workdir, report = study
    first, second = report.table.to_dict("records")
    mse = [metafun_jax.evaluate(workdir / f"T1/seed{s}", episodes=16)["mse"] for s in (0, 1)]
    assert first["score"] == pytest.approx(np.mean(mse))
    assert first["score_ci95"] == pytest.approx(12.706 * abs(mse[0] - mse[1]) / 2, rel=1e-3)
    assert second["difference"] == pytest.approx(second["score"] - first["score"])
    assert (first["interval_over"], first["seeds"], first["shots"]) == ("seeds", 2, "5")
    assert first["parameters"] >= 13 and first["train_seconds"] > 0
    assert Record.read(workdir / "T1/seed1").config.data.split_seed == 0
    assert pd.read_csv(workdir / "compare.csv").score.tolist() == pytest.approx(report.table.score)
    assert (workdir / "compare.png").stat().st_size


def test_a_finished_study_neither_trains_nor_scores_again(study, cli, tmp_path, monkeypatch):
    workdir, report = study
    moved = shutil.copytree(workdir, tmp_path / "moved")
    for count in (1, 2):
        (tmp_path / f"T{count}.flags").write_text(f"--model=maml\n--num_iters={count}\n")
    command = ["compare", f"--workdir={moved}", f"--models={tmp_path}/T1.flags,{tmp_path}/T2.flags"]
    command += as_flags(SINUSOID)
    code, _, err = cli(*command, "--seeds=0", "--hidden_dim=5")
    assert code == 1 and "--hidden_dim=4 (now 5)" in err
    forbid(monkeypatch, TRAINING, SCORING)
    assert cli(*command, "--seeds=0,1")[:2] == (0, report.text + "\n")
    assert "one seed, 95% intervals are over episodes" in cli(*command, "--seeds=1")[1]


def test_a_late_signal_stops_the_study_and_a_diverged_entry_does_not(study, tmp_path, monkeypatch):
    shutil.copytree(study[0] / "T1", tmp_path / "T1")
    options = SINUSOID | {"seeds": (0,), "steps": 6}
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(reporting.Reporter, "finish", lambda *_: signal.raise_signal(signal.SIGTERM))
        metafun_jax.compare(tmp_path, MODELS, **options)
    assert not (tmp_path / "=$a|b$").exists()
    report = metafun_jax.compare(tmp_path, MODELS, **options)
    assert report.table.diverged.tolist() == [0, 1]
    assert r"| =\$a\|b\$ | diverged" in report.text
    assert pd.read_csv(tmp_path / "compare.csv").entry[1] == "'=$a|b$"
    forbid(monkeypatch, TRAINING)
    assert metafun_jax.compare(tmp_path, MODELS, **options).text == report.text


def test_the_curve_of_a_run_is_its_score_at_each_count(study, cli, monkeypatch):
    run = study[0] / "T1/seed0"
    forbid(monkeypatch, TRAINING)
    code, out, _ = cli("iterations", f"--workdir={run}", "--episodes=16", "--shots=5")
    table = pd.read_csv(run / "iterations.csv")
    assert code == 0 and table.num_iters.tolist() == [0, 1, 2]
    past = metafun_jax.evaluate(run, episodes=16, num_iters=2)
    assert (table.score[2], table.score_ci95[2]) == pytest.approx((past["mse"], past["mse_ci95"]))
    assert set(zip(table.trained_iters, table.loss, strict=True)) == {(1, "last-iteration")}
    assert table.adapt_flops[2] == pytest.approx(2 * table.adapt_flops[1], rel=0.1)
    assert (table[["adapt_ms", "predict_ms", "compile_seconds", "peak_bytes"]] > 0).all(axis=None)
    assert f"T = {table.num_iters[table.recommended].item()} is the smallest" in out
    assert (run / "iterations.png").stat().st_size


def test_a_sweep_scores_each_model_at_its_own_count(study, monkeypatch):
    workdir, compared = study
    forbid(monkeypatch, TRAINING)
    options = SINUSOID | {"model": "maml", "counts": (2, 1), "seeds": (0, 1), "max_iters": 2}
    table = metafun_jax.iterations(workdir, **options).table
    own = table[table.num_iters == table.trained_iters]
    assert own.score.tolist() == pytest.approx(compared.table.score.tolist(), rel=1e-5)
    assert (len(table), own.recommended.sum(), table.recommended.sum()) == (6, 1, 1)


def test_the_figures_use_the_runs_of_a_comparison(study, script, tmp_path, monkeypatch):
    shutil.copytree(study[0] / "T1/seed1", tmp_path / "maml/seed1")
    forbid(monkeypatch, TRAINING)
    common = [f"--workdir={tmp_path}", "--models=maml"]
    script["main"](["sinusoid", *common])
    script["main"](["context", *common, "--eval_shots=2,9", "--episodes=16"])
    assert pd.read_csv(tmp_path / "context.csv").shots.tolist() == [2, 9]
    assert {path.name for path in tmp_path.glob("*.png")} == {"sinusoid.png", "context.png"}


def test_each_ablation_changes_what_it_names(script, tmp_path):
    entries = read_entries([f"{EXPERIMENTS}/ablations/{n}.flags" for n in script["ABLATIONS"]])
    shared = script["_flag_file"]("ablations/common") | {"data": "leo:features"}
    planned = plan.plan(StudyConfig(tmp_path), entries, shared)
    full, *others = (seeds[0].config.options() for seeds in planned.values())
    assert [{k: v for k, v in other.items() if v != full[k]} for other in others] == [
        {"pooling": "deep_kernel", "step_size": 0.1},
        {"pooling": "se_kernel", "step_size": 0.1},
        {"update": "gradient"},
        {"decoder": "none", "repr_dim": 64, "dropout": 0.0, "orthogonality_weight": 0.0},
        {"num_iters": 1},
    ]


def test_search_survives_divergence_and_retrains_the_winner(tmp_path, cli, monkeypatch):
    pytest.importorskip("optuna")
    (space := tmp_path / "space.json").write_text(json.dumps({"step_size": [0.02, 1e9]}))
    root = tmp_path / "search"
    options = SINUSOID | {
        "model": "maml",
        "num_iters": 2,
        "seeds": (0,),
        "space": space,
        "trials": 3,
    }
    report = metafun_jax.search(root, **options)
    trials = report.trials
    assert set(trials.diverged) == {True, False}
    assert trials.diverged.tolist() == (trials.step_size == 1e9).tolist()

    (final,) = root.glob("final/*/seed0")
    written = flags.parse(TRAIN_OPTIONS, [f"--flagfile={root / 'best.flags'}"])
    config = metafun_jax.configure(workdir=final, **written)
    assert config == Record.read(final).config
    assert config.data.train_on_val and config.model.step_size == 0.02
    assert config.training.steps == max(trials.best_step.iloc[0], 1)

    forbid(monkeypatch, TRAINING, SCORING)
    assert metafun_jax.search(root, **options).text == report.text
    space.write_text(json.dumps({"step_size": [0.5]}))
    with pytest.raises(metafun_jax.MetaFunError, match="not this search's space"):
        metafun_jax.search(root, **options)


def test_the_tables_run_on_files_in_leo_s_layout(script, tmp_path, capsys):
    pytest.importorskip("optuna")
    (folder := tmp_path / "tieredImageNet/center").mkdir(parents=True)
    random = np.random.default_rng(0)
    for split in ("train", "val", "test"):
        keys = np.array([f"{i}-{split}{i % 5}-{i}.JPEG" for i in range(20)], "S")
        content = {"keys": keys, "embeddings": random.normal(size=(20, 6)).astype("f")}
        (folder / f"{split}_embeddings.pkl").write_bytes(pickle.dumps(content, 2))
    options = TINY | {"hidden_dim": 4, "repr_dim": 4, "num_layers": 1, "num_iters": 1, "queries": 1}
    options |= {"embeddings": tmp_path, "tables": "tieredImageNet/center", "columns": 1}
    options |= {"methods": "attention,deep_kernel", "trials": 1, "seeds": 0}
    script["main"](["tables", f"--workdir={tmp_path / 'out'}", *as_flags(options)])
    table = pd.read_csv(tmp_path / "out/tables.csv")
    assert table.settings.tolist() == ["published recipe", "search (--trials=1)"]
    assert table.published_percent.tolist() == [67.72, 67.27]
    assert "search (--trials=1)" in capsys.readouterr().out
    cells = tmp_path / "out/tieredImageNet/center"
    (run,) = cells.glob("attention_1shot/*/seed0")
    recipe = Record.read(run).config
    assert recipe.training.learning_rate == 5.55e-5 and recipe.data.train_on_val
    assert table.accuracy[1] == pd.read_csv(cells / "deep_kernel_1shot/search.csv").score[0]
