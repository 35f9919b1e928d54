"""Flags, flag files and one-line errors."""

import importlib
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import blobs, start

from metafun_jax import MetaFunError, Model, configure
from metafun_jax.cli import flags, main, train
from metafun_jax.config import DataConfig, Range, TrainingConfig
from metafun_jax.config.models import MODELS
from metafun_jax.config.options import option_types
from metafun_jax.config.sources import SOURCES
from metafun_jax.runs.build import model_class

EXPERIMENTS = Path(__file__).parents[1] / "experiments"


@pytest.fixture
def features(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("features.npz", **dict(zip("xy", blobs(), strict=True)))


def resolve(*arguments):
    return configure(**flags.parse(train.OPTIONS, ["--workdir=run", *arguments]))


def test_later_wins(features):
    recipe = [f"--flagfile={EXPERIMENTS}/paper/tiered_5shot_kernel.flags", "--data=features.npz"]
    config = resolve("--dropout=0.5", *recipe, "--num_iters", "7", "--anytime")
    assert config.model.hidden_dim == 128  # The preset over the default.
    assert config.model.pooling == "deep_kernel"  # The file over the preset.
    assert config.model.dropout == 0.148  # The file over an earlier flag.
    assert (config.model.num_iters, config.model.anytime) == (7, True)
    assert config.data.shots == Range(5, 5)
    assert Path(config.data.data).is_absolute()


@pytest.mark.parametrize("path", sorted(EXPERIMENTS.rglob("*.flags")), ids=lambda path: path.stem)
def test_every_flag_file_resolves(features, path):
    data = "omniglot" if path.stem.startswith("omniglot") else "features.npz"
    data = "gp:rbf" if path.parent.name == "regressor" else data
    given = flags.parse(train.OPTIONS, [f"--data={data}", f"--flagfile={path}"])
    resolved = configure(workdir="run", **given).options()
    lines = [line for line in path.read_text().splitlines() if line.startswith("--")]
    assert lines
    for line in lines:
        name, _, text = line[2:].partition("=")
        if not text:
            assert resolved[name.removeprefix("no")] == (not name.startswith("no"))
        elif name != "preset":
            value = resolved[name]
            assert value == float(text) if isinstance(value, float) else str(value) == text


@pytest.mark.parametrize("command", main.COMMANDS)
def test_help(cli, command):
    code, out, _ = cli(command, "--help")
    assert code == 0 and out.startswith(f"usage: metafun {command}")
    assert max(map(len, out.splitlines())) <= 100
    assert command in cli("--help")[1]


@pytest.mark.parametrize(
    "arguments, shown",
    [
        ("", "--optimizer=muon --schedule=linear --steps=12000 --hidden_dim=64 --ways --svm_c"),
        ("--data=gp:rbf --model=anp", "--steps=14000 --learning_rate=0.001 --heads=4 --num_iters"),
        ("--data=features.npz", "--optimizer=adam --steps=1000 --hidden_dim=16 --ways=5 --loss"),
        ("--preset=paper --steps=7", "--schedule=constant --steps=7 --loss=mse --min_std"),
        ("--data=gs://bucket/a.npz", "--steps=1000"),
    ],
)
def test_help_shows_what_the_run_would_get(features, cli, monkeypatch, arguments, shown):
    monkeypatch.setattr("metafun_jax.files._in_bucket", lambda url: pytest.fail(f"asked {url}"))
    code, out, _ = cli("train", *arguments.split(), "--help")
    listed = [line.split()[0] for line in out.splitlines() if line.startswith("  --")]
    assert code == 0 and set(shown.split()) <= set(listed)
    assert sum(flag.startswith("--steps") for flag in listed) == 1


def test_help_is_given_beside_a_mistake(cli):
    code, out, _ = cli("train", "--data=absent.csv", "--help")
    assert code == 0 and "absent.csv does not exist" in out and "--steps=12000" in out


@pytest.mark.slow
def test_help_imports_no_jax():
    script = "from metafun_jax.cli.main import main; import sys; main(); print(*sys.modules)"
    out, err = start(
        "train", "--data=omniglot", "--model=leo", "--help", script=script
    ).communicate()
    assert "--latent_dim=64" in out, err
    assert not {"jax", "numpy", "pandas"} & set(out.splitlines()[-1].split())


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("fit", "'fit' is not a command"),
        ("train", "--workdir is required"),
        ("eval --workdir=nowhere", "nowhere is not a run directory"),
        ("eval --workdir=run --steps=3", "--steps is not a flag"),
        ("train --workdir=run --num_iter=3", "try --num_iters"),
        ("train --workdir=run stray", "'stray' is not a flag"),
        ("train --workdir=run --flagfile=absent.flags", "absent.flags"),
        ("train --workdir=run --data=absent.npz", "absent.npz does not exist"),
        ("train --workdir=run --data=gp:cubic", "gp:matern"),
        ("train --workdir=run --data=leo:absent", "train_embeddings.pkl does not exist"),
        ("train --workdir=run --steps=0", "--steps=0 must be at least 1"),
        ("train --workdir=run --batch_size=-4", "--batch_size=-4 must be at least 1"),
        ("train --workdir=run --steps=many", "not a whole number"),
        ("train --workdir=run --learning_rate=nan", "not a finite number"),
        ("train --workdir=run --shots=5:2", "not N or MIN:MAX"),
        ("train --workdir=run --pooling=max", "not one of multiscale"),
        ("train --workdir=run --repr_dim=30", "multiple of twice heads"),
        ("train --workdir=run --ways=3", "--ways has no effect"),
        ("train --workdir=run --dropout=0.1", "--dropout does not apply"),
        ("train --workdir=run --embedding_layers=2", "no effect with --pooling=multiscale"),
        ("train --workdir=run --noanytime --warm_starts=0.3", "--warm_starts has no effect"),
        ("train --workdir=run --loss=mse --min_std=0.1", "--min_std has no effect"),
        (
            "train --workdir=run --data=features.npz --train_on_val --patience=2",
            "--patience has no",
        ),
        ("train --workdir=run --decoder=none --repr_dim=16", "--repr_dim has no effect"),
        ("train --workdir=run --preset=paper --input_decay=3", "--input_decay has no effect"),
        ("train --workdir=run --model=cnp --num_iters=2", "does not apply to --model=cnp"),
        ("train --workdir=run --init_from=nowhere", "nowhere is not a run directory"),
        ("train --workdir=run --shots=90000 --batch_size=60000", "too large"),
        ("train --workdir=run --data=features.npz --shots=12", "too few rows for --shots=12"),
        ("train --workdir=run --data=features.npz --ways=12", "too few for --ways=12"),
        ("train --workdir=features.npz", "features.npz"),
    ],
)
def test_a_mistake_gets_one_line_before_anything_compiles(features, cli, arguments, message):
    events = []

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    code, out, err = cli(*arguments.split())
    jax.monitoring.unregister_event_duration_listener(listen)
    error = err[err.index("error: ") :]
    assert (code, out) == (1, "") and message in error and error.count("\n") == 1
    assert not [event for event in events if "backend_compile" in event]
    assert not Path("run/config.json").exists()


def test_python_options_are_checked_as_flags_are():
    with pytest.raises(MetaFunError, match="try --learning_rate"):
        configure(workdir="run", learning_rat=0.1)
    with pytest.raises(MetaFunError, match="not a whole number"):
        configure(workdir="run", steps=2.5)
    assert configure(workdir="run", shots=(2, 4), steps=np.int64(3)).data.shots == Range(2, 4)


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.name)
def test_records_name_real_modules_and_options(source):
    assert callable(importlib.import_module(f"metafun_jax.data.{source.module}").load)
    shared = option_types(DataConfig) | option_types(TrainingConfig)
    for task, defaults in source.defaults.items():
        assert defaults.keys() <= shared.keys()
        for name in (name for name, tasks in MODELS.items() if task in tasks):
            config = MODELS[name][task].config
            assert config.defaults(source).keys() <= (shared | option_types(config)).keys()
            assert issubclass(model_class(name, task), Model)
