"""The pieces of the studies that need no training."""

import json
import math
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from metafun_jax import MetaFunError, configure
from metafun_jax.config import Range
from metafun_jax.config.options import option_types
from metafun_jax.config.resolve import TRAIN_OPTIONS
from metafun_jax.config.studies import CompareConfig, IterationsConfig, SearchConfig, StudyConfig
from metafun_jax.core import iterate
from metafun_jax.evaluation.cache import STUDY
from metafun_jax.evaluation.seeds import over_seeds, paired, smallest_as_good
from metafun_jax.runs.lock import locked
from metafun_jax.studies import jobs, plan, search
from metafun_jax.studies.costs import count_flops
from metafun_jax.studies.report import markdown, with_interval
from metafun_jax.studies.space import default_space

NOISE = np.random.default_rng(0).normal(size=(6, 400))


def half_width(values):
    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def test_intervals_resample_seeds_or_else_what_is_independent():
    seeds = over_seeds(dict(enumerate(NOISE)), None)
    assert seeds == (pytest.approx(NOISE.mean()), pytest.approx(half_width(NOISE.mean(1))), "seeds")
    assert over_seeds({0: NOISE[0]}, None)[1:] == (pytest.approx(half_width(NOISE[0])), "episodes")
    by_task = over_seeds({0: NOISE[0]}, np.arange(400) // 40)
    assert by_task[1:] == (pytest.approx(half_width(NOISE[0].reshape(10, 40).mean(1))), "tasks")
    assert math.isnan(over_seeds({0: NOISE[0], 1: NOISE[1] + np.inf}, None).mean)


def test_differences_pair_the_seeds_that_both_have():
    difference = paired(
        {0: NOISE[0], 1: NOISE[1] + 2, 2: NOISE[2] + 2}, {1: NOISE[1], 2: NOISE[2]}, None
    )
    assert difference[:2] == pytest.approx((2, 0))


@pytest.mark.parametrize(("metric", "sign"), [("log_likelihood", 1), ("mse", -1)])
def test_the_smallest_good_count_is_judged_in_pairs(metric, sign):
    difficulty, jitter = 10 * NOISE[0], NOISE[1] - NOISE[1].mean()
    curve = {
        1: difficulty - 0.2,  # Within the unpaired interval, but worse in every episode.
        2: difficulty - 0.01 + jitter,
        3: difficulty,
        4: difficulty * np.nan,
    }
    candidates = {count: {0: sign * values} for count, values in curve.items()}
    assert smallest_as_good(candidates, metric, None) == (2, 3)
    assert smallest_as_good({4: candidates[4]}, metric, None) is None


@pytest.mark.parametrize("count", [1, 2, 7])
def test_flops_count_every_iteration(count):
    def adapt(matrix, r):
        return iterate(lambda r: r @ matrix, lambda total: total, r, 0.1, count)

    product = 2 * 8 * 256 * 256
    flops = count_flops(adapt, np.ones((256, 256), "f"), np.ones((8, 256), "f"))
    assert flops == pytest.approx(count * product, rel=0.02)


def test_flops_count_nested_and_empty_scans():
    def repeat(function, count):
        return jax.jit(lambda x: jax.lax.scan(lambda x, _: (function(x), None), x, length=count)[0])

    def square(x):
        return x @ x

    x, product = jnp.ones((64, 64)), 2 * 64**3
    assert count_flops(repeat(repeat(square, 3), 5), x) == pytest.approx(15 * product, rel=0.01)
    assert count_flops(repeat(repeat(square, 3), 0), x) == 0


def test_a_worker_puts_off_a_busy_run_and_takes_it_over(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "_POLL_SECONDS", 0.01)
    first, second = tmp_path / "a", tmp_path / "b"
    held, release, order = threading.Event(), threading.Event(), []

    def other_worker():
        with locked(first / STUDY):
            held.set()
            release.wait(60)

    def work(workdir):
        order.append(workdir)
        release.set()
        return workdir.name

    thread = threading.Thread(target=other_worker)
    thread.start()
    held.wait(60)
    done = jobs.share([first, second], work)
    thread.join()
    assert order == [second, first]
    assert list(done.items()) == [(first, "a"), (second, "b")]


def test_a_flag_reaches_the_entries_that_have_it(tmp_path):
    entries = {
        "attention": {"pooling": "attention", "steps": 9},
        "kernel": {"pooling": "se_kernel"},
        "cnp": {"model": "cnp"},
    }
    shared = {"steps": 5, "preset": "paper", "embedding_layers": 2, "num_iters": 7}
    planned = plan.plan(StudyConfig(tmp_path, seeds=(3, 4)), entries, shared)
    attention, kernel, cnp = (seeds[1].config for seeds in planned.values())
    assert (attention.model.embedding_layers, kernel.model.embedding_layers) == (2, 1)
    assert (kernel.model.num_iters, kernel.model.anytime) == (7, False)
    assert cnp == configure(
        workdir=tmp_path / "cnp/seed4", model="cnp", steps=5, seed=4, split_seed=0
    )
    assert attention.training.steps == 5


def test_entries_trained_on_other_sizes_are_scored_at_the_first_one_s(tmp_path):
    def episodes(*entries, **options):
        configs = [configure(workdir=tmp_path, **entry) for entry in entries]
        return plan.common_episodes(StudyConfig(**options), configs)

    assert [each.shots for each in episodes({"shots": 2}, {"shots": 9})] == [Range(2, 2)]
    assert [str(each.shots) for each in episodes({}, eval_shots="1,3:5")] == ["1", "3:5"]
    with pytest.raises(MetaFunError, match="differ in --data"):
        episodes({}, {"data": "gp:rbf"})


def test_the_authors_space_leaves_out_what_is_fixed_or_absent(tmp_path):
    flags = {"preset": "paper", "data": "leo:x", "pooling": "se_kernel", "num_iters": 2}
    space = default_space(flags, configure(workdir=tmp_path, **flags))
    assert space["learning_rate"] == {"low": 1e-5, "high": 1e-4}
    assert "orthogonality_weight" in space
    assert not space.keys() & {"num_iters", "step_size", "embedding_layers"}


def test_tpe_learns_from_earlier_trials_and_diverged_ones(tmp_path):
    pytest.importorskip("optuna")
    config, space = configure(workdir=tmp_path), {"step_size": {"low": 0.1, "high": 10.0}}
    searcher = search._Searcher(SearchConfig(sampler="tpe"), {}, config, space)
    for size in np.linspace(0.1, 10, 40):
        scores = {"mse": np.array([(size - 2) ** 2])} if size < 8 else {}
        searcher.known.append(search.Trial({"step_size": size}, {}, scores))
    drawn = [searcher._draw(index)["step_size"] for index in range(40, 50)]
    assert len(set(drawn)) == 10 and np.abs(np.subtract(drawn, 2)).mean() < 1


def test_no_study_flag_hides_a_training_flag():
    training = {name for group in TRAIN_OPTIONS for name in option_types(group)}
    for group in (CompareConfig, IterationsConfig, SearchConfig):
        assert option_types(group).keys() & training == {
            "workdir",
            "max_minutes",
        }  # The study's own.


def test_text_stays_text_in_markdown():
    table = markdown([{"entry": "a|b\n<i>*c*</i> _d_ e_f", "empty": ""}])
    assert table.splitlines()[2] == r"| a\|b \<i\>\*c\*\</i\> \_d\_ e_f |"
    assert with_interval(0.912345, 0.00312) == "0.9123 +- 0.0031"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare --models=metafun,nothing.flags", "neither a flag file"),
        ("compare --models=cnp,cnp", "two entries named"),
        ("compare --models=cnp,protonet", "does not do regression"),
        ("compare --models=cnp,anp --num_iters=2", "--num_iters applies to none"),
        ("compare --model=cnp", "--models=cnp"),
        ("compare --seed=1", "--seeds=1"),
        ("compare --seeds=1,1", "has a repeat"),
        ("compare --seeds=", "--seeds is empty"),
        ("compare --eval_ways=5", "no effect in regression"),
        ("compare --eval_shots=0", "at least 1"),
        ("compare --split=all", "training data"),
        ("compare --rank_by=accuracy", "--rank_by"),
        ("iterations", "give --counts"),
        ("iterations --steps=5", "--steps is for training"),
        ("iterations --counts=0", "at least 1"),
        ("iterations --counts=1,8 --max_iters=4", "raise --max_iters"),
        ("iterations --counts=1,2 --model=cnp", "does not iterate"),
        ("search --train_on_val", "--train_on_val"),
        ("search --space=nothing.json", "nothing.json"),
    ],
)
def test_bad_flags_are_refused_before_any_training(cli, tmp_path, arguments, message):
    code, out, err = cli(*arguments.split(), f"--workdir={tmp_path / 'study'}")
    assert (code, out) == (1, "")
    assert message in err.splitlines()[-1]
    assert not (tmp_path / "study").exists()


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ([], "must be an object"),
        ({"learnig_rate": [1]}, "no option"),
        ({"data": ["gp:rbf"]}, "no option"),
        ({"num_iters": []}, "list of choices"),
        ({"num_iters": [0, 1]}, "at least 1"),
        ({"num_iters": {"low": 1.5, "high": 3}}, "whole number"),
        ({"pooling": {"low": 1, "high": 3}}, "range is for numbers"),
        ({"l2_weight": {"low": 0, "high": 1, "log": True}}, "log scale"),
        ({"embedding_layers": [1, 2]}, "no effect"),
    ],
)
def test_a_bad_space_is_refused(cli, tmp_path, space, message):
    (path := tmp_path / "space.json").write_text(json.dumps(space))
    code, _, err = cli(
        "search", f"--workdir={tmp_path / 's'}", f"--space={path}", "--pooling=se_kernel"
    )
    assert code == 1
    assert message in err and str(path) in err
