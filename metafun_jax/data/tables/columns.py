"""How each column of a table becomes numbers: learned from training rows, and kept as JSON."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from metafun_jax.console import counted, some
from metafun_jax.data.names import matches
from metafun_jax.data.tables.cells import Kind, Table, Values
from metafun_jax.data.tables.reading import folded

MAX_CATEGORIES = 100  # Of one column. The rarer ones share a row of zeros.
_FAR = 0.5  # Of the training range's width, beyond either end.

Notes = list[str]  # What users should know about their data, a line each.


@dataclasses.dataclass(frozen=True)
class Column:
    """A number or a date gives one feature, and one more to mark gaps if training had any.

    A category gives one for each of its values. A column that never varied gives none.
    """

    name: str
    kind: Kind | Literal["constant"]
    low: float = 0.0
    high: float = 0.0
    fill: float = 0.0  # Stands in for a gap.
    gaps: bool = False
    spelling: str = ""  # Of dates, where one like 01/02/2024 needs it.
    categories: tuple[str, ...] = ()

    @classmethod
    def of_values(cls, name: str, kind: Kind, values: Values) -> "Column":
        known = values[~np.isnan(values)]
        if not len(known):
            return cls(name, kind)
        low, fill, high = np.quantile(known, [0, 0.5, 1], method="lower").tolist()
        return cls(name, kind, low, high, fill, len(known) < len(values))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Column":
        return cls(**{**stored, "categories": tuple(stored.get("categories", ()))})

    def to_json(self) -> dict[str, Any]:
        return {
            field.name: list(value) if isinstance(value, tuple) else value
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) != field.default
        }

    @property
    def width(self) -> int:
        return {"constant": 0, "category": len(self.categories)}.get(self.kind, 1 + self.gaps)

    def describe(self) -> str:
        if self.kind == "category":
            return f"{self.name} ({len(self.categories)} categories)"
        return f"{self.name} ({self.kind}{', with gaps' if self.gaps else ''})"

    def values(self, table: Table) -> Values:
        if self.kind == "date":
            middle = 1970 + round((self.low + self.high) / 2 / 365.25)
            return table.dates(self.name, self.spelling, middle if self.high > self.low else None)
        return table.numbers(self.name)

    def spelled_as(self, table: Table) -> "Column":
        """The same, reading doubtful dates as `table` writes them, if it shows how."""
        spelling = table.spelling(self.name) if self.kind == "date" else ""
        return dataclasses.replace(self, spelling=spelling) if spelling else self

    def category_features(self, table: Table, notes: Notes) -> Bool[np.ndarray, "rows width"]:
        found, names = _categories(table, self.name)
        position = matches(names, self.categories)
        if len(unseen := names[position < 0]):
            notes.append(
                f"{self.name!r} has categories that training had few or none of, which count as "
                f"none of the others: {some(unseen)}"
            )
        return position[found][:, None] == np.arange(self.width)[None]

    def value_features(self, values: Values, notes: Notes) -> Float[np.ndarray, "rows width"]:
        gap = np.isnan(values)
        if gap.any():
            values = np.where(gap, self.fill, values)
            if not self.gaps:
                notes.append(
                    f"{self.name!r} has {counted(gap.sum(), 'gap')}, and training had none; "
                    f"a gap counts as the median, {self.show(self.fill)}"
                )
        return np.stack([values, gap], 1) if self.gaps else values[:, None]

    def note_far(self, values: Values, notes: Notes) -> None:
        margin = _FAR * self.high - _FAR * self.low
        if (far := (values < self.low - margin) | (values > self.high + margin)).any():
            notes.append(
                f"{self.name!r} is far outside the training range, {self.show(self.low)} to "
                f"{self.show(self.high)}, in {counted(far.sum(), 'row')} (such as "
                f"{self.show(values[far][0])}); predictions that rest on them are unreliable"
            )

    def show(self, value: float) -> str:
        if self.kind == "date" and abs(value) < 1e6:
            return str(np.datetime64(int(value // 1), "D"))
        return f"{value:g}"


def fit_input(table: Table, name: str, kind: Kind, train: Bool[np.ndarray, " rows"]) -> Column:
    """Every row helps to tell how a column is written. Only `train` rows give statistics."""
    if kind == "category":
        found, names = _categories(table, name)
        counts = np.bincount(found[train], minlength=len(names))
        commonest = np.argsort(-counts, kind="stable")[: min(MAX_CATEGORIES, (counts > 0).sum())]
        column = Column(name, kind, categories=tuple(sorted(map(str, names[commonest]))))
        varies = len(commonest) > 1
    else:
        remedy = "correct or empty the cell, or name the column in --category_columns"
        values = (table.dates(name) if kind == "date" else table.numbers(name, remedy))[train]
        column = Column.of_values(name, kind, values).spelled_as(table)
        varies = len(pd.unique(values)) > 1
    return column if varies else Column(name, "constant")


def _categories(table: Table, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Each row's index into the sorted names, which ignore letter case. A gap is the name ""."""
    codes, spellings = pd.factorize(table.text(name))
    names, index = np.unique(np.array(list(map(folded, spellings)), object), return_inverse=True)
    return index[codes], names
