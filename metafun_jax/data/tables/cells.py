"""Reading the cells of a column as text, numbers or dates. What is ambiguous is an error."""

import dataclasses
import functools
from typing import Literal, NoReturn

import numpy as np
import pandas as pd
from jaxtyping import Float

from metafun_jax.data.tables.reading import find_column
from metafun_jax.errors import MetaFunError

Kind = Literal["number", "date", "category"]
Values = Float[np.ndarray, " rows"]  # NaN marks a gap.

# These are gaps among numbers and dates only: as text, NA is Namibia.
_GAP = r"|n/?a|n\.a\.|nan|nat|<na>|null|none|missing|\\n|#n/a|#[a-z/0]+[!?]" + "|[-\u2013\u2014?.]+"
_PLAIN = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_CURRENCIES = "$€£¥₹"
_MONTH = r"(?i:(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*)\.?"
_TIME = r"(?:[ T,]+\d\d?:\d\d.*)?"
_YEAR_FIRST = rf"\d{{4}}(?:-(?:0[1-9]|1[0-2])|[-/.](?:0?\d|1[0-2])[-/.]\d\d?{_TIME})"
_YEAR_LAST = rf"(\d\d?)([-/.])(\d\d?)[-/.](?:\d\d){{1,2}}{_TIME}"
_NAMED_MONTH = (
    rf"(?:[A-Za-z]+,? )?(?:\d\d?[-. ]+{_MONTH}[-, ]+(?:\d\d){{1,2}}"
    rf"|{_MONTH}[- ]+(?:\d\d?,? +)?\d{{4}}){_TIME}"
)
_FEW_CODES = 12  # More values than this that start with a digit are quantities, like 3 kg.


@dataclasses.dataclass(frozen=True)
class Table:
    """A data frame, and what to call it in messages. Columns are found in any letter case."""

    frame: pd.DataFrame
    name: str

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, column: str) -> pd.Series:
        return self.frame[find_column(self.frame, column, self.name)]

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
        text = _text(self[column])
        values = _without_gaps(pd.Series(text.unique(), dtype=str)).dropna()
        if values.str.fullmatch(_PLAIN).all():
            return "number"
        if 2 * _is_date(values).sum() >= len(values):
            return "date"
        bare = _bare(values)
        numbers = _is_number(bare, ".") | _is_number(bare, ",")
        quantities = bare.str.match(r"[<>~+-]?[0-9]").sum()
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

    def dates(self, column: str, day_first: bool | None = None) -> Values:
        """Days since 1970, in UTC. `day_first` settles 01/02/2024 if the column itself does not."""
        times = self[column]
        if times.dtype.kind != "M":
            times = self._parse_dates(column, day_first)
        since = pd.to_datetime(times, utc=True) - pd.Timestamp("1970", tz="UTC").as_unit("s")
        return (since.dt.total_seconds() / 86_400).to_numpy(np.float64, na_value=np.nan)

    def day_first(self, column: str) -> bool | None:
        """Whether dates that end in the year start with the day. None if nothing tells."""
        values = pd.Series(_text(self[column]).unique(), dtype=str)
        parts = values[values.str.fullmatch(_YEAR_LAST)].str.extract(_YEAR_LAST)
        days = (parts[0].astype(int) > 12) | (parts[1] == ".")
        months = parts[2].astype(int) > 12
        if days.any() and months.any():
            raise MetaFunError(
                f"{self.name}: column {column!r} has both {values[days.idxmax()]!r} and "
                f"{values[months.idxmax()]!r}; write its dates as YYYY-MM-DD"
            )
        return bool(days.any()) if days.any() or months.any() else None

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
        """Those that some column of numbers leaves in no doubt."""
        marks: set[str] = set()
        for _, cells in self.frame.items():
            if not _is_numeric(cells):
                bare = _bare(_without_gaps(_text(cells)).dropna())
                fitting = [mark for mark in ".," if _is_number(bare, mark).all()]
                marks.update(fitting if len(fitting) == 1 else ())
        return sorted(marks)

    def _parse_dates(self, column: str, day_first: bool | None) -> pd.Series:
        text = _without_gaps(_text(self[column]))
        values = pd.Series(text.dropna().unique(), dtype=str)
        year_last = values.str.fullmatch(_YEAR_LAST)
        if (evident := self.day_first(column)) is not None:
            day_first = evident
        if year_last.any() and day_first is None:
            problem = "could be day/month or month/day; write the dates as YYYY-MM-DD"
            self.refuse(column, text.isin(values[year_last]), problem)
        parse = functools.partial(pd.to_datetime, errors="coerce", utc=True)
        parts = [
            parse(values[values.str.fullmatch(_YEAR_FIRST)], format="mixed"),
            parse(values[values.str.fullmatch(_NAMED_MONTH)], format="mixed"),
            parse(values[year_last], format="mixed", dayfirst=bool(day_first)),
        ]
        known = pd.concat([part.dt.as_unit("us") for part in parts])
        times = known.set_axis(values[known.index]).reindex(text)
        if (wrong := times.isna().to_numpy() & text.notna().to_numpy()).any():
            self.refuse(column, wrong, "is not a date; write it as YYYY-MM-DD")
        return times


def _is_numeric(cells: pd.Series) -> bool:
    return cells.dtype.kind in "iuf"


def _text(cells: pd.Series) -> pd.Series:
    return cells.astype(str).fillna("").str.strip()


def _without_gaps(text: pd.Series) -> pd.Series:
    return text.mask(text.str.lower().str.fullmatch(f"(?:{_GAP})"))


def _is_date(text: pd.Series) -> pd.Series:
    forms = (_YEAR_FIRST, _YEAR_LAST, _NAMED_MONTH)
    return np.logical_or.reduce([text.str.fullmatch(form) for form in forms])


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
