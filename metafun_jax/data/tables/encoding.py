"""The "table" format: the columns that a model reads, and their encoding as arrays."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from metafun_jax.console import counted, warn
from metafun_jax.data.arrays import has_mask
from metafun_jax.data.dataset import Spec
from metafun_jax.data.tables.cells import Table
from metafun_jax.data.tables.columns import Column, Notes
from metafun_jax.data.tables.forecast import Forecast
from metafun_jax.errors import MetaFunError

MAX_FEATURES = 2**29  # Rows times features.


@dataclasses.dataclass(frozen=True)
class Layout:
    """The columns' roles and encodings. `Spec.format` holds it as JSON."""

    inputs: tuple[Column, ...]
    outputs: tuple[Column, ...]
    task: tuple[str, ...]
    label: str
    unused: tuple[str, ...]  # The training table's other columns.
    output_gaps: bool  # Whether a row that lacks only some of its outputs is kept.
    classes: Mapping[str, float] | None = None  # As `Spec.shared_classes`.
    forecast: Forecast | None = None

    @classmethod
    def of(cls, spec: Spec) -> "Layout":
        stored: Mapping[str, Any] = spec.format
        if stored["kind"] != "table":
            raise MetaFunError(f"this model reads {stored['kind']}: it was not trained on a table")
        return cls(
            tuple(map(Column.from_json, stored["inputs"])),
            tuple(map(Column.from_json, stored["outputs"])),
            tuple(stored["task"]),
            stored["label"],
            tuple(stored["unused"]),
            stored["output_gaps"],
            stored["classes"],
            Forecast.of(spec),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": "table",
            "inputs": [column.to_json() for column in self.inputs],
            "outputs": [column.to_json() for column in self.outputs],
            "task": list(self.task),
            "label": self.label,
            "unused": list(self.unused),
            "output_gaps": self.output_gaps,
            "classes": self.classes,
            "forecast": self.forecast and vars(self.forecast),
        }

    @property
    def names(self) -> list[str]:
        columns = [column.name for column in (*self.inputs, *self.outputs)]
        return [name for name in (*self.task, self.label, *columns) if name]

    @property
    def familiar(self) -> list[str]:
        """Every column that the training table had."""
        return [*self.names, *self.unused]

    @property
    def order(self) -> Column | None:
        name = self.forecast and self.forecast.order
        return next((column for column in self.inputs if column.name == name), None)

    def spelled_as(self, *tables: Table) -> "Layout":
        """The same, reading doubtful dates as the last of `tables` that shows how."""
        inputs = self.inputs
        for table in tables:
            inputs = tuple(column.spelled_as(table) for column in inputs)
        return dataclasses.replace(self, inputs=inputs)

    def features(self, table: Table, notes: Notes) -> Float[np.ndarray, "rows features"]:
        width = sum(column.width for column in self.inputs)
        if len(table) * width > MAX_FEATURES:
            raise MetaFunError(
                f"{table.name} has {len(table):,} rows of {width:,} features, more than "
                f"{MAX_FEATURES:,} in all; use fewer rows or --x_columns"
            )
        parts = [
            self._value_features(column, column.values(table), table.name, notes)
            if column.kind in ("number", "date")
            else column.category_features(table, notes)
            for column in self.inputs
            if column.width
        ]
        return np.concatenate(parts, 1, dtype=np.float64)

    def array_features(
        self, array: Float[np.ndarray, "rows columns"], name: str, notes: Notes
    ) -> Float[np.ndarray, "rows features"]:
        """The same for inputs that are all numbers, without the cost of a data frame."""
        low, high = np.array([(column.low, column.high) for column in self.inputs]).T
        single = all(column.width == 1 for column in self.inputs)
        if single and ((low <= array) & (array <= high)).all():  # Nothing to fill in or to note.
            return array.astype(np.float64)
        parts = [
            self._value_features(column, values, name, notes)
            for column, values in zip(self.inputs, array.astype(np.float64).T, strict=True)
            if column.width
        ]
        return np.concatenate(parts, 1)

    def _value_features(
        self, column: Column, values: np.ndarray, source: str, notes: Notes
    ) -> np.ndarray:
        if not self.forecast or column.name != self.forecast.order:
            column.note_far(values, notes)
        elif np.isnan(values).any():
            raise MetaFunError(
                f"{source} has no {column.name!r} in {counted(np.isnan(values).sum(), 'row')}; "
                "a forecast needs each row's time, so fill or drop them"
            )
        return column.value_features(values, notes)


def encode_inputs(spec: Spec, x: Any, name: str) -> Float[np.ndarray, "points features"]:
    """A data frame by its columns' names, or an array with the input columns in their order."""
    layout, notes = Layout.of(spec), Notes()
    if isinstance(rows := as_rows(layout, x, name), Table):
        features = layout.features(rows, notes)
    else:
        features = layout.array_features(rows, name, notes)
    warn(name, notes)
    return features


def as_rows(layout: Layout, x: Any, name: str) -> Table | Float[np.ndarray, "rows columns"]:
    """Users' inputs as a table or, if they are plain numbers, as an array."""
    if isinstance(x, pd.DataFrame):
        return Table.of(x, name)
    names = [column.name for column in layout.inputs]
    array = _matrix(x, names, name)
    plain = all(column.kind in ("number", "constant") for column in layout.inputs)
    if plain and array.dtype.kind in "iuf" and not np.isinf(array).any():
        return array
    return Table(pd.DataFrame(array, columns=names).infer_objects(), name)


def _matrix(x: Any, columns: list[str], name: str) -> np.ndarray:
    try:
        array = np.ma.asarray(x) if has_mask(x) else np.asarray(x)
    except ValueError:
        raise MetaFunError(f"{name} has rows of different lengths") from None
    if isinstance(array, np.ma.MaskedArray):  # What a mask hides is a gap.
        array = np.where(np.ma.getmaskarray(array), np.nan, array.data.astype(object))
    if array.ndim == 1 and (len(columns) == 1 or not len(array)):
        array = array.reshape(-1, len(columns))
    if array.shape[1:] != (len(columns),):
        raise MetaFunError(
            f"{name} has shape {array.shape}, not (points, {len(columns)}); pass a data frame, or "
            f"an array of the columns {', '.join(columns)}"
        )
    return array
