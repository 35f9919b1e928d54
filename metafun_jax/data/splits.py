"""Assigning whole classes or tasks to train, val and test."""

import numpy as np
from jaxtyping import Bool, Int, Shaped

from metafun_jax.config import DataConfig
from metafun_jax.console import some
from metafun_jax.errors import MetaFunError

SPLITS = ("train", "val", "test")
# What people call them, and the index of each in SPLITS.
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), 0),
    **dict.fromkeys(("val", "valid", "validation", "dev"), 1),
    **dict.fromkeys(("test", "testing"), 2),
}
_HELD_OUT = 0.2  # Of the groups, for each of val and test.


def split_groups(
    group: Int[np.ndarray, " rows"],
    names: Shaped[np.ndarray, " groups"],
    given: Int[np.ndarray, " rows"] | None,
    config: DataConfig,
    what: str,
    at_least: int = 1,
) -> Int[np.ndarray, " groups"]:
    """Each group's index in SPLITS: the `given` one of its rows, or else drawn from the seed.

    A drawn val or test split has `at_least` groups where a third of them is that many.
    """
    split = np.zeros(len(names), int)
    if given is None:
        held_out = max(round(_HELD_OUT * len(names)), min(at_least, len(names) // 3))
        order = np.random.RandomState(config.split_seed or 0).permutation(len(names))
        split[order[:held_out]], split[order[held_out : 2 * held_out]] = 2, 1
    else:
        split[group] = given
        if len(shared := np.unique(group[split[group] != given])):
            raise MetaFunError(
                f"{config.data}: {what} {some(names[shared])} is in more than one split, which "
                f"would leak; give each {what} its own name and one split"
            )
    return np.where(split == 1, 0, split) if config.train_on_val else split


def in_split(split: Int[np.ndarray, " n"], name: str, config: DataConfig) -> Bool[np.ndarray, " n"]:
    """Which entries belong to the split called `name`, or to "all"."""
    chosen = np.ones(len(split), bool) if name == "all" else split == SPLITS.index(name)
    if not chosen.any():
        if name == "val":
            remedy = "add one, or train with --train_on_val, which needs and leaves none"
        else:
            remedy = "add one" if name == "train" else "add one, or choose another --split"
        raise MetaFunError(f"{config.data} has no {name} split; {remedy}")
    return chosen
