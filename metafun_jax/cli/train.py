"""Train a model, or resume its training."""

import shlex
from typing import Any

from metafun_jax.cli import own_code
from metafun_jax.cli.runtime import Cluster
from metafun_jax.config import configure
from metafun_jax.config.options import option_types, select
from metafun_jax.config.resolve import TRAIN_OPTIONS
from metafun_jax.console import say

OPTIONS = (*TRAIN_OPTIONS, own_code.OwnModel, own_code.OwnEpisodes, Cluster)


def run(options: dict[str, Any]) -> None:
    flags = own_code.others(options)
    config = configure(**{k: v for k, v in flags.items() if k not in option_types(Cluster)})
    from metafun_jax.data import sharding
    from metafun_jax.training.loop import train

    select(Cluster, options).join()
    train(config, **own_code.imported(options))
    if sharding.is_writer():
        needed = {"workdir": options["workdir"]} | own_code.named(options)
        say("Next: metafun eval " + shlex.join(f"--{k}={v}" for k, v in needed.items()))
