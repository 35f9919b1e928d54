"""The sources of data. To add one, write its module in `data/` and its record here."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from metafun_jax.config import memory

Task = Literal["regression", "classification"]

OUTPUT_SUFFIXES = (".csv", ".tsv", ".parquet")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_PACKED = [text + end for text in (".csv", ".tsv") for end in (".gz", ".bz2", ".xz", ".zip")]
TABLE_SUFFIXES = (*OUTPUT_SUFFIXES, *WORKBOOK_SUFFIXES, *_PACKED)


@dataclasses.dataclass(frozen=True)
class Source:
    """One source of data, and how `--data` asks for it: by a name, a file or a folder."""

    name: str
    module: str  # In `metafun_jax.data`. It has `load(config, spec) -> Dataset`.
    # The kind decides which data options apply, and which recipe a baseline trains by.
    kind: Literal["generated", "table", "features", "images", "custom"]
    usage: str  # What `--help` and errors call it.
    defaults: Mapping[Task, Mapping[str, Any]]  # The tasks that it serves, each with its options.
    pattern: str = ""  # Matches its names. A group called `folder` is a path.
    suffixes: tuple[str, ...] = ()
    reads_folder: Callable[[Path], bool] | None = None

    @property
    def endless(self) -> bool:
        """Whether every task is new, so that none has to be kept out of the test split."""
        return self.kind in ("generated", "custom")

    @property
    def sets_sizes(self) -> bool:
        """Whether it chooses the sizes of episodes itself, in place of `--shots` and the like."""
        return self.kind == "custom"


_SINUSOID = {
    "shots": "1:12",
    "queries": 16,
    "empty_contexts": 0.05,
    "steps": 12_000,
    "eval_every": 1000,
    "checkpoint_every": 2000,
}
_GP = {
    "shots": "3:46",
    "queries": "3:46",
    "max_points": 49,
    "empty_contexts": 0.05,
    "steps": 30_000,
    "eval_every": 2000,
    "eval_episodes": 4096,  # With fewer, a rare bad episode would decide which checkpoint is best.
    "checkpoint_every": 2000,
}
# Noisy tables overfit early, so they are validated often.
_TABLE = {"shots": "1:16", "queries": 32, "steps": 3000, "weight_decay": 0.1, "eval_every": 150}
_FEATURES: dict[str, Any] = {
    "queries": 10,
    "steps": 1000,
    "batch_size": 8,
    "optimizer": "adam",
    "learning_rate": 1e-2,
    "eval_every": 100,
    "eval_episodes": 1000,
}
_IMAGES: dict[str, Any] = {
    "queries": 5,
    "steps": 4000,
    "batch_size": 2,
    "optimizer": "muon",
    "learning_rate": 2e-2,
    "weight_decay": 0.02,
    "eval_every": 500,
    "eval_episodes": 300,
    "augment": "warp_mirror",
}
_OMNIGLOT = _IMAGES | {
    "image_size": 28,
    "augment": "warp",
    "ways": 20,
    "shots": 1,
    "queries": 2,
    "steps": 15_000,
    "eval_every": 1500,
    "eval_episodes": 500,
}

# When a table's classes come at their natural frequencies, an episode has all its task's classes.
SAMPLED = {"frequencies": "natural", "ways": 10_000, "shots": "2:128", "queries": 64}

# When a table's outputs are regressed on its rows in any order, and not forecast.
UNORDERED = {"start": "process", "loss": "student_t", "num_iters": 4, "eval_every": 200}

# The first that fits `--data` reads it, and a name comes before any path.
SOURCES = (
    Source(
        "sinusoid",
        module="generated",
        kind="generated",
        usage="sinusoid",
        defaults={"regression": _SINUSOID},
        pattern="sinusoid",
    ),
    Source(
        "gp",
        module="generated",
        kind="generated",
        usage="gp:rbf, gp:matern, gp:periodic",
        defaults={"regression": _GP},
        pattern="gp:(rbf|matern|periodic)",
    ),
    Source(
        "omniglot",
        module="images.omniglot",
        kind="images",
        usage="omniglot[:DIR]",
        defaults={"classification": _OMNIGLOT},
        pattern="omniglot(:(?P<folder>.*))?",
    ),
    Source(
        "leo",
        module="leo",
        kind="features",
        usage="leo:DIR",
        defaults={"classification": _FEATURES},
        pattern="leo:(?P<folder>.+)",
    ),
    Source(
        "tfds",
        module="tfds",
        kind="images",
        usage="tfds:NAME",
        defaults={"classification": _IMAGES},
        pattern="tfds:.+",
    ),
    Source(
        "custom",
        module="custom",
        kind="custom",
        usage="custom:regression, custom:classification",
        defaults={"regression": {}, "classification": {}},
        pattern="custom:(regression|classification)",
    ),
    Source(
        "table",
        module="tables.source",
        kind="table",
        usage="a table",
        defaults={"regression": _TABLE, "classification": _FEATURES},
        pattern=memory.FRAME,
        suffixes=TABLE_SUFFIXES,
    ),
    Source(
        "features",
        module="features",
        kind="features",
        usage="an .npz file, a folder of train/val/test .npz files",
        defaults={"classification": _FEATURES},
        pattern=memory.ARRAYS,
        suffixes=(".npz",),
        reads_folder=lambda folder: any(folder.glob("*.npz")),
    ),
    Source(
        "images",
        module="images.folders",
        kind="images",
        usage="a folder of images",
        defaults={"classification": _IMAGES},
        reads_folder=Path.is_dir,
    ),
)
