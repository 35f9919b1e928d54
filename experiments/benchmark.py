"""Times MetaFun beside the plain JAX form of the same model, on generated data.

The plain form is the tests' oracle. Both go through the same sampler, optimiser, `jax.jit` and
`jax.vmap`, and take turns, so that a change in the machine's load falls on both. With
`--target=h100`, it times nothing and needs no GPU: it counts what the compiled steps hold.
"""

import argparse
import json
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gpu_programs
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from recipes import plain_form, recipes

from metafun_jax import Config, configure, load, train
from metafun_jax.cli.runtime import keep_freed_memory
from metafun_jax.core.precision import careful_products
from metafun_jax.data import sharding
from metafun_jax.evaluation.scoring import Scorer
from metafun_jax.models.structure import Structure, weights_of
from metafun_jax.studies.costs import peak_bytes
from metafun_jax.training.loop import Trainer
from metafun_jax.training.step import Stepper

ROUNDS = 5
BATCHES = 10  # In an evaluation.


class Job(NamedTuple):
    run: Callable[[int], Any]  # Does so many units of work: steps, or evaluations.
    figures: dict[str, float]


def compiled_job(run: Callable[[int], Any], function: Any, *arguments: Any) -> Job:
    started = time.perf_counter()
    traced = function.trace(*arguments)
    compiled = traced.lower().compile()
    figures = {
        "compile_seconds": time.perf_counter() - started,
        "peak_mib": peak_bytes(compiled) / 2**20,
        "matmul_flops": matmul_flops(traced.jaxpr.jaxpr),
    }
    return Job(run, figures)


def matmul_flops(program: core.Jaxpr) -> int:
    """Of the matrix products alone. A loop of unknown length counts for nothing."""
    total = 0
    for equation in program.eqns:
        name, params = equation.primitive.name, equation.params
        if name == "dot_general":
            (axes, _), _ = params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in axes)
            total += 2 * depth * equation.outvars[0].aval.size
        passes = params["length"] if name == "scan" else int(name != "while")
        inner = list(core.jaxprs_in_params(params))
        if platforms := params.get("branches_platforms"):  # Only one of these is compiled.
            here = jax.default_backend().replace("gpu", "cuda")
            inner = [next(b for b, p in zip(inner, platforms, strict=True) if not p or here in p)]
        total += passes * sum(map(matmul_flops, inner))
    return total


def training_job(trainer: Trainer, structure: Structure, weights: dict) -> Job:
    stepper = Stepper(structure, trainer.sampler, trainer.options)
    state = sharding.put(sharding.fetch(stepper.start(weights)), sharding.replicated())
    inputs = stepper.inputs(range(2**31))

    def run(steps: int) -> Any:
        nonlocal state
        return (state := stepper.advance(state, inputs, steps))

    program, item = next(inputs)
    if not stepper.fused:
        job = compiled_job(run, program, state, item)
        run(30)  # A GPU meets its second program, and compiles it, before the timing.
        return job
    step = program.trace(state, item)
    count = jax.device_put(1, sharding.replicated())  # As `advance` passes it: one compilation.
    job = compiled_job(run, stepper.many_steps, state, item, count)
    return Job(run, job.figures | {"matmul_flops": matmul_flops(step.jaxpr.jaxpr)})


def evaluation_job(trainer: Trainer, structure: Structure, weights: dict) -> Job:
    episodes = BATCHES * Scorer(structure, trainer.shown, "val", 10_000).sweep.batch_size
    scorer = Scorer(structure, trainer.shown, "val", episodes)
    weights = sharding.put(weights, sharding.replicated())

    def run(count: int) -> Any:
        return [scorer(weights) for _ in range(count)]

    item = next(scorer.feed(weights).inputs([0]))
    figures = compiled_job(run, scorer.sweep.run_batch, weights, item, np.int32(0)).figures
    return Job(
        run, figures | {"episodes": episodes, "matmul_flops": BATCHES * figures["matmul_flops"]}
    )


def milliseconds(runs: list[Callable[[int], Any]], seconds: float) -> list[float]:
    """For each, the median over the rounds of the time of a unit of work."""

    def timed(run: Callable[[int], Any], count: int) -> float:
        started = time.perf_counter()
        jax.block_until_ready(run(count))
        return (time.perf_counter() - started) / count

    for run in runs:
        timed(run, 2)
    counts = [math.ceil(seconds / ROUNDS / timed(run, 3)) for run in runs]
    rounds = [list(map(timed, runs, counts)) for _ in range(ROUNDS)]
    return [1000 * statistics.median(times) for times in zip(*rounds, strict=True)]


def matmul_rate(seconds: float) -> float:
    """FLOP/s of float32 products at full precision, at the best of three sizes."""
    product, rates = jax.jit(careful_products()(jnp.matmul)), []
    for side in (512, 1024, 2048) if jax.default_backend() == "cpu" else (2048, 4096, 8192):
        a = jax.random.normal(jax.random.key(0), (side, side))

        def run(count: int, a: jax.Array = a) -> jax.Array:
            for _ in range(count):
                result = product(a, a)
            return result

        rates.append(2000 * side**3 / milliseconds([run], seconds / 2)[0])
    return max(rates) * jax.device_count()


def measure(config: Config, rate: float, seconds: float) -> dict[str, dict[str, dict[str, float]]]:
    trainer = Trainer(config, None, None)
    ours = trainer.structure(trainer.saved["latest"])
    results = {}
    for task, make_job in (("training", training_job), ("evaluation", evaluation_job)):
        jobs = [make_job(trainer, Structure(m), weights_of(m)) for m in (ours, plain_form(ours))]
        times = milliseconds([job.run for job in jobs], seconds)
        results[task] = {
            form: job.figures
            | {"ms": ms / job.figures.get("episodes", 1)}
            | {"matmul_share": 1000 * job.figures["matmul_flops"] / ms / rate}
            for form, job, ms in zip(("ours", "plain"), jobs, times, strict=True)
        }
    return results


def predict_ms(workdir: Path, seconds: float) -> float:
    """A warm call of the public API, on 10 context points and 100 targets."""
    train(configure(workdir=workdir, steps=1, eval_episodes=2))
    predictor, x = load(workdir), np.linspace(-5, 5, 100)[:, None]

    def run(count: int) -> list:
        return [predictor.predict(x[::10], np.sin(x[::10]), x) for _ in range(count)]

    return milliseconds([run], seconds)[0]


def as_text(report: dict[str, Any]) -> str:
    lines = [
        f"{report['devices']} x {report['device']}, jax {report['jax']}, "
        f"matrix products at {report['matmul_gflops']:.0f} GFLOP/s. Pairs are ours / plain."
    ]
    for task, unit in (("training", "a step"), ("evaluation", "an episode")):
        lines += [
            f"\n| {task.title()} | ms {unit} | Speed-up | Matmul share | Compile, s | Peak, MiB |",
            "|---" * 6 + "|",
        ]
        for name, results in report["cases"].items():
            ours, plain = results[task].values()
            lines.append(
                f"| {name} | {ours['ms']:.3g} / {plain['ms']:.3g} | {plain['ms'] / ours['ms']:.1f}x"
                f" | {ours['matmul_share']:.0%}"
                f" | {ours['compile_seconds']:.1f} / {plain['compile_seconds']:.1f}"
                f" | {ours['peak_mib']:.0f} / {plain['peak_mib']:.0f} |"
            )
    return "\n".join([*lines, f"\nWarm predict, 10 to 100 points: {report['predict_ms']:.2f} ms"])


def time_recipes(configs: dict[str, Config], folder: Path, seconds: float) -> dict[str, Any]:
    rate = matmul_rate(seconds)
    return {
        "device": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "jax": jax.__version__,
        "matmul_gflops": rate / 1e9,
        "cases": {name: measure(config, rate, seconds) for name, config in configs.items()},
        "predict_ms": predict_ms(folder / "predict", seconds),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to each recipe.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_argument("--only", default="", help="Run the recipes whose names match this.")
    parser.add_argument("--seconds", type=float, default=2, help="Time to spend on each figure.")
    parser.add_argument("--target", choices=["h100"], help="Compile for this GPU, and count.")
    parser.add_argument("--check", action="store_true", help="With --target: fail if over budget.")
    options, extra = parser.parse_known_args()
    keep_freed_memory()  # As the `metafun` command does. It serves both forms.
    jax.config.update("jax_enable_compilation_cache", False)

    with tempfile.TemporaryDirectory() as folder:
        configs = dict(recipes(Path(folder), options.only, extra))
        if options.target:
            report = gpu_programs.count_recipes(configs, with_plain=not options.check)
        else:
            report = time_recipes(configs, Path(folder), options.seconds)
    show = json.dumps if options.json else gpu_programs.as_text if options.target else as_text
    print(show(report))
    if options.target and options.check and (excess := gpu_programs.over_budget(report)):
        sys.exit("\n".join(excess))


if __name__ == "__main__":
    main()
