"""Turn images or texts into a feature file, with a pretrained encoder."""

from typing import Any

from metafun_jax.cli.flags import require
from metafun_jax.config.embedding import EmbedConfig
from metafun_jax.console import say

OPTIONS = (EmbedConfig,)


def run(options: dict[str, Any]) -> None:
    require(options, "data", "encoder", "output")
    config = EmbedConfig(**options)
    from metafun_jax.data.embedding.embed import embed

    features = embed(config)
    rows, width = features.x.shape
    labels = "no labels" if features.y is None else f"{len(set(features.y)):,} classes"
    say(f"Wrote {rows:,} rows of {width:,} features, with {labels}, to {features.path}.")
