"""Measure quality and cost against the number of iterations T."""

from typing import Any

from metafun_jax.cli import own_code
from metafun_jax.cli.flags import require
from metafun_jax.config.resolve import TRAIN_OPTIONS
from metafun_jax.config.studies import IterationsConfig

OPTIONS = (IterationsConfig, *TRAIN_OPTIONS, own_code.OwnModel, own_code.OwnEpisodes)


def run(options: dict[str, Any]) -> None:
    require(options, "workdir")
    from metafun_jax.studies.iterations import iterations

    print(iterations(**own_code.resolved(options)).text)
