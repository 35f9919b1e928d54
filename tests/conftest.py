import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

# Tests and the processes that they start share compiled programs, and leave the user's cache alone.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", tempfile.mkdtemp(prefix="metafun-tests-"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

settings.register_profile(
    "quick",
    max_examples=20,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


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
