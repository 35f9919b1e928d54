"""From a file, as a spreadsheet saves it, to a data frame of its cells."""

import collections
import csv
import io
import itertools
import unicodedata
from collections.abc import Collection, Iterable
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from metafun_jax.config.data import TABLE_SUFFIXES
from metafun_jax.console import counted, some
from metafun_jax.errors import MetaFunError

UNNAMED = "Unnamed: "  # Starts the name of a column with no heading, as in pandas.

_DELIMITERS = "\t;|,"  # A tie goes to the first: commas are the likeliest to be inside cells.
_HEAD_ROWS = 50  # The header is looked for among these.


def read_table(path: Path, expected: Collection[str] = ()) -> pd.DataFrame:
    """The cells of a table: as typed in Parquet, and otherwise as text, with "" for a blank.

    Titles above the header and blank rows are dropped. The index holds the row numbers that a
    spreadsheet would show. Names of `expected` columns help to find the header.
    """
    if path.suffix.lower() not in TABLE_SUFFIXES or path.is_dir():
        raise MetaFunError(f"{path} is not a table; give a .csv, .tsv or .parquet file")
    try:
        if path.suffix.lower() == ".parquet":
            return _read_parquet(path)
        return _read_text(path, {folded(name) for name in expected})
    except UnicodeDecodeError:
        raise MetaFunError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    except (pa.ArrowException, csv.Error) as error:
        raise MetaFunError(f"{path} is not a whole table ({error}); save it again") from None


def folded(name: object) -> str:
    """A name without the differences that people do not mean: letter case and spacing."""
    words = unicodedata.normalize("NFKC", str(name)).casefold().replace("_", " ").split()
    return " ".join(words)


def matching_columns(frame: pd.DataFrame, name: str) -> list[str]:
    exact = [column for column in frame.columns if str(column) == name]
    return exact or [column for column in frame.columns if folded(column) == folded(name)]


def find_column(frame: pd.DataFrame, name: str, source: object) -> str:
    """The column called `name`, in any letter case. `source` names the table in errors."""
    matches = matching_columns(frame, name)
    if not matches:
        raise MetaFunError(f"{source} has no column {name!r}; it has {some(frame.columns, 12)}")
    if len(matches) > 1:
        raise MetaFunError(f"{source} has {len(matches)} columns called {name!r}; rename one")
    return matches[0]


def _read_parquet(path: Path) -> pd.DataFrame:
    # Arrow's types keep whole numbers whole beside gaps.
    frame = pd.read_parquet(path, dtype_backend="pyarrow")
    frame = frame.reset_index([name for name in frame.index.names if name not in (None, *frame)])
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def _read_text(path: Path, expected: set[str]) -> pd.DataFrame:
    with path.open(encoding="utf-8-sig", newline="") as file:
        text = file.read()
    if not text.strip():
        raise MetaFunError(f"{path} is empty")
    head = list(itertools.islice(io.StringIO(text[: 2**22], newline=""), _HEAD_ROWS))
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    fits = {each: _fit(_rows(head, each).values(), expected) for each in _DELIMITERS}
    delimiter = max(fits, key=lambda each: (*fits[each], not fits[each][1] and each == usual))
    rows = _rows(head, delimiter)
    if not rows:
        raise MetaFunError(f"{path} has no header in its first {_HEAD_ROWS} rows; add one")
    header_line = _header_line(rows, expected)
    header = [name.strip() or f"{UNNAMED}{i}" for i, name in enumerate(rows[header_line])]
    if repeated := [name for name, count in collections.Counter(header).items() if count > 1]:
        raise MetaFunError(f"{path} has more than one column called {some(repeated)}; rename one")

    body = text[len("".join(head[:header_line])) :]
    frame = _parse(path, body, header, delimiter, header_line + 1)
    filled = pd.DataFrame({name: frame[name].str.strip() != "" for name in header})
    kept = [name for name in header if not name.startswith(UNNAMED) or filled[name].any()]
    frame = frame.loc[filled.any(axis=1), kept]
    frame.attrs["delimiter"] = delimiter
    return frame


def _rows(lines: list[str], delimiter: str) -> dict[int, list[str]]:
    """The rows that are not blank, by the line on which each ends."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    numbered = ((reader.line_num, row) for row in reader)
    return {line: row for line, row in numbered if "".join(row).strip()}


def _matches(row: list[str], expected: set[str]) -> int:
    return len(expected.intersection(map(folded, row)))


def _fit(rows: Collection[list[str]], expected: set[str]) -> tuple[int, int]:
    """How well a delimiter splits: the names that it finds, then the rows of one width."""
    widths = collections.Counter(len(row) for row in rows if len(row) > 1)
    alike = max(widths.values(), default=0)
    found = max((_matches(row, expected) for row in rows), default=0)
    return found, alike if 2 * alike > len(rows) else 0


def _header_line(rows: dict[int, list[str]], expected: set[str]) -> int:
    """The first row with the most expected names, and over half as full as the fullest."""

    def filled(row: Iterable[str]) -> int:
        return sum(bool(cell.strip()) for cell in row)

    most = max(map(filled, rows.values()))
    return max(
        rows, key=lambda line: (_matches(rows[line], expected), 2 * filled(rows[line]) > most)
    )


def _parse(path: Path, body: str, header: list[str], delimiter: str, first: int) -> pd.DataFrame:
    """The rows below the header, which start at row number `first`."""
    uneven: list[pyarrow.csv.InvalidRow] = []

    def on_uneven_row(row: pyarrow.csv.InvalidRow) -> str:
        uneven.append(row)
        return "error" if row.text.replace(delimiter, "").strip() else "skip"

    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader((body or "\n").encode()),
            pyarrow.csv.ReadOptions(column_names=header, use_threads=False, block_size=2**24),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_uneven_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(header, pa.string())),
        )
    except pa.ArrowInvalid:
        if not uneven:
            raise
        row = uneven[-1]
        raise MetaFunError(
            f"{path}, row {row.number + first - 1}: {row.text[:60]!r} has "
            f"{counted(row.actual_columns, 'cell')}, but the header has {len(header)}; mend or "
            "delete the row"
        ) from None
    numbers = pd.RangeIndex(first, first + len(table) + len(uneven))
    frame = table.to_pandas().set_axis(numbers.delete([row.number - 1 for row in uneven]))
    # The parser lets an open quote swallow the rest of the file.
    last = frame.iat[-1, -1] if len(frame) else ""
    if "\n" in last and body.endswith(last.replace('"', '""')):
        raise MetaFunError(f"{path}, row {frame.index[-1]}: a quote is never closed; close it")
    return frame
