"""A JAX trace, written where TensorBoard's profile plugin looks for it."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax

from metafun_jax.console import say
from metafun_jax.data import sharding
from metafun_jax.files import replacing
from metafun_jax.runs.directory import TENSORBOARD

PROFILED_STEPS = 10


@contextlib.contextmanager
def traced(workdir: Path, steps: range) -> Iterator[None]:
    """Traces the writer's process while it takes `steps`."""
    if not sharding.is_writer():
        yield
        return
    # The profiler's own writes are not atomic, and may not reach a bucket.
    with tempfile.TemporaryDirectory() as scratch:
        with jax.profiler.trace(scratch):
            yield
        for trace in Path(scratch).glob("plugins/profile/*/*"):
            folder = workdir / TENSORBOARD / trace.parent.relative_to(scratch).as_posix()
            folder.mkdir(parents=True, exist_ok=True)
            with replacing(folder / trace.name) as draft:
                shutil.copyfile(trace, draft)
    say(f"Wrote a trace of steps {steps[0]} to {steps[-1]} under {workdir / TENSORBOARD}.")
