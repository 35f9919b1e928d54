"""Reading the cells of a column as text, numbers or dates. What is ambiguous is an error."""

import dataclasses
import functools
from typing import Literal, NoReturn

import numpy as np
import pandas as pd
from jaxtyping import Float

from metafun_jax.data.tables import dates
from metafun_jax.data.tables.reading import find_column, with_index_columns
from metafun_jax.errors import MetaFunError

Kind = Literal["number", "date", "category"]
Values = Float[np.ndarray, " rows"]  # NaN marks a gap.

# These are gaps among numbers and dates only: as text, NA is Namibia.
_GAP = r"|n/?a|n\.a\.|nan|nat|<na>|null|none|missing|\\n|#n/a|#[a-z/0]+[!?]" + "|[-\u2013\u2014?.]+"
_PLAIN = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_CURRENCIES = "$€£¥₹"
_QUANTITY = r"^[<>~+-]?[0-9][0-9.,:]*([^0-9]*)$"  # A number and its unit, as in 3 kg.
_FEW_CODES, _FEW_UNITS = 12, 4  # Text with fewer values, or more units, is a category.
_SAMPLE = 2000  # Distinct values that tell whether a column holds dates.
_DAY = 86_400


@dataclasses.dataclass(frozen=True)
class Table:
    """A data frame, and what to call it in messages. Columns are found in any letter case."""

    frame: pd.DataFrame
    name: str

    @classmethod
    def of(cls, frame: pd.DataFrame, name: str) -> "Table":
        """A user's data frame, whose index may hold what a file would have as a column."""
        return cls(with_index_columns(frame), name)

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, column: str) -> pd.Series:
        cells = self.frame[find_column(self.frame, column, self.name)]
        if is_nested(cells):
            raise MetaFunError(
                f"{self.name}: the cells of column {column!r} hold lists, records or bytes; give "
                "each of their values a column"
            )
        if cells.dtype.kind == "m":
            return cells.dt.total_seconds() / _DAY
        return cells.dt.to_timestamp() if isinstance(cells.dtype, pd.PeriodDtype) else cells

    def where(self, keep: np.ndarray) -> "Table":
        return self if keep.all() else Table(self.frame[keep], self.name)

    def text(self, column: str) -> pd.Series:
        """Trimmed text, with "" for a gap. 7.0 is 7, as gaps turn whole numbers into floats."""
        codes, cells = pd.factorize(self[column], use_na_sentinel=False)
        text = _text(pd.Series(cells)).str.normalize("NFC")
        return text.str.replace(r"^(-?[0-9]+)\.0$", r"\1", regex=True).iloc[codes]

    def kind(self, column: str) -> Kind:
        """What most of the column's values are. Reading it so then refuses the others."""
        if _is_numeric(self[column]):
            return "number"
        if self[column].dtype.kind == "M":
            return "date"
        values = self._distinct(column)
        if values.str.fullmatch(_PLAIN).all():
            return "number"
        sample = values.iloc[:_SAMPLE]
        if 2 * max(each.count() for each in dates.readings(sample).values()) >= len(sample):
            return "date"
        bare = _bare(values)
        numbers = _is_number(bare, ".") | _is_number(bare, ",")
        units = bare[bare.str.match(_QUANTITY)].str.replace(_QUANTITY, r"\1", regex=True)
        quantities = units.value_counts().iloc[:_FEW_UNITS].sum()
        if 2 * numbers.sum() >= len(values) or quantities > max(len(values) / 2, _FEW_CODES):
            return "number"
        return "category"

    def numbers(self, column: str, remedy: str = "correct or empty the cell") -> Values:
        cells = self[column]
        if not _is_numeric(cells):
            cells = self._parse_numbers(column, remedy)
        values = cells.to_numpy(np.float64, na_value=np.nan)
        if np.isinf(values).any():
            self.refuse(column, np.isinf(values), "is infinite; correct or empty the cell")
        return values

    def dates(self, column: str, spelling: str = "", near: int | None = None) -> Values:
        """Days since 1970, in UTC.

        If the column itself does not, `spelling` settles 01/02/2024, and the year `near` a century.
        """
        times = self[column]
        if times.dtype.kind != "M":
            times = self._parse_dates(column, spelling, near)
        since = pd.to_datetime(times, utc=True) - pd.Timestamp("1970", tz="UTC").as_unit("s")
        return (since.dt.total_seconds() / _DAY).to_numpy(np.float64, na_value=np.nan)

    def spelling(self, column: str) -> str:
        """How the column writes its dates, or "" if it does not show or they are not text."""
        return "" if self[column].dtype.kind == "M" else dates.evident(self._distinct(column))

    def has_compact_dates(self, column: str) -> bool:
        """Whether a column of numbers spells dates, as 20240131 does."""
        start = self[column].iloc[:5].astype(str)  # Rules out most columns at little cost.
        if not start.str.fullmatch(r" *[0-9.]{5,16} *").any():
            return False
        values = self._distinct(column)
        return len(values) > 1 and bool(dates.compact_spelling(values))

    def refuse(self, column: str, wrong: np.ndarray | pd.Series, problem: str) -> NoReturn:
        """Raises an error about the first cell that is `wrong`."""
        row = int(np.argmax(wrong))
        cell = str(self[column].iloc[row])[:60]
        raise MetaFunError(
            f"{self.name}, row {self.frame.index[row]}: {cell!r} in column {column!r} {problem}"
        )

    def _parse_numbers(self, column: str, remedy: str) -> pd.Series:
        text = _without_gaps(_text(self[column]))
        gap, bare, percent = text.isna(), text, None
        if not (gap | text.str.fullmatch(_PLAIN)).all():
            if (gap | text.str.lower().isin(["true", "false"])).all():
                return text.str.lower().eq("true").astype(float).mask(gap)
            bare, percent = _bare(text), text.str.endswith("%")
            if sum(text.str.contains(sign, regex=False).any() for sign in _CURRENCIES) > 1:
                raise MetaFunError(f"{self.name}: column {column!r} mixes currencies; use one")
        fits = {mark: gap | _is_number(bare, mark) for mark in ".,"}
        mark = max(fits, key=lambda each: fits[each].sum())
        if not fits[mark].all():
            self.refuse(column, ~fits[mark], f"is not a number like the others; {remedy}")
        if fits["."].all() and fits[","].all() and bare.str.contains("[.,]").any():
            mark = self._settle_mark(column, bare)
        bare = bare.str.replace("," if mark == "." else ".", "").str.replace(",", ".")
        values = bare.str.removeprefix("+").astype("float64[pyarrow]")
        return values if percent is None else values.mask(percent, values / 100)

    def _settle_mark(self, column: str, bare: pd.Series) -> str:
        """The decimal mark of a column in which every number reads either way, like 1,234."""
        if len(self._decimal_marks) == 1:
            return self._decimal_marks[0]
        if not bare.str.contains(",").any() and self.frame.attrs.get("delimiter") != ";":
            return "."
        self.refuse(
            column,
            bare.str.contains("[.,]"),
            "could have decimals or thousands; save the table with commas between cells, decimal "
            "points and no thousands separators",
        )

    @functools.cached_property
    def _decimal_marks(self) -> list[str]:
        """The decimal marks that some column of numbers leaves in no doubt."""
        marks: set[str] = set()
        for _, cells in self.frame.items():
            if cells.dtype.kind in "OU" and not is_nested(cells):
                bare = _bare(_without_gaps(_text(cells)).dropna())
                fitting = [mark for mark in ".," if _is_number(bare, mark).all()]
                marks.update(fitting if len(fitting) == 1 else ())
        return sorted(marks)

    def _distinct(self, column: str) -> pd.Series:
        values = pd.Series(self.text(column).unique(), dtype=str)
        return _without_gaps(values).dropna().reset_index(drop=True)

    def _parse_dates(self, column: str, spelling: str, near: int | None) -> pd.Series:
        codes, distinct = pd.factorize(self.text(column))
        text = _without_gaps(pd.Series(distinct, dtype=str))
        values = text.dropna()
        try:
            times = dates.read(values, spelling, near)[0].reindex(text.index)
        except dates.Ambiguous as doubt:
            problem, value = doubt.args
            self.refuse(
                column, (text == value).iloc[codes], f"{problem}; write the dates as YYYY-MM-DD"
            )
        if (wrong := (times.isna() & text.notna()).iloc[codes]).any():
            self.refuse(column, wrong, "is not a date like the others; write it as YYYY-MM-DD")
        return times.iloc[codes]


def is_nested(cells: pd.Series) -> bool:
    """Whether the cells are lists, records or bytes, as those of a Parquet file can be."""
    if cells.dtype.kind != "O" or isinstance(cells.dtype, pd.StringDtype):
        return False
    kinds = (list, tuple, dict, set, bytes, np.ndarray)
    return any(isinstance(cell, kinds) for cell in cells.dropna().iloc[:1])


def _is_numeric(cells: pd.Series) -> bool:
    return cells.dtype.kind in "iuf"


def _text(cells: pd.Series) -> pd.Series:
    return cells.astype(str).fillna("").str.strip()


def _without_gaps(text: pd.Series) -> pd.Series:
    return text.mask(text.str.lower().str.fullmatch(f"(?:{_GAP})"))


def _bare(text: pd.Series) -> pd.Series:
    """Numbers without their currency, percent sign and grouping spaces, and with a plain minus."""
    for pattern, replacement in (
        ("[\u00a0\u202f\u2009\u2019']", " "),
        (rf" *[{_CURRENCIES}] *| *%$|^ +", ""),
        (r" ([0-9]{3})\b", r"\1"),
        ("^[\u2212\u2013]", "-"),
        (r"^\((.*)\)$|^([0-9.,]+)-$", r"-\1\2"),  # As accountants write them.
    ):
        text = text.str.replace(pattern, replacement, regex=True)
    return text


def _is_number(bare: pd.Series, mark: str) -> pd.Series:
    group, point = ("," if mark == "." else r"\."), f"[{mark}]"
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{2,3}})*{group}[0-9]{{3}})"
    digits = rf"(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+)"
    return bare.str.fullmatch(rf"[+-]?{digits}(?:[eE][+-]?[0-9]+)?")
