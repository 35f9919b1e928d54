"""What to read, and how to cut it into episodes."""

import dataclasses
import re
from pathlib import Path
from typing import Literal, cast

from metafun_jax.config.options import Options, Range, option
from metafun_jax.config.sources import SOURCES, Source, Task
from metafun_jax.errors import MetaFunError
from metafun_jax.files import any_path, is_remote, local_path

_USAGE = ", ".join(each.usage for each in SOURCES[:-1]) + f", or {SOURCES[-1].usage}"
_TABLE = {"source": ("table",)}
_REGRESSION_TABLE = {**_TABLE, "task": ("regression",)}
_IMAGES = {"source": ("images",)}
_SIZED = {"source": ("generated", "table", "features", "images")}


@dataclasses.dataclass(frozen=True)
class DataConfig(Options):
    """Data and episodes."""

    data: str = option("sinusoid", f"One of {_USAGE}.")
    ways: int = option(
        5,
        "Classes in an episode.",
        at_least=2,
        below=10_001,
        needs={"task": ("classification",), **_SIZED},
    )
    shots: Range = option(
        Range(1, 5),
        "Context points per class. Per task in regression, and at natural --frequencies.",
        at_least=1,
        below=100_001,
        needs=_SIZED,
    )
    queries: Range = option(
        Range(15, 15),
        "Target points, counted as --shots are.",
        at_least=1,
        below=100_001,
        needs=_SIZED,
    )
    max_points: int = option(
        0,
        "Draw fewer targets, down to the least of --queries, to keep a generated task within "
        "this many points. 0 sets no limit.",
        at_least=0,
        needs={"source": ("generated",)},
    )
    empty_contexts: float = option(
        0.0,
        "Share of training episodes that get no context, from which the model learns the prior.",
        at_least=0,
        below=1,
        needs={"source": ("generated",)},
    )
    standardize: bool = option(
        True,
        "Scale inputs and outputs by the training split's mean and spread. Tables always are.",
        needs={"task": ("regression",), "source": ("generated", "custom")},
    )
    train_on_val: bool = option(
        False, "Train on train + validation, and keep the final weights instead of the best."
    )
    split_seed: int | None = option(
        None, "Seed that splits data with no split of its own. Defaults to --seed.", at_least=0
    )
    task_column: tuple[str, ...] = option(
        (), "Column that says which task a row belongs to, or several that do.", needs=_TABLE
    )
    x_columns: tuple[str, ...] = option(
        (), "Input columns. Defaults to those with no other role.", needs=_TABLE
    )
    category_columns: tuple[str, ...] = option(
        (), "Input columns to read as categories although they hold numbers.", needs=_TABLE
    )
    y_columns: tuple[str, ...] = option((), "Columns to regress on.", needs=_REGRESSION_TABLE)
    label_column: str = option("", "Column of class labels.", needs=_TABLE)
    frequencies: Literal["natural", "balanced"] | None = option(
        None,
        "Whether a task's rows are a sample, whose classes come at their natural frequencies, or "
        "chosen examples. Defaults to natural with --task_column.",
        needs={**_TABLE, "task": ("classification",)},
    )
    split_column: str = option("", "Column that holds train, val or test.", needs=_TABLE)
    order_column: str = option(
        "", "Forecast: the context is this column's past.", needs=_REGRESSION_TABLE
    )
    horizon: float | None = option(
        None,
        "How far ahead to forecast, in the units of --order_column (days for dates). "
        "Defaults to ten of its steps.",
        above=0,
        below=float("inf"),
        needs=_REGRESSION_TABLE,
    )
    image_size: int = option(
        32, "Side in pixels to which images are resized.", at_least=16, below=513, needs=_IMAGES
    )
    augment: Literal["none", "warp", "warp_mirror"] = option(
        "warp",
        "Augmentation of training images: a small affine warp, or that and a left-right mirror.",
        needs=_IMAGES,
    )

    @property
    def source(self) -> Source:
        """The record of the source that `data` names."""
        local_path(self.argument, "data")  # Refuses a URL after `leo:` and the like.
        for source in SOURCES:
            if source.pattern and re.fullmatch(source.pattern, self.data):
                return source
        # A bucket is slow to ask, so its files are known by their names alone.
        path = Path(self.data) if is_remote(self.data) else self.path()
        for source in SOURCES:
            if path.is_dir():
                if source.reads_folder and source.reads_folder(path):
                    return source
            elif path.name.lower().endswith(source.suffixes):
                return source
        if is_remote(self.data):
            raise MetaFunError(
                f"--data={self.data} is a URL, and only a table or an .npz file is read from a "
                "bucket; copy or mount it"
            )
        raise MetaFunError(f"--data={self.data} is no known kind of file; it takes {_USAGE}")

    @property
    def task(self) -> Task:
        """A table's columns tell it. Any other source serves one task, or has it in its name."""
        source = self.source
        if source.kind != "table":
            first, *others = source.defaults
            return cast(Task, self.argument) if others else first
        if bool(self.y_columns) == bool(self.label_column):
            raise MetaFunError(
                f"{self.data} needs either --y_columns (regression) or --label_column "
                "(classification)"
            )
        return "regression" if self.y_columns else "classification"

    @property
    def sampled(self) -> bool:
        """Whether episodes are samples of a task's rows, at their classes' natural frequencies."""
        return bool(self.task_column and self.label_column) and self.frequencies != "balanced"

    @property
    def scores_all_rows(self) -> bool:
        """Whether a task is scored on all its rows outside the context, not on `queries`."""
        return self.sampled or (self.source.kind == "table" and bool(self.y_columns))

    @property
    def argument(self) -> str:
        """What follows the colon in `gp:rbf` or `leo:DIR`."""
        return self.data.partition(":")[2]

    def path(self) -> Path:
        """The file or folder that `data` names."""
        path = any_path(self.data, "data")
        if not self.data or not path.exists():
            raise MetaFunError(f"--data={self.data} does not exist; it takes {_USAGE}")
        return path

    def absolute(self) -> "DataConfig":
        """The same with any path made absolute, so that it holds from another directory."""
        named = re.fullmatch(self.source.pattern, self.data)
        if not named:
            return dataclasses.replace(self, data=str(self.path()))
        if folder := named.groupdict().get("folder"):
            prefix = self.data.removesuffix(folder)
            return dataclasses.replace(self, data=f"{prefix}{local_path(folder, 'data').resolve()}")
        return self
