"""What one task costs at each number of iterations: time, arithmetic and memory."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import pandas as pd
from jax.experimental.compilation_cache import compilation_cache
from jax.extend import core
from jaxtyping import Array

from metafun_jax.core import Context, Prediction
from metafun_jax.core.episode import Episode
from metafun_jax.data.host import on_host
from metafun_jax.layers import State
from metafun_jax.models.structure import Variables
from metafun_jax.runs.trained import TrainedRun

_TIMING_SECONDS, _FEWEST_CALLS = 0.05, 5  # A call is repeated until both are reached.


def measure_costs(run: TrainedRun, episode: Episode, counts: Iterable[int]) -> pd.DataFrame:
    """For each T, the cost of adapting to `episode` and predicting its targets, on one device."""
    weights, episode = jax.device_put((run.weights, episode))

    def adapt(count: int, weights: Variables, context: Context) -> State:
        return run.structure(weights).adapt(context, num_iters=count)

    def predict(weights: Variables, state: State, x: Array) -> Prediction:
        return run.structure(weights).predict(state, x)

    with _really_compiling():
        rows = {}
        for count in counts:
            state, rows[count] = _measure(functools.partial(adapt, count), weights, episode.context)
        # A state has one shape whatever T is, so one program predicts for all of them.
        _, predicting = _measure(predict, weights, state, episode.x_target)
    adapting = pd.DataFrame(rows.values(), list(rows))
    return pd.DataFrame(
        {
            "adapt_ms": adapting.ms,
            "predict_ms": predicting["ms"],
            "compile_seconds": adapting.compile_seconds + predicting["compile_seconds"],
            "adapt_flops": adapting.flops,
            "predict_flops": predicting["flops"],
            "peak_bytes": adapting.peak.clip(lower=predicting["peak"]),
        }
    )


def count_flops(function: Callable[..., Any], *arguments: Any) -> float:
    """XLA's count of the arithmetic as it is written, with each scan at its full length."""
    program = jax.make_jaxpr(function)(*arguments).jaxpr
    return _flops_once(program) + _flops_repeated(program)


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    """What a program needs on a device: its arguments, its results and its scratch space."""
    memory: Any = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + results + memory.temp_size_in_bytes


def _flops_once(program: core.Jaxpr) -> float:
    """XLA counts the body of a loop once, however often it runs."""

    def run(constants: list[Array], inputs: list[Array]) -> Any:
        return jax.core.eval_jaxpr(program, constants, *inputs)

    shapes = (
        [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in each]  # type: ignore[attr-defined]
        for each in (program.constvars, program.invars)
    )
    with on_host():  # Other backends count only after compiling.
        return (jax.jit(run).lower(*shapes).cost_analysis() or {}).get("flops", 0.0)


def _flops_repeated(program: core.Jaxpr) -> float:
    """What `_flops_once` misses: every pass through a scan but its first."""
    total = 0.0
    for equation in program.eqns:
        passes = equation.params["length"] if equation.primitive.name == "scan" else 1
        for inner in core.jaxprs_in_params(equation.params):
            total += passes * _flops_repeated(inner)
            if passes > 1:
                total += (passes - 1) * _flops_once(inner)
    return total


def _measure(function: Callable[..., Any], *arguments: Any) -> tuple[Any, dict[str, float]]:
    started = time.perf_counter()
    compiled = jax.jit(function).lower(*arguments).compile()
    compile_seconds = time.perf_counter() - started
    output = jax.block_until_ready(compiled(*arguments))
    times: list[float] = []
    until = time.perf_counter() + _TIMING_SECONDS
    while (started := time.perf_counter()) < until or len(times) < _FEWEST_CALLS:
        jax.block_until_ready(compiled(*arguments))
        times.append(time.perf_counter() - started)
    size = {"flops": count_flops(function, *arguments), "peak": peak_bytes(compiled)}
    return output, {
        "ms": 1000 * statistics.median(times),
        "compile_seconds": compile_seconds,
    } | size


@contextlib.contextmanager
def _really_compiling() -> Iterator[None]:
    """Sets aside the cache on disk, or a compile time would be the time to read a file."""

    def use_cache(enabled: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", enabled)
        compilation_cache.reset_cache()

    before = jax.config.values["jax_enable_compilation_cache"]
    use_cache(False)
    try:
        yield
    finally:
        use_cache(before)
