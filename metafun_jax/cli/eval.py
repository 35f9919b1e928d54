"""Score a trained run, beside simple baselines on the same episodes."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from metafun_jax.cli import own_code
from metafun_jax.cli.flags import require
from metafun_jax.cli.runtime import Cluster
from metafun_jax.config import EvalConfig
from metafun_jax.config.options import Options, option, select

_METRICS = ("accuracy", "log_loss", "brier", "mse", "rmse", "log_likelihood", "coverage_90")


@dataclasses.dataclass(frozen=True)
class Output(Options):
    """The run."""

    workdir: str = option("", "Run directory.")
    json: bool = option(False, "Print one JSON object instead of text.")


OPTIONS = (Output, EvalConfig, own_code.OwnModel, own_code.OwnEpisodes, Cluster)


def run(options: dict[str, Any]) -> None:
    require(options, "workdir")
    output, config = select(Output, options), select(EvalConfig, options)
    select(Cluster, options).join()
    from metafun_jax.data import sharding
    from metafun_jax.evaluation.evaluate import evaluate

    result = evaluate(output.workdir, **vars(config), **own_code.imported(options))
    if sharding.is_writer():
        print(json.dumps(result) if output.json else _as_text(result))


def _as_text(result: Mapping[str, Any]) -> str:
    facts = ("ways", "shots", "num_iters", "classes", "tasks", "step")
    about = ", ".join(f"{name} {result[name]}" for name in facts if name in result)
    lines = [f"{result['episodes']:,} {result['split']} episodes ({about}); 95% intervals"]
    for name, figures in {"model": result, **result["baselines"]}.items():
        parts = [f"{metric} {_figure(figures, metric)}" for metric in _METRICS if metric in figures]
        if "difference" in figures:
            parts.append(
                f"(model less this, {figures['difference_in']}: {_figure(figures, 'difference')})"
            )
        lines.append(f"{name:<18}" + "  ".join(parts))
    return "\n".join(lines)


def _figure(figures: Mapping[str, Any], name: str) -> str:
    interval = figures[f"{name}_ci95"]
    return f"{figures[name]:.4g}" + ("" if interval is None else f" +- {interval:.2g}")
