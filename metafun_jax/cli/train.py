"""Train a model, or resume its training."""

from typing import Any

from metafun_jax.cli.runtime import Cluster
from metafun_jax.config import configure
from metafun_jax.config.options import option_types
from metafun_jax.config.resolve import TRAIN_OPTIONS, select

OPTIONS = (*TRAIN_OPTIONS, Cluster)


def run(options: dict[str, Any]) -> None:
    config = configure(**{k: v for k, v in options.items() if k not in option_types(Cluster)})
    from metafun_jax.training.loop import train

    select(Cluster, options).join()
    train(config)
