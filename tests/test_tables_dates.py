"""Dates as people and programs write them."""

import numpy as np
import pandas as pd
import pytest

from metafun_jax.config import DataConfig
from metafun_jax.data.sources import load_dataset
from metafun_jax.data.tables.cells import Table
from metafun_jax.errors import MetaFunError

HOURS = pd.date_range("2023-12-30", periods=80, freq="h")
DAYS = pd.date_range("2023-12-20", periods=50)
WEEKS = pd.date_range("2023-10-02", periods=30, freq="W-MON")
MONTHS = pd.date_range("2022-01-01", periods=30, freq="MS")
QUARTERS = pd.date_range("2019-01-01", periods=20, freq="QS")
YEARS = pd.date_range("1965-12-31", periods=45, freq="YE")
FORECAST = {"order_column": "when", "x_columns": "when"}


def spelled(times, form):
    return [time.strftime(form.replace("%q", str(time.quarter))) for time in times]


@pytest.fixture
def load(tmp_path):
    """Five shops whose sales count up with `when`."""

    def load(when, column="when", **flags):
        shop, step = np.divmod(np.arange(5 * len(when)), len(when))
        frame = pd.DataFrame({"shop": shop, column: np.asarray(when)[step], "sales": step})
        frame.assign(price=np.sin(step)).to_csv(tmp_path / "t.csv", index=False)
        config = DataConfig(str(tmp_path / "t.csv"), task_column="shop", y_columns="sales", **flags)
        return load_dataset(config)

    return load


@pytest.mark.parametrize(
    ("times", "forms"),
    [
        (HOURS, ["%Y%m%d%H", "%Y%m%d%H%M", "%d/%m/%Y %I:%M %p", "%a %b %d %Y %H:%M:%S GMT+0000"]),
        (DAYS, ["%Y%m%d", "%y%m%d", "%d%b%Y", "%d/%m/%y", "%m/%d/%y", "%A, %B %d, %Y"]),
        (DAYS, ["%d%m%Y", "%m%d%Y"]),
        (WEEKS, ["%G-W%V", "%GW%V", "%G%V"]),
        (MONTHS, ["%Y%m", "%m%Y", "%Y-%m", "%m/%Y", "%m.%Y", "%Y/%m", "%b-%y", "%YM%m", "%B %Y"]),
        (QUARTERS, ["%YQ%q", "%Y-Q%q", "Q%q %Y", "%qQ%Y", "%Y.%q"]),
        (YEARS, ["%d/%m/%y", "%d-%b-%y"]),
    ],
    ids=["hours", "days", "digits", "weeks", "months", "quarters", "years"],
)
def test_every_spelling_gives_the_data_of_the_iso_one(load, times, forms):
    expected = load(spelled(times, "%Y-%m-%d %H:%M"), **FORECAST)
    assert expected.spec.format["inputs"][0]["low"] == times[0].timestamp() / 86_400
    for form in forms:
        assert load(spelled(times, form), **FORECAST).fingerprint == expected.fingerprint, form


@pytest.mark.parametrize("zone", ["GMT+0200", "UTC+02:00", "+02:00", "GMT+0200 (Eastern Time)"])
def test_a_zone_east_of_greenwich_is_ahead(zone):
    table = Table(pd.DataFrame({"c": [f"1970-01-02 10:00 {zone}"]}), "t")
    assert table.dates("c") == pytest.approx([1 + 8 / 24])


@pytest.mark.parametrize(
    ("cells", "doubt"),
    [
        (["24-01-20", "24-01-21"], "could start or end with the year"),
        ([f"31/12/{year:02}" for year in range(0, 100, 5)], "could be in either century"),
    ],
)
def test_doubtful_years_are_refused(cells, doubt):
    with pytest.raises(MetaFunError, match=doubt):
        Table(pd.DataFrame({"c": cells}), "t").dates("c")


@pytest.mark.parametrize(
    "when",
    [
        45_292 + np.arange(30),
        1_704_067_200 + 3600 * np.arange(30),
        1_704_067_200_000 + 60_000 * np.arange(30),
        spelled(DAYS, "%Y%m%d"),
    ],
    ids=["spreadsheet", "seconds", "milliseconds", "digits"],
)
def test_dates_saved_as_numbers_raise_the_question_too(load, when):
    with pytest.raises(MetaFunError, match="--order_column=c, or name it in --x_columns"):
        load(when, "c")
    assert load(when, "c", x_columns="c").spec.x_shape == (1,)


def test_numbers_that_only_resemble_dates_stay_numbers(load):
    salaries = np.random.default_rng(0).integers(25_000, 55_000, 30)
    assert load(salaries, "salary").spec.x_shape == (2,)
    for counter in (200_095 + np.arange(30), 1_012_000 + np.arange(30), 1990 + np.arange(30)):
        assert load(counter, **FORECAST).spec.format["inputs"][0]["low"] == counter[0]
