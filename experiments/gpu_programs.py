"""Compiles training steps for an H100 on a machine that has none, and counts what is in them."""

import collections
import dataclasses
import re
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

from metafun_jax import Model
from metafun_jax.models.weights import Structure, weights_of
from metafun_jax.studies.costs import peak_bytes
from metafun_jax.training import sharding
from metafun_jax.training.loop import Trainer
from metafun_jax.training.step import Stepper

# XLA's GpuTargetConfigProto, with the figures of an H100 SXM.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 85000000000 memory_bandwidth: 3350000000000
}
"""

# These only name or regroup buffers, or mark the end of a launch that was counted at its start.
_FREE = re.compile(
    r"parameter|constant|bitcast|tuple|get-tuple-element|opt-barrier|after-all|add-dependency"
    r"|partition-id|.*-done"
)
_COLLECTIVE = re.compile(r"all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute")
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%\S+ = .*? ([a-z][a-z-]*)\((.*)", re.MULTILINE)


class Counts(NamedTuple):
    launches: int
    unknown_loops: int  # And branches: at either, the host must ask the device what comes next.
    longest_loop: int
    collectives: dict[str, int]


def count(program: str) -> Counts:
    """Of a compiled program's text. A loop of unknown length counts as one trip."""
    bodies = {entry or name: body for entry, name, body in _COMPUTATION.findall(program)}
    operations: collections.Counter[str] = collections.Counter()
    loops: list[int | None] = []

    def visit(name: str, times: int) -> None:
        for operation, rest in _INSTRUCTION.findall(bodies[name]):
            if operation == "while":
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
                loops.append(trips := known and int(known[1]))
                visit(re.search(r"body=%([\w.-]+)", rest)[1], times * (trips or 1))
            elif operation in ("conditional", "call", "async-start"):
                loops.extend([None] * (operation == "conditional"))
                for inner in re.findall(r"%([\w.-]+)", rest.partition("), ")[2]):
                    if inner in bodies:
                        visit(inner, times)
            elif not _FREE.fullmatch(operation):
                operations[operation.removesuffix("-start")] += times

    visit("ENTRY ", 1)
    collectives = {name: n for name, n in operations.items() if _COLLECTIVE.fullmatch(name)}
    longest = max(filter(None, loops), default=0)
    return Counts(operations.total(), loops.count(None), longest, collectives)


def compile_step(trainer: Trainer, model: Model, gpus: int) -> jax.stages.Compiled:
    devices = topologies.get_topology_desc(
        "h100", "cuda", target_config=H100, topology=f"1x1x{gpus}"
    ).devices
    batch_size = trainer.options.batch_size + -trainer.options.batch_size % gpus
    options = dataclasses.replace(trainer.options, batch_size=batch_size)
    stepper = Stepper(Structure(model), trainer.sampler, options)
    arguments = jax.eval_shape(stepper.start, weights_of(model)), next(stepper.feed.inputs([0]))
    with mock.patch.object(
        sharding, "_mesh", lambda: jax.sharding.Mesh(np.array(devices), "episodes")
    ):
        place = sharding.replicated()
        shapes = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=place), arguments
        )
        step = jax.jit(stepper._step, donate_argnums=0, out_shardings=place)
        # Tuning needs the card. Without it, XLA takes each product's default kernel.
        return step.lower(*shapes).compile({"xla_gpu_autotune_level": "0"})


def measure(trainer: Trainer, model: Model, gpus: int) -> dict:
    compiled = compile_step(trainer, model, gpus)
    return count(compiled.as_text())._asdict() | {"peak_mib": peak_bytes(compiled) / 2**20}
