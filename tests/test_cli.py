"""Flags, flag files and one-line errors."""

from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import blobs

from metafun_jax import MetaFunError, configure
from metafun_jax.cli import flags, main, train
from metafun_jax.config import Range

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
    assert resolved["steps"] == int(given.get("steps", resolved["steps"]))
    assert given.keys() - {"preset"} <= resolved.keys()


@pytest.mark.parametrize("command", main.COMMANDS)
def test_help(cli, command):
    code, out, _ = cli(command, "--help")
    assert code == 0 and out.startswith(f"usage: metafun {command}")
    assert max(map(len, out.splitlines())) <= 100
    assert command in cli("--help")[1]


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
