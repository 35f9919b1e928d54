"""Compiles training steps for an H100 on a machine that has none, and counts what is in them."""

import collections
import math
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from recipes import plain_form

from metafun_jax import Config, Model
from metafun_jax.data import sharding
from metafun_jax.models.structure import Structure, weights_of
from metafun_jax.studies.costs import peak_bytes
from metafun_jax.training.loop import Trainer
from metafun_jax.training.step import Stepper

# XLA's GpuTargetConfigProto, with the figures of an H100 SXM.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
runtime_version { major: 13 }
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 }
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 85000000000 memory_bandwidth: 3350000000000
}
"""
_STEPS = 2000  # Enough to tell how often a run uses each of its programs.
_MOST_LAUNCHES = {("default, sinusoid", 1): 300}
# XLA keeps Cholesky factors, triangular solves and convolutions out of its CUDA graphs.
_MOST_DISPATCHES = {"default, GP": math.inf, "default, Conv-4": math.inf, "default, table": 17}
_LONGEST_LOOP = 6  # That of the iterations. A longer one would be over rows.
_COLUMNS = {"dispatches": "Dispatches", "unknown_loops": "Unknown loops", "peak_mib": "Peak, MiB"}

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


def count_programs(trainer: Trainer, model: Model, gpus: int) -> list[dict[str, Any]]:
    """Of the program that takes most steps, then of any that takes those with a warm start."""
    cards = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology=f"1x1x{gpus}")
    mesh = jax.sharding.Mesh(np.array(cards.devices), "episodes")

    def shapes(tree: Any, place: jax.sharding.Sharding) -> Any:
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=place),
            jax.eval_shape(lambda tree: tree, tree),
        )

    with mock.patch.multiple(sharding, _mesh=lambda: mesh, put=shapes):
        stepper = Stepper(Structure(model), trainer.sampler, trainer.options)
        state = shapes(jax.eval_shape(stepper.start, weights_of(model)), sharding.replicated())
        inputs = list(stepper.inputs(range(_STEPS)))
        return [
            _compile_and_count(program.lower(state, inputs[0].item)) | {"share": uses / _STEPS}
            for program, uses in collections.Counter(each.program for each in inputs).most_common()
        ]


def _compile_and_count(lowered: jax.stages.Lowered) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as dump:
        # Tuning needs the card. Without it, XLA takes each product's default kernel.
        options = {"xla_gpu_autotune_level": "0", "xla_dump_hlo_pass_re": "command-buffer"}
        compiled = lowered.compile(options | {"xla_dump_to": dump})
        sequence = max(Path(dump).glob("*.thunk_sequence_after_thunk_passes.txt")).read_text()
    # These are what the host starts one by one. A whole CUDA graph is one of them.
    dispatches = len(re.findall(r"^\d+: k", sequence, re.MULTILINE))
    counts = count(compiled.as_text())._asdict()
    return counts | {"dispatches": dispatches, "peak_mib": peak_bytes(compiled) / 2**20}


def count_recipes(configs: dict[str, Config], with_plain: bool) -> list[dict[str, Any]]:
    rows = []
    for name, config in configs.items():
        trainer = Trainer(config, None, None)
        model = trainer.structure(trainer.saved["latest"])
        for gpus in (1, 8):
            row = {"recipe": name, "gpus": gpus, "ours": count_programs(trainer, model, gpus)}
            if with_plain:
                row["plain"] = count_programs(trainer, plain_form(model), gpus)
            rows.append(row)
    return rows


def over_budget(rows: list[dict[str, Any]]) -> list[str]:
    excess = []
    for row in rows:
        programs, name = row["ours"], f"{row['recipe']} on {row['gpus']}"
        collectives = {"all-reduce": 1} if row["gpus"] > 1 else {}
        if any(each["unknown_loops"] or each["longest_loop"] > _LONGEST_LOOP for each in programs):
            excess.append(f"{name} has a long loop, or one of unknown length")
        if any(each["collectives"] != collectives for each in programs):
            excess.append(f"{name} has other collectives than {collectives}")
        # The all-reduce stays outside, and so has a graph on either side.
        most = _MOST_DISPATCHES.get(row["recipe"], 1) + 2 * len(collectives)
        if any(each["dispatches"] > most for each in programs):
            excess.append(f"{name} has launches outside its CUDA graph")
        if _mean_launches(programs) > _MOST_LAUNCHES.get((row["recipe"], row["gpus"]), math.inf):
            excess.append(f"{name} has {_mean_launches(programs):.0f} launches a step")
    return excess


def _mean_launches(programs: list[dict[str, Any]]) -> float:
    return sum(each["share"] * each["launches"] for each in programs)


def as_text(rows: list[dict[str, Any]]) -> str:
    def cells(programs: list[dict[str, Any]]) -> list[str]:
        launches = f"{_mean_launches(programs):.0f}"
        if len(programs) > 1:
            launches += f" ({' or '.join(str(each['launches']) for each in programs)})"
        most = {key: max(each[key] for each in programs) for key in _COLUMNS}
        collectives = ", ".join(f"{n} {kind}" for kind, n in programs[0]["collectives"].items())
        return [launches, *(f"{most[key]:.0f}" for key in _COLUMNS), collectives or "none"]

    lines = [
        f"Counts from the compiler of jax {jax.__version__}, for H100s. Pairs are ours / plain.\n",
        f"| Recipe | GPUs | Launches a step | {' | '.join(_COLUMNS.values())} | Collectives |",
        "|---" * (4 + len(_COLUMNS)) + "|",
    ]
    for row in rows:
        forms = [cells(row[form]) for form in ("ours", "plain") if form in row]
        pairs = " | ".join(map(" / ".join, zip(*forms, strict=True)))
        lines.append(f"| {row['recipe']} | {row['gpus']} | {pairs} |")
    return "\n".join(lines)
