"""Assigning whole classes or tasks to train, val and test, and remembering where each went."""

import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Shaped

from metafun_jax.config import DataConfig
from metafun_jax.console import say, some
from metafun_jax.data.names import canonical
from metafun_jax.errors import MetaFunError

SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST, UNUSED = range(4)
# What people call the splits, and the index of each in SPLITS.
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VAL),
    **dict.fromkeys(("test", "testing"), TEST),
}
_HELD_OUT = 0.2  # Of the groups, for each of val and test.

# For each task or class that a model has met: the first of SPLITS that it was ever in, and the
# checksum of one of its rows, which tells it from another of the same name.
Seen = Mapping[str, Sequence[int]]


class Groups(NamedTuple):
    """The tasks or the classes of some rows."""

    what: str  # "task" or "class".
    names: Shaped[np.ndarray, " groups"]
    of_row: Int[np.ndarray, " rows"]

    def keys(self) -> list[str]:
        """Their names in a `Seen`."""
        return [f"{self.what} {canonical(name)}" for name in self.names]

    def earlier_splits(self, seen: Seen) -> Int[np.ndarray, " groups"]:
        if not seen:
            return np.full(len(self.names), UNUSED)
        return np.array([seen.get(key, [UNUSED])[0] for key in self.keys()])


def split_groups(
    groups: Groups,
    given: Int[np.ndarray, " rows"] | None,
    config: DataConfig,
    seen: Seen,
    at_least: int = 1,
) -> Int[np.ndarray, " groups"]:
    """Each group's index in SPLITS: the `given` one of its rows, or else drawn from the seed.

    No group that the model has been trained or validated on is for test. A drawn val or test
    split has `at_least` groups, but for that no more than a third of them.
    """
    what, names, group = groups
    split, earlier = np.zeros(len(names), int), groups.earlier_splits(seen)
    if given is None:
        held_out = max(round(_HELD_OUT * len(names)), min(at_least, len(names) // 3))
        order = np.random.RandomState(config.split_seed or 0).permutation(len(names))
        # Earlier test groups come first, then new ones, then those of val and of train.
        order = order[np.argsort(np.array([3, 2, 0, 1])[earlier[order]], kind="stable")]
        tested = min(held_out, int(np.sum(earlier >= TEST)))
        split[order[:tested]], split[order[tested : tested + held_out]] = TEST, VAL
    else:
        split[group] = given
        if len(shared := np.unique(group[split[group] != given])):
            raise MetaFunError(
                f"{config.data}: {what} {some(names[shared])} is in more than one split, which "
                f"would leak; give each {what} its own name and one split"
            )
        if (leaking := (split == TEST) & (earlier < TEST)).any():
            say(f"Left out of test, as the model has learned from a {what} {some(names[leaking])}")
            split[leaking] = UNUSED
    return np.where(split == VAL, TRAIN, split) if config.train_on_val else split


def in_split(split: Int[np.ndarray, " n"], name: str, config: DataConfig) -> Bool[np.ndarray, " n"]:
    """Which entries belong to the split called `name`, or to "all"."""
    chosen = np.ones(len(split), bool) if name == "all" else split == SPLITS.index(name)
    if not chosen.any():
        remedy = {
            "val": "add one, or train with --train_on_val, which needs and leaves none",
            "test": "it needs tasks or classes under names that the model has not learned from. "
            "Add some, or choose another --split",
        }.get(name, "add one")
        raise MetaFunError(f"{config.data} has no {name} split; {remedy}")
    return chosen


class Memory(NamedTuple):
    """What a data set adds to what its model had `Seen`, and what it repeats of that."""

    seen: Seen
    repeated: Sequence[str] = ()  # The groups that the model has already learned from.


def remember(
    groups: Groups, split: Int[np.ndarray, " rows"], seen: Seen, *arrays: np.ndarray
) -> Memory:
    """Adds the groups to what the model has `seen`. `arrays` hold the rows, before any scaling."""

    def checksum(row: int) -> int:
        with np.errstate(over="ignore"):  # Single precision survives a trip through text.
            return zlib.crc32(b"".join(each[row].astype(np.float32).tobytes() for each in arrays))

    keys, first = groups.keys(), np.unique(groups.of_row, return_index=True)[1].tolist()
    added = ({key: (int(split[row]), checksum(row))} for key, row in zip(keys, first, strict=True))
    # Other data may reuse names such as 0, 1 and 2, so a repeat must also hold the same rows.
    named_alike, same = groups.earlier_splits(seen) < TEST, set()
    for row in np.flatnonzero(named_alike[groups.of_row]).tolist():
        if (key := keys[groups.of_row[row]]) not in same and checksum(row) == seen[key][1]:
            same.add(key)
    repeated = groups.names[named_alike].tolist() if 4 * len(same) >= named_alike.sum() else []
    return Memory(merged(seen, *added), repeated)


def merged(*parts: Seen) -> Seen:
    seen: dict[str, Sequence[int]] = {}
    for part in parts:
        for key, entry in part.items():
            if entry[0] < seen.get(key, [UNUSED])[0]:
                seen[key] = entry
    return seen
