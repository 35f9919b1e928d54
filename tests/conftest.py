import atexit
import os
import shutil
import tempfile

import numpy as np
import pytest
import shape_checks
from hypothesis import HealthCheck, settings

import metafun_jax

# Tests and the processes that they start share compiled programs, and leave the user's cache alone.
# JAX reads this on import, so whatever imports JAX is imported late in this file.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="metafun-tests-")
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# Tiny models take longer to compile than to run. This leaves XLA's rewrites of a program on, and
# turns off LLVM's tuning of the machine code. Set XLA_FLAGS= to compile as users do.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

settings.register_profile(
    "quick",
    max_examples=20,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# These tests check shape annotations. The others run the code as users do, so that they see the
# package's own errors for a wrong shape.
CHECKED_TESTS = (
    "metafun_jax/",
    "tests/test_annotations.py",
    "tests/test_baselines.py",
    "tests/test_composing.py",
    "tests/test_core.py",
    "tests/test_golden.py",
    "tests/test_images_backbone.py",
    "tests/test_likelihoods.py",
    "tests/test_process.py",
    "tests/test_properties.py",
    "tests/test_scoring.py",
    "tests/test_stored_runs.py",
)
shape_checks.install()

# Whole files and single tests that count as marked `slow`, by how their names begin.
SLOW_TESTS = (
    "tests/test_accelerators.py::test_a_gpu_takes_the_same_steps",
    "tests/test_accelerators.py::test_eval_takes_the_cpu",
    "tests/test_accelerators.py::test_flops_are_counted",
    "tests/test_baselines.py::test_maml_trains",
    "tests/test_buckets.py",
    "tests/test_core.py::test_importing_has_no_side_effects",
    "tests/test_docs.py::test_the_examples_run",
    "tests/test_embed.py",
    "tests/test_examples.py",
    "tests/test_faults.py",
    "tests/test_images_predict.py::test_regression_arrays",
    "tests/test_in_memory.py::test_a_frame_gives",
    "tests/test_leaks.py",
    "tests/test_own_code.py::test_an_entry_of_a_comparison",
    "tests/test_own_code.py::test_every_command_of_a_run",
    "tests/test_precision.py::test_bfloat16_rounds_and_still_trains",
    "tests/test_precision.py::test_training_and_validation_are_exact",
    "tests/test_predictor.py::test_a_model_with_no_std",
    "tests/test_predictor.py::test_an_export_runs_at_any_size",
    "tests/test_sharding.py",
    "tests/test_studies.py",
    "tests/test_tables_frequencies.py",
    "tests/test_tables_predict.py::test_classes_within_tasks",
    "tests/test_unfamiliar.py",
)


def pytest_itemcollected(item):
    if item.nodeid.startswith(SLOW_TESTS):
        item.add_marker("slow")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    shape_checks.switch(on=item.nodeid.startswith(CHECKED_TESTS))


@pytest.fixture
def cli(capsys):
    """Runs `metafun` in this process. Returns its exit code, stdout and stderr."""
    from metafun_jax.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
            code = 0
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def regression_run(tmp_path_factory):
    """A short default run on sinusoids. Tests that change it take a copy."""
    from helpers import REGRESSION

    return _train(tmp_path_factory.mktemp("regression"), **REGRESSION)


@pytest.fixture(scope="session")
def features_file(tmp_path_factory):
    from helpers import blobs

    path = tmp_path_factory.mktemp("features") / "features.npz"
    x, y = blobs(classes=25, size=60)
    np.savez(path, x=x, y=y)
    return path


@pytest.fixture(scope="session")
def classification_run(tmp_path_factory, features_file):
    from helpers import CLASSIFICATION

    return _train(tmp_path_factory.mktemp("classes"), data=features_file, **CLASSIFICATION)


def _train(workdir, **options):
    metafun_jax.train(metafun_jax.configure(workdir=workdir, **options))
    return workdir
