"""From a file, as a spreadsheet saves it, to a data frame of its cells."""

import collections
import csv
import io
import itertools
import lzma
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import IO

import fsspec.compression
import fsspec.utils
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import python_calamine

from metafun_jax.config.sources import TABLE_SUFFIXES, WORKBOOK_SUFFIXES
from metafun_jax.console import counted, some
from metafun_jax.errors import MetaFunError

UNNAMED = "Unnamed: "  # Starts the name of a column with no heading, as in pandas.
MAX_TEXT = 2**31  # Bytes, once unpacked.

_DELIMITERS = "\t;|,"  # A tie goes to the first: commas are the likeliest to be inside cells.
_HEAD_ROWS = 50  # The header is looked for among these.
_BROKEN = (
    *(pa.ArrowException, csv.Error, python_calamine.CalamineError),
    *(OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile),  # From unpacking.
)


def read_table(path: Path, expected: Collection[str] = ()) -> pd.DataFrame:
    """The cells of a table: as typed if the file has types, and otherwise as text ("" if blank).

    Titles above the header and blank rows are dropped. The index holds the row numbers that a
    spreadsheet would show. Names of `expected` columns help to find the header.
    """
    name, wanted = path.name.lower(), set(map(folded, expected))
    if not name.endswith(TABLE_SUFFIXES) or path.is_dir():
        raise MetaFunError(f"{path} is not a table; give a .csv, .tsv, .xlsx or .parquet file")
    with path.open("rb") as file:
        try:
            if name.endswith(".parquet"):
                return _read_parquet(file)
            if name.endswith(WORKBOOK_SUFFIXES):
                return _read_workbook(path, file, wanted)
            return _read_text(path, file, wanted)
        except UnicodeDecodeError:
            raise MetaFunError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
        except _BROKEN as error:
            raise MetaFunError(f"{path} is not a whole table ({error}); save it again") from None


def read_frame(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    """A user's data frame, as `read_table` would give it. Its rows are numbered from 0."""
    frame = with_index_columns(frame).reset_index(drop=True)
    header = [str(column).strip() for column in frame.columns]
    _check_distinct(name, header)
    return frame.set_axis(header, axis=1)


def folded(name: object) -> str:
    """A name without the differences that people do not mean: letter case and spacing."""
    words = unicodedata.normalize("NFKC", str(name)).casefold().replace("_", " ").split()
    return " ".join(words)


def with_index_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """The named levels of the index become columns too."""
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    return frame.reset_index(levels).set_axis(frame.index) if levels else frame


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


def _read_parquet(file: IO[bytes]) -> pd.DataFrame:
    table = pyarrow.parquet.ParquetFile(file).read(use_pandas_metadata=True)
    for index, field in enumerate(table.schema):
        if pa.types.is_string_view(field.type) or pa.types.is_binary_view(field.type):
            plain = pa.large_string() if pa.types.is_string_view(field.type) else pa.large_binary()
            table = table.set_column(index, field.name, table[index].cast(plain))
    # Arrow's types keep whole numbers whole beside gaps. Its extensions are pandas's own types.
    frame = table.to_pandas(
        types_mapper=lambda kind: (
            None if isinstance(kind, pa.ExtensionType) else pd.ArrowDtype(kind)
        )
    )
    return with_index_columns(frame).set_axis(pd.RangeIndex(1, len(frame) + 1))


def _read_workbook(path: Path, file: IO[bytes], expected: set[str]) -> pd.DataFrame:
    """The one sheet whose header has the most expected names."""
    sheets = pd.read_excel(
        file, None, header=None, dtype=object, na_filter=False, engine="calamine"
    )
    heads = {
        name: _filled(enumerate(sheet[:_HEAD_ROWS].astype(str).to_numpy().tolist(), 1))
        for name, sheet in sheets.items()
    }
    found = {name: _fit(rows.values(), expected)[0] for name, rows in heads.items() if rows}
    best = [name for name in found if found[name] == max(found.values())]
    if not best:
        raise MetaFunError(f"{path} is empty")
    if len(best) > 1:
        raise MetaFunError(f"{path} has a table in each of the sheets {some(best)}; keep only one")
    line, header = _header(path, heads[best[0]], expected)
    sheet = sheets[best[0]]
    cells = _tidied(sheet.set_axis(sheet.index + 1).set_axis(header, axis=1).loc[line + 1 :])
    return cells.mask(cells == "").apply(_typed)


def _typed(cells: pd.Series) -> pd.Series:
    """A sheet's column that mixes types is text, as it would be in a CSV file."""
    cells = cells.infer_objects().convert_dtypes()
    return cells.astype(str) if cells.dtype == object else cells


def _read_text(path: Path, file: IO[bytes], expected: set[str]) -> pd.DataFrame:
    unpack = fsspec.compression.compr[fsspec.utils.infer_compression(path.name)]
    content = unpack(file, mode="r").read(MAX_TEXT + 1)
    if len(content) > MAX_TEXT:
        raise MetaFunError(f"{path} holds over {MAX_TEXT >> 30} GiB of text; save it as Parquet")
    text = content.decode("utf-8-sig")
    del content
    if not text.strip():
        raise MetaFunError(f"{path} is empty")
    head = list(itertools.islice(io.StringIO(text[: 2**22], newline=""), _HEAD_ROWS))
    usual = "\t" if ".tsv" in path.name.lower() else ","
    fits = {each: _fit(_rows(head, each).values(), expected) for each in _DELIMITERS}
    delimiter = max(fits, key=lambda each: (*fits[each], not fits[each][1] and each == usual))
    line, header = _header(path, _rows(head, delimiter), expected)
    body = text[len("".join(head[:line])) :]
    frame = _parse(path, body, header, delimiter, line + 1)
    _check_quotes(path, frame, body, delimiter)
    frame = _tidied(frame)
    frame.attrs["delimiter"] = delimiter
    return frame


def _tidied(frame: pd.DataFrame) -> pd.DataFrame:
    """Without blank rows, and without blank columns that have no heading."""
    filled = pd.DataFrame(
        {name: cells.astype(str).str.strip() != "" for name, cells in frame.items()}
    )
    kept = [name for name in frame if not name.startswith(UNNAMED) or filled[name].any()]
    return frame.loc[filled.any(axis=1), kept]


def _rows(lines: list[str], delimiter: str) -> dict[int, list[str]]:
    """The rows that are not blank, by the line on which each ends."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return _filled((reader.line_num, row) for row in reader)


def _filled(rows: Iterable[tuple[int, list[str]]]) -> dict[int, list[str]]:
    return {line: row for line, row in rows if "".join(row).strip()}


def _matches(row: list[str], expected: set[str]) -> int:
    return len(expected.intersection(map(folded, row)))


def _fit(rows: Collection[list[str]], expected: set[str]) -> tuple[int, int]:
    """How well a delimiter splits: the names that it finds, then the rows of one width."""
    widths = collections.Counter(len(row) for row in rows if len(row) > 1)
    alike = max(widths.values(), default=0)
    found = max((_matches(row, expected) for row in rows), default=0)
    return found, alike if 2 * alike > len(rows) else 0


def _header(path: Path, rows: dict[int, list[str]], expected: set[str]) -> tuple[int, list[str]]:
    """The first row with the most expected names, and over half as full as the fullest."""
    if not rows:
        raise MetaFunError(f"{path} has no header in its first {_HEAD_ROWS} rows; add one")

    def filled(row: Iterable[str]) -> int:
        return sum(bool(cell.strip()) for cell in row)

    most = max(map(filled, rows.values()))
    line = max(rows, key=lambda at: (_matches(rows[at], expected), 2 * filled(rows[at]) > most))
    header = [name.strip() or f"{UNNAMED}{i}" for i, name in enumerate(rows[line])]
    _check_distinct(path, header)
    return line, header


def _check_distinct(table: Path | str, header: list[str]) -> None:
    if repeated := [name for name, count in collections.Counter(header).items() if count > 1]:
        raise MetaFunError(f"{table} has more than one column called {some(repeated)}; rename one")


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
    return table.to_pandas().set_axis(numbers.delete([row.number - 1 for row in uneven]))


def _check_quotes(path: Path, frame: pd.DataFrame, body: str, delimiter: str) -> None:
    """The parser lets a stray quote swallow rows, up to the next quote or the end of the file."""
    if '"' not in body:
        return
    long = [cells[cells.str.contains("[\r\n]")] for _, cells in frame.items()]
    # Prose has a space after each comma, and no tabs. Swallowed rows have their delimiters.
    between_cells = re.escape(delimiter) + ("" if delimiter == "\t" else r"(?!\s)")
    position = 0
    for row, cell in pd.concat(long).sort_index(kind="stable").items():
        position = body.find('"' + cell.replace('"', '""') + '"', position)
        delimiters, breaks = (len(re.findall(each, cell)) for each in (between_cells, "\r\n?|\n"))
        if position < 0 or 0 < delimiters == breaks * (frame.shape[1] - 1):
            raise MetaFunError(
                f"{path}, row {row}: a quote is never closed in its row, so later rows would join "
                f"{cell[:40]!r}; close or delete it"
            )
