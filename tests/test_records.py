"""A run's record holds all its options, so the defaults are free to change."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from metafun_jax import MetaFunError, configure
from metafun_jax.config import DataConfig, RegressorConfig, TrainingConfig
from metafun_jax.config.models import MODELS
from metafun_jax.config.options import option_types
from metafun_jax.data.dataset import Spec
from metafun_jax.runs.directory import Record, with_first_defaults
from metafun_jax.runs.migrations import ADDED_OPTIONS

STORED = Path(__file__).with_name("stored_runs")
# The options of the baselines in 0.1.0. Stored runs show those of MetaFun.
_CLASSIFIER = "normalize dropout label_smoothing"
FIRST_OPTIONS = {
    ("maml", "regression"): "num_iters step_size hidden_dim num_layers",
    ("maml", "classification"): f"{_CLASSIFIER} num_iters step_size",
    ("cnp", "regression"): "hidden_dim num_layers min_std",
    ("anp", "regression"): "hidden_dim num_layers min_std heads self_attention_layers",
    ("protonet", "classification"): _CLASSIFIER,
    ("leo", "classification"): f"{_CLASSIFIER} num_iters step_size latent_dim finetune_steps "
    "finetune_step_size kl_weight encoder_weight orthogonality_weight",
    ("metaoptnet", "classification"): f"{_CLASSIFIER} num_iters svm_c",
}


@pytest.fixture
def set_default(monkeypatch):
    def change(group, name, value):
        (field,) = (each for each in dataclasses.fields(group) if each.name == name)
        monkeypatch.setattr(field, "default", value)

    return change


def begin(workdir, custom_model=False, **options):
    """Writes the record that training would."""
    config = configure(workdir=workdir, **options)
    Record(config, Spec(config.task, (1,), 1), "", custom_model).write()
    return Record.read(workdir)


def edit(workdir, change):
    stored = json.loads((path := workdir / "config.json").read_text())
    change(stored)
    path.write_text(json.dumps(stored))


@pytest.mark.parametrize(
    "run", sorted(STORED.glob("*/*/run")), ids=lambda p: "-".join(p.parts[-3:-1])
)
def test_a_stored_run_ignores_new_defaults(run, set_default):
    before = Record.read(run).config
    set_default(TrainingConfig, "log_every", 7)
    set_default(TrainingConfig, "profile", True)
    set_default(RegressorConfig, "num_iters", 9)
    after = Record.read(run).config
    assert after == before and (after.training.log_every, after.training.profile) == (0, False)
    assert configure(workdir="new").training.log_every == 7


@pytest.mark.parametrize(("name", "task"), FIRST_OPTIONS)
def test_each_later_option_of_a_baseline_has_a_frozen_value(name, task):
    later = option_types(MODELS[name][task].config).keys() - FIRST_OPTIONS[name, task].split()
    assert later <= ADDED_OPTIONS.keys()


def test_the_same_command_resumes_a_run_from_before_an_option_existed(tmp_path):
    def forget(stored):
        del stored["options"]["empty_contexts"]
        stored["defaulted"].remove("empty_contexts")

    begin(tmp_path)
    edit(tmp_path, forget)
    config = with_first_defaults(configure(workdir=tmp_path))
    assert config.data.empty_contexts == 0
    Record.read(tmp_path).check_resumes(config, False)


def test_a_record_that_lacks_an_option_is_damaged(tmp_path):
    begin(tmp_path)
    edit(tmp_path, lambda stored: stored["options"].pop("damping"))
    with pytest.raises(MetaFunError, match=r"damaged.*damping"):
        Record.read(tmp_path)


def test_the_same_command_resumes_after_defaults_change(tmp_path, set_default, monkeypatch, cli):
    record = begin(tmp_path, data="custom:regression", num_iters=2)
    set_default(TrainingConfig, "steps", 9000)
    set_default(RegressorConfig, "hidden_dim", 32)
    set_default(DataConfig, "standardize", False)
    config = configure(workdir=tmp_path, data="custom:regression", num_iters=2)
    with pytest.raises(MetaFunError, match=r"--steps=2000 \(now 9000\), --hidden_dim=64 \(now 32"):
        record.check_resumes(config, False)

    trained = []

    def stop_at_the_trainer(config, *_):
        trained.append(config)
        raise MetaFunError("stopped")

    monkeypatch.setattr("metafun_jax.training.loop.Trainer", stop_at_the_trainer)
    for _ in range(2):  # Resuming writes the record again.
        _, _, err = cli(
            "train", f"--workdir={tmp_path}", "--data=custom:regression", "--num_iters=2"
        )
        assert "stopped" in err and "--standardize=true --steps=2000 --hidden_dim=64" in err
        assert trained[-1] == record.config
        dataclasses.replace(record, config=trained[-1]).write()


@pytest.mark.parametrize(
    "first, second, difference",
    [
        ({"hidden_dim": 9}, {}, "--hidden_dim=9"),
        ({}, {"hidden_dim": 9}, "--hidden_dim=64"),
        ({"preset": "paper"}, {}, "--optimizer=adam"),
        ({}, {"preset": "paper"}, "--optimizer=muon"),
        ({}, {"model": "cnp"}, "--model=metafun"),
    ],
)
def test_a_choice_is_never_taken_for_a_new_default(tmp_path, first, second, difference):
    record = begin(tmp_path, **first)
    config = with_first_defaults(configure(workdir=tmp_path, **second))
    with pytest.raises(MetaFunError, match=difference):
        record.check_resumes(config, False)


def test_steps_may_be_raised_by_a_flag_or_in_python(tmp_path):
    record = begin(tmp_path)
    longer = configure(workdir=tmp_path, steps=20_000)
    replaced = dataclasses.replace(configure(workdir=tmp_path), training=longer.training)
    for config in (longer, replaced):
        assert with_first_defaults(config).training.steps == 20_000
        record.check_resumes(config, False)


def test_an_earlier_record_names_the_values_to_give(tmp_path, set_default):
    shutil.copy(STORED / "1/regressor/run/config.json", tmp_path)
    record = Record.read(tmp_path)
    options = record.config.options()
    damping = options.pop("damping")
    set_default(RegressorConfig, "damping", not damping)
    with pytest.raises(MetaFunError, match=r"--damping=true \(now false\); to resume it, give"):
        record.check_resumes(with_first_defaults(configure(workdir=tmp_path, **options)), False)
    record.check_resumes(configure(workdir=tmp_path, damping=damping, **options), False)


def test_a_run_with_an_option_that_is_now_refused_opens_and_resumes(tmp_path):
    begin(tmp_path, False, decoder="none")
    edit(tmp_path, lambda stored: stored["options"].update(repr_dim=16))
    Record.read(tmp_path).check_resumes(configure(workdir=tmp_path, decoder="none"), False)
