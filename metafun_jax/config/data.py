"""What to read, and how to cut it into episodes."""

import dataclasses
from pathlib import Path
from typing import Literal

from metafun_jax.config import memory
from metafun_jax.config.options import Options, Range, option
from metafun_jax.errors import MetaFunError
from metafun_jax.files import any_path, is_remote, local_path

Task = Literal["regression", "classification"]

OUTPUT_SUFFIXES = (".csv", ".tsv", ".parquet")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (
    *OUTPUT_SUFFIXES,
    *WORKBOOK_SUFFIXES,
    *(text + packed for text in (".csv", ".tsv") for packed in (".gz", ".bz2", ".xz", ".zip")),
)
GP_KERNELS = ("rbf", "matern", "periodic")
DATA_HELP = (
    "sinusoid, gp:rbf, gp:matern, gp:periodic, omniglot[:DIR], leo:DIR, tfds:NAME, or the path of "
    "a table, an .npz file, a folder of train/val/test .npz files, or a folder of images"
)
_TABLE = {"source": ("table",)}
_REGRESSION_TABLE = {**_TABLE, "task": ("regression",)}
_IMAGES = {"source": ("images", "omniglot", "tfds")}
_BUILT_IN = ("sinusoid", "gp", "table", "features", "leo", "images", "omniglot", "tfds")


@dataclasses.dataclass(frozen=True)
class DataConfig(Options):
    """Data and episodes."""

    data: str = option("sinusoid", DATA_HELP + ".")
    ways: int = option(
        5,
        "Classes in an episode.",
        at_least=2,
        below=10_001,
        needs={"task": ("classification",), "source": _BUILT_IN},
    )
    shots: Range = option(
        Range(1, 5),
        "Context points per class. Per task in regression, and at natural --frequencies.",
        at_least=1,
        below=100_001,
        needs={"source": _BUILT_IN},
    )
    queries: Range = option(
        Range(15, 15),
        "Target points, counted as --shots are.",
        at_least=1,
        below=100_001,
        needs={"source": _BUILT_IN},
    )
    max_points: int = option(
        0,
        "Draw fewer targets, down to the least of --queries, to keep a generated task within "
        "this many points. 0 sets no limit.",
        at_least=0,
        needs={"source": ("sinusoid", "gp")},
    )
    standardize: bool = option(
        True,
        "Scale inputs and outputs by the training split's mean and spread. Tables always are.",
        needs={"task": ("regression",), "source": ("sinusoid", "gp", "custom")},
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
        32,
        "Side in pixels to which images are resized.",
        at_least=16,
        below=513,
        needs=_IMAGES,
    )
    augment: Literal["none", "warp", "warp_mirror"] = option(
        "warp",
        "Augmentation of training images: a small affine warp, or that and a left-right mirror.",
        needs=_IMAGES,
    )

    @property
    def source(self) -> str:
        """The name of the reader that `data` calls for."""
        if self.data in memory.SOURCES:
            return memory.SOURCES[self.data]
        name, _, argument = self.data.partition(":")
        local_path(argument, "data")
        if (
            self.data in ("sinusoid", "custom:regression", "custom:classification")
            or (name == "gp" and argument in GP_KERNELS)
            or (name in ("leo", "tfds") and argument)
            or name == "omniglot"
        ):
            return name
        # A bucket is slow to ask, so its files are known by their names alone.
        path = Path(self.data) if is_remote(self.data) else self.path()
        if not is_remote(self.data) and path.is_dir():
            return "features" if any(path.glob("*.npz")) else "images"
        if path.name.lower().endswith(TABLE_SUFFIXES):
            return "table"
        if path.suffix.lower() == ".npz":
            return "features"
        if is_remote(self.data):
            raise MetaFunError(
                f"--data={self.data} is a URL, and only a table or an .npz file is read from a "
                "bucket; copy or mount it"
            )
        raise MetaFunError(f"--data={self.data} is no known kind of file; it takes {DATA_HELP}")

    @property
    def task(self) -> Task:
        source = self.source
        if source == "table" and bool(self.y_columns) == bool(self.label_column):
            raise MetaFunError(
                f"{self.data} needs either --y_columns (regression) or --label_column "
                "(classification)"
            )
        regression = source in ("sinusoid", "gp") or self.data == "custom:regression"
        if regression or (source == "table" and self.y_columns):
            return "regression"
        return "classification"

    @property
    def sampled(self) -> bool:
        """Whether episodes are samples of a task's rows, at their classes' natural frequencies."""
        return bool(self.task_column and self.label_column) and self.frequencies != "balanced"

    @property
    def argument(self) -> str:
        """What follows the colon in `gp:rbf` or `leo:DIR`."""
        return self.data.partition(":")[2]

    def path(self) -> Path:
        """The file or folder that `data` names."""
        path = any_path(self.data, "data")
        if not self.data or not path.exists():
            raise MetaFunError(f"--data={self.data} does not exist; it takes {DATA_HELP}")
        return path

    def absolute(self) -> "DataConfig":
        """The same with any path made absolute, so that it holds from another directory."""
        if self.source in ("table", "features", "images") and self.data not in memory.SOURCES:
            return dataclasses.replace(self, data=str(self.path()))
        if self.source in ("leo", "omniglot") and self.argument:
            folder = local_path(self.argument, "data").resolve()
            return dataclasses.replace(self, data=f"{self.source}:{folder}")
        return self
