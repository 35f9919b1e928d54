"""Write a trained model as one jax.export file that runs without this package."""

import dataclasses
from typing import Any

from metafun_jax.cli.flags import require
from metafun_jax.config.options import Options, option
from metafun_jax.console import say
from metafun_jax.files import check_output, local_path, replacing


@dataclasses.dataclass(frozen=True)
class Export(Options):
    """Export."""

    workdir: str = option("", "Run directory.")
    output: str = option("", "File to write.")
    num_iters: int | None = option(None, "Iterations T. Defaults to the run's.", at_least=0)


OPTIONS = (Export,)


def run(options: dict[str, Any]) -> None:
    require(options, "workdir", "output")
    config = Export(**options)
    output = local_path(config.output, "output")
    from metafun_jax.predictor import load
    from metafun_jax.predictor.export import export, is_export

    check_output(output, is_export)
    exported = export(load(config.workdir), config.num_iters)
    with replacing(output) as path:
        path.write_bytes(exported.serialize())
    say(f"Wrote {config.output}, which takes {', '.join(map(str, exported.in_avals))}.")
