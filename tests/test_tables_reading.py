"""Files, cells and columns: no model is involved."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from metafun_jax.data.tables.cells import Table
from metafun_jax.data.tables.reading import read_table
from metafun_jax.data.tables.writing import write_table
from metafun_jax.errors import MetaFunError

NAN = np.nan


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", expected=()):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Table(read_table(path, expected), name)

    return read


def column(*cells):
    return Table(pd.DataFrame({"c": list(cells)}), "t")


@pytest.mark.parametrize(
    "content",
    [
        "shop,price\n007,1.5\nNA,-1234.25\n",
        "\ufeffshop,price\r\n007,1.5\r\nNA,-1234.25",
        "shop,price\r007,1.5\rNA,-1234.25\r",
        "shop;price\n007;1,5\nNA;-1.234,25\n",
        "sep=;\nshop;price\n007;1,5 €\nNA;\u22121\u00a0234,25 €\n",
        'shop,price\n007,$1.50\nNA,"($1,234.25)"\n',
        "Prices, May;;\n;;\nShop ;PRICE;\n007;1,5;\n;;\n \n\nNA;-1234,25;\n;;\n",
        "Exported,today\nshop\tprice\n007\t15e-1\nNA\t-1234.25\n",
        "shop, price\n007, +1.5\nNA, -1234.25\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, content):
    table = read(content, expected=["shop", "price"])
    assert table.frame.shape == (2, 2)
    assert table.text("shop").tolist() == ["007", "NA"]
    assert table.numbers("price").tolist() == [1.5, -1234.25]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "t.csv", "is empty"),
        ("a,b\n1,2\n3", "t.csv", "row 3: '3' has 1 cell, but the header has 2"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "t.csv", "row 3: '3,4,5' has 3 cells"),
        ('a,b\n1,"2\n3,4\n', "t.csv", "quote is never closed"),
        ('a\tb\n"Great\t1\nfine\t2\nbad"\t3\n', "t.tsv", "row 2: a quote is never closed"),
        ('a,b\n"Great,1\nfine,2\n"bad" one,3\n', "t.csv", "row 2: a quote is never closed"),
        ("a,a\n1,2\n", "t.csv", "more than one column called 'a'"),
        ("a,b\né,2\n".encode("latin-1"), "t.csv", "save it as CSV UTF-8"),
        ("<html></html>", "t.parquet", "not a whole table"),
        ("a,b\n1,2\n", "t.xlsx", "not a whole table"),
        ("a,b\n1,2\n", "t.csv.gz", "not a whole table"),
        ("a,b\n1,2\n", "t.docx", "not a table"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(read, content, name, message):
    with pytest.raises(MetaFunError, match=message):
        read(content, name)


def test_quoted_lines_and_inches_are_text(read):
    table = read('a,b\n"Dear all,\nwell done",1\na 5" screen,2\n')
    assert table.text("a").tolist() == ["Dear all,\nwell done", 'a 5" screen']


@pytest.mark.parametrize("suffix", [".xlsx", ".csv.gz", ".csv.bz2", ".csv.xz", ".csv.zip"])
def test_workbooks_and_packed_files_give_the_same_cells(tmp_path, suffix):
    days = pd.date_range("1970-01-02", periods=2)
    frame = pd.DataFrame({"shop": ["007", "NA"], "day": days, "price": [0.1, None]})
    path = tmp_path / f"t{suffix}"
    if suffix == ".xlsx":
        with pd.ExcelWriter(path) as book:
            pd.DataFrame({"About": ["Prices"]}).to_excel(book, sheet_name="notes", index=False)
            frame.to_excel(book, sheet_name="data", startrow=2, startcol=1, index=False)
    else:
        frame.to_csv(path, index=False)
    table = Table(read_table(path, ["shop"]), "t")
    assert list(table.frame) == list(frame) and table.text("shop").tolist() == ["007", "NA"]
    np.testing.assert_array_equal(
        [table.dates("day"), table.numbers("price")], [[1, 2], [0.1, NAN]]
    )


def test_a_workbook_with_two_tables_is_refused(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        for year in ("2023", "2024"):
            pd.DataFrame({"shop": [1]}).to_excel(book, sheet_name=year)
    with pytest.raises(MetaFunError, match="each of the sheets '2023', '2024'"):
        read_table(tmp_path / "t.xlsx", ["shop"])


def test_an_error_names_the_row_that_a_spreadsheet_shows(read):
    with pytest.raises(MetaFunError, match=r"t\.csv, row 7: 'about 3' in column 'b'"):
        read("Title\n\na,b\n1,2\n\n1,2\n1,about 3\n").numbers("b")


def test_an_ambiguous_mark_is_settled_by_other_columns_or_refused(read):
    assert read("a;b\n1.234;0,5\n").numbers("a") == [1234]
    assert read("a;b\n1.234;0.5\n").numbers("a") == [1.234]
    assert read('a,b\n"1,234",0.5\n').numbers("a") == [1234]
    assert read("a,b\n1.234,5\n").numbers("a") == [1.234]
    for content in ("a;b\n1.234;5\n", 'a,b\n"1,234",5\n'):
        with pytest.raises(MetaFunError, match="decimals or thousands"):
            read(content).numbers("a")


def test_gaps_and_percentages():
    values = column("", "NA", "n/a", "#DIV/0!", "-", None, "12.5%", "3").numbers("c")
    np.testing.assert_array_equal(values, [NAN] * 6 + [0.125, 3])


@pytest.mark.parametrize("cells", [("1", "1e999"), (1.0, np.inf), ("1.5", "2,5"), ("$1", "€2")])
def test_numbers_that_cannot_be_trusted_are_refused(cells):
    with pytest.raises(MetaFunError, match="column 'c'"):
        column(*cells).numbers("c")


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1))
def test_any_float_survives_as_text(values):
    assert column(*map(repr, values)).numbers("c").tolist() == values


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (("1,5", "2,25", ""), "number"),
        (("1", "2", "3", "oops", "oops", "oops", "oops"), "number"),
        (tuple(f"{i} kg" for i in range(20)), "number"),
        (("18-24", "25-34", "65+"), "category"),
        (("May", "June"), "category"),
        (tuple(f"{i + 70}-AB-{i:03}" for i in range(20)), "category"),
        ((True, False), "category"),
        (("2024-01", "2024-02"), "date"),
        (("1/2/24", "3/4/24"), "date"),
        (tuple(pd.date_range("2024", periods=2)), "date"),
    ],
)
def test_kinds(cells, kind):
    assert column(*cells).kind("c") == kind


@pytest.mark.parametrize(
    "cells",
    [
        ("1970-02-01", "1970-01-13 12:00", ""),
        ("1970-02-01T01:00:00+01:00", "1970-01-13T12:00Z", "NA"),
        ("01/02/1970", "13/01/1970 12:00", ""),
        ("2/1/1970", "1/13/1970 12:00 PM", ""),
        ("01.02.1970", "13.01.1970 12:00:00", ""),
        ("1 Feb 1970", "January 13, 1970 12:00", ""),
        (pd.Timestamp("1970-02-01"), pd.Timestamp("1970-01-13 12:00"), None),
    ],
)
def test_dates_are_days_since_1970(cells):
    np.testing.assert_array_equal(column(*cells).dates("c"), [31, 12.5, NAN])


def test_dates_are_never_guessed():
    for cells in (("01/02/1970",), ("13/01/1970", "01/13/1970"), ("1970-02-30",), ("1970-13-01",)):
        with pytest.raises(MetaFunError, match="YYYY-MM-DD"):
            column(*cells).dates("c")
    assert column("01/02/1970").dates("c", "day first") == [31]


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
def test_written_text_stays_text(tmp_path, suffix):
    kept = ["007", "-1,5", "+3e-2", 'a "b",\tc', "two\nlines", "one\rline", "NA"]
    formulas = ["=1+1", "@SUM(A1)", "-2+3", " =A1", "+cmd|x"]
    path = tmp_path / f"out{suffix}"
    write_table(pd.DataFrame({"=name": kept + formulas, "n": -0.1}), path)
    frame = read_table(path)
    assert frame["'=name"].tolist() == kept + [f"'{text}" for text in formulas]
    assert set(frame["n"]) == {"-0.1"}


def test_parquet_keeps_its_types_and_a_named_index(tmp_path):
    frame = pd.DataFrame({"key": ["=a", "b"], "id": pd.array([2**60 + 1, None])})
    frame.set_index("key").to_parquet(tmp_path / "in.parquet")
    write_table(read_table(tmp_path / "in.parquet"), tmp_path / "out.parquet")
    back = pd.read_parquet(tmp_path / "out.parquet")
    assert back["key"].tolist() == ["=a", "b"] and back["id"][0] == 2**60 + 1
