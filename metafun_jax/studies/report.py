"""Writing a study's results: Markdown for people and CSV for programs."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from metafun_jax.data.tables.writing import write_table
from metafun_jax.evaluation.cache import describe
from metafun_jax.files import check_output, head, write_text

# An underscore inside a word is plain text already.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")


@dataclasses.dataclass(frozen=True)
class Report:
    """A study's results.

    Attributes:
      table: the rows of its CSV file, as a data frame.
      text: the content of its Markdown file.
    """

    table: pd.DataFrame
    text: str

    def write(self, folder: Path, name: str) -> None:
        write_table(self.table, folder / f"{name}.csv")
        write_text(folder / f"{name}.md", self.text + "\n")


def check_report(
    folder: Path, name: str, header: str, inputs: Sequence[str], *, figure: bool = False
) -> None:
    """A study may replace a table that starts with its `header`, and the files made from it."""
    table = folder / f"{name}.csv"
    check_output(table, lambda path: head(path).replace('"', "").startswith(header), inputs)
    check_output(folder / f"{name}.md", lambda path: table.exists() and "\n| ---" in head(path))
    if figure:
        check_output(
            folder / f"{name}.png", lambda path: table.exists() and "Matplotlib" in head(path)
        )


def plain(text: object) -> str:
    """Text that Markdown shows as it is, on one line."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(str(text).split()))


def markdown(rows: Sequence[Mapping[str, object]]) -> str:
    """A table that also lines up in a terminal. A column that is empty throughout is left out."""
    names = [name for name in rows[0] if any(row[name] != "" for row in rows)]
    lines = [names, *([str(row[name]) for name in names] for row in rows)]
    cells = [[plain(cell) for cell in line] for line in lines]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)


def with_interval(mean: float, ci95: float, sign: str = "") -> str:
    """A mean and its interval, both rounded to the second digit of the interval."""
    if math.isnan(mean):
        return ""
    if not 1e-7 < ci95 < 1e6:
        return f"{mean:{sign}.4g}" + ("" if math.isnan(ci95) else f" +- {ci95:.2g}")
    places = max(1 - math.floor(math.log10(ci95)), 0)
    return f"{mean:{sign}.{places}f} +- {ci95:.{places}f}"


def number(value: float | None, form: str) -> str:
    return "" if pd.isna(value) else format(value, form)


def section(split: str, episodes: int, about: dict[str, Any], rows: Sequence[Mapping]) -> str:
    """A Markdown table, under a line that says which episodes it is of."""
    return f"{episodes:,} {split} episodes ({describe(about)})\n\n{markdown(rows)}"


def interval_note(overs: Iterable[str]) -> str:
    """Says what the intervals of trained models resample."""
    kinds = set(overs) - {""}
    notes = ["95% intervals are over seeds."] if "seeds" in kinds else []
    notes += [
        f"With one seed, 95% intervals are over {kind} and leave out the spread between seeds."
        for kind in kinds - {"seeds"}
    ]
    return " ".join(notes)
