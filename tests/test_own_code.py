"""--model_factory and --episode_fn."""

import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

MINE = """
import jax
from metafun_jax import Episode, numpy_episodes
from metafun_jax.models.baselines import CNP

def model(config, spec, rngs):
    import my_sizes
    return CNP(spec.x_dim, spec.y_dim, my_sizes.narrow(config), rngs=rngs)

def lines(key, split):
    x = jax.random.normal(key, (7, 1))
    return Episode(x[:3], 2 * x[:3], x[3:], 2 * x[3:])

@numpy_episodes
def host_lines(rng, split):
    x = rng.normal(size=(rng.integers(6, 8), 1))
    return Episode(x[4:], 2 * x[4:], x[:4], 2 * x[:4])

number = 3
"""
SIZES = "import dataclasses\nnarrow = lambda config: dataclasses.replace(config, hidden_dim=3)"
TRAIN = "--data=custom:regression --steps=2 --batch_size=2 --eval_episodes=4"
MODEL, EPISODES = "--model_factory=mine:model", "--episode_fn=mine:lines"


@pytest.fixture
def metafun(tmp_path, monkeypatch, cli):
    """Runs a command line in a folder that holds the user's modules."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    Path("mine.py").write_text(MINE)
    Path("my_sizes.py").write_text(SIZES)
    yield lambda line: cli(*shlex.split(line))
    for name in ("mine", "my_sizes"):
        sys.modules.pop(name, None)


def test_every_command_of_a_run_takes_them_and_the_run_stores_neither(metafun):
    code, _, err = metafun(f"train --workdir=run --model=cnp {TRAIN} {MODEL} {EPISODES}")
    assert code == 0 and "Training your model" in err, err
    assert "2 episodes of 3 context points and 4 targets" in err and "shots" not in err
    assert "mine:" not in Path("run/config.json").read_text()
    code, out, _ = metafun(err.splitlines()[-1].removeprefix("Next: metafun") + " --episodes=4")
    assert code == 0 and "mse" in out

    np.savez("task.npz", x=np.ones((3, 1)), y=np.ones((3, 1)))
    for command in (
        "predict --workdir=run --context=task.npz --target=task.npz --output=out.csv",
        "export --workdir=run --output=out.jax",
    ):
        code, _, err = metafun(command)
        assert code == 1 and "model_factory" in err
        assert metafun(f"{command} {MODEL}")[0] == 0


def test_an_entry_of_a_comparison_has_its_own_model(metafun):
    Path("own.flags").write_text(f"--model=cnp\n{MODEL}\n")
    study = "compare --workdir=study --models=cnp,own.flags --seeds=0 --episodes=4"
    code, _, err = metafun(f"{study} {TRAIN} --episode_fn=mine:host_lines")
    assert code == 0 and "2 to 3 context points and 4 targets" in err, err
    built_in, own = pd.read_csv("study/compare.csv").parameters
    assert own < built_in / 10


@pytest.mark.parametrize("study", ["iterations", "compare", "search"])
def test_a_study_gets_the_functions(metafun, monkeypatch, study):
    def report(model_factory, episode_fn, **_):
        return type("Report", (), {"text": f"{model_factory.__name__} {episode_fn.__name__}"})

    monkeypatch.setattr(f"metafun_jax.studies.{study}.{study}", report)
    assert metafun(f"{study} --workdir=study {MODEL} {EPISODES}")[1] == "model lines\n"


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--model_factory=mine", "is not MODULE:NAME"),
        ("--model_factory=mine.py:model", "is not MODULE:NAME"),
        ("--model_factory=.mine:model", "is not MODULE:NAME"),
        ("--model_factory=mien:model", "needs the module mien"),
        ("--model_factory=mine:modle", "has no modle"),
        ("--model_factory=mine:number", "is not a function of (config, spec, rngs)"),
        ("--model_factory=mine:host_lines", "is not a function of (config, spec, rngs)"),
        ("--episode_fn=mine:model", "is not a function of (key, split)"),
    ],
)
def test_a_bad_name_gets_one_line(metafun, flag, cause):
    code, _, err = metafun(f"train --workdir=run {flag}")
    assert code == 1 and cause in err and err.count("\n") == 1
    assert not Path("run").exists()
