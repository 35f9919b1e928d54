"""Write a trained model as one jax.export file that runs without this package."""

import dataclasses
from typing import Any

from metafun_jax.cli import own_code
from metafun_jax.cli.flags import require
from metafun_jax.config.options import Options, option


@dataclasses.dataclass(frozen=True)
class Export(Options):
    """Export."""

    workdir: str = option("", "Run directory.")
    output: str = option("", "File to write.")
    num_iters: int | None = option(None, "Iterations T. Defaults to the run's.", at_least=0)


OPTIONS = (Export, own_code.OwnModel)


def run(options: dict[str, Any]) -> None:
    require(options, "workdir", "output")
    config = Export(**own_code.others(options))
    from metafun_jax.predictor.export import export

    export(config.workdir, config.output, num_iters=config.num_iters, **own_code.imported(options))
