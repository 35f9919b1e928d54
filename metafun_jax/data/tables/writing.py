"""From a data frame to a file in which users' text stays text."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from metafun_jax.config.sources import OUTPUT_SUFFIXES
from metafun_jax.data.tables.cells import is_nested
from metafun_jax.errors import MetaFunError
from metafun_jax.files import replacing

# With \s in a pattern, pandas leaves Arrow's engine for one far slower.
_FORMULA = r"[ \n]*[=+\-@\t\r]"  # What a spreadsheet would run.
_SIGNED_NUMBER = r" *[+-][$€£]?[0-9.,' ]*(?:[eE][+-]?[0-9]+)?[%$€£]? *"


def write_table(frame: pd.DataFrame, path: Path) -> None:
    """Writes .csv, .tsv or .parquet, whole or not at all, without the index.

    In the first two, text that a spreadsheet would run as a formula gets an apostrophe in front.
    """
    suffix = path.suffix.lower()
    if suffix not in OUTPUT_SUFFIXES:
        raise MetaFunError(f"{path} must end in .csv, .tsv or .parquet")
    with replacing(path) as draft:
        if suffix == ".parquet":
            frame.to_parquet(draft, index=False)
            return
        inert = pd.DataFrame({i: _inert(cells) for i, (_, cells) in enumerate(frame.items())})
        header = _inert(pd.Series(frame.columns, dtype=str)).tolist()
        table = pa.Table.from_pandas(inert, preserve_index=False).rename_columns(header)

        def write(quoting: str) -> None:
            options = pyarrow.csv.WriteOptions(
                delimiter="\t" if suffix == ".tsv" else ",",
                quoting_style=quoting,
                quoting_header=quoting,
            )
            pyarrow.csv.write_csv(table, draft, options)

        try:
            write("none")
        except pa.ArrowInvalid:  # A cell holds a delimiter, a quote or a line break.
            write("needed")


def _inert(cells: pd.Series) -> pd.Series:
    if pd.api.types.is_numeric_dtype(cells):
        return cells
    text = (cells.astype(object).map(str, "ignore") if is_nested(cells) else cells).astype(str)
    formula = text.str.match(_FORMULA) & ~text.str.fullmatch(_SIGNED_NUMBER)
    return text.mask(formula, "'" + text) if formula.any() else text
