"""Which of a table's columns are inputs, and of what kind."""

import re

import numpy as np
import pandas as pd

from metafun_jax.config import DataConfig
from metafun_jax.console import some
from metafun_jax.data.tables.cells import Kind, Table, is_nested
from metafun_jax.data.tables.columns import MAX_CATEGORIES, Notes
from metafun_jax.data.tables.reading import UNNAMED, find_column, folded
from metafun_jax.data.tables.rows import split_numbers
from metafun_jax.data.tables.tasks import task_names
from metafun_jax.errors import MetaFunError

_TIME_WORDS = r"date|day|week|month|time|period|stamp|datum|fecha|^(?:t|ds|dt|ts)$"
_ROW_WORDS = r"(?:row|record|obs)? ?(?:id|index|idx|#|no\.?|nr|num|number)|row"
# Dates as a spreadsheet's days, or as Unix time from seconds to nanoseconds. Each entry has the
# lowest and highest value of recent decades, and the length of a day.
_SERIALS = ((20_000, 60_000, 1), *((5e8 * k, 2.5e9 * k, 86_400 * k) for k in (1, 1e3, 1e6, 1e9)))


def named_columns(config: DataConfig) -> list[tuple[str, str]]:
    """Each column that a flag gives a role, after the flag's name."""
    lists = ("task_column", "y_columns", "x_columns")
    single = ("label_column", "split_column", "order_column")
    return [
        *((flag, name) for flag in single if (name := getattr(config, flag))),
        *((flag, name) for flag in lists for name in getattr(config, flag)),
    ]


def check_flags(config: DataConfig) -> None:
    if config.y_columns and not config.task_column:
        raise MetaFunError(
            f"regression on {config.data} needs --task_column: the column that says which shop, "
            "patient or sensor a row belongs to"
        )
    if config.order_column and not config.x_columns:
        raise MetaFunError(
            "--order_column needs --x_columns: the columns that are known ahead of time, which "
            f"may be just --x_columns={config.order_column}"
        )
    if config.frequencies == "natural" and not config.task_column:
        raise MetaFunError("--frequencies=natural needs --task_column, whose tasks are the samples")
    if config.horizon is not None and not config.order_column:
        raise MetaFunError("--horizon has no effect without --order_column; add it or remove this")


def input_kinds(table: Table, config: DataConfig, notes: Notes) -> dict[str, Kind]:
    """The input columns, in the order in which arrays hold them."""
    roles = _roles(table, config)
    categories = {find_column(table.frame, name, table.name) for name in config.category_columns}
    named = [name for name, flag in roles.items() if flag in ("x_columns", "order_column")]
    free = [name for name in table.frame.columns if name not in roles]
    nested = [name for name in free if is_nested(table.frame[name])]
    kinds: dict[str, Kind] = {
        name: "category" if name in categories else table.kind(name)
        for name in (*named, *free)
        if name not in nested
    }
    for name in named:
        if kinds[name] == "number" and table.has_compact_dates(name):
            kinds[name] = "date"
    if config.y_columns and not config.order_column:
        _check_time(table, kinds, named, config)
    if config.x_columns:
        chosen = named
        if free:
            notes.append(f"left out, as they are not in --x_columns: {some(free, 20)}")
    else:
        reasons = {name: _reason_to_leave_out(table, name, kinds.get(name)) for name in free}
        notes += [f"left out {name!r}: {reason}" for name, reason in reasons.items() if reason]
        chosen = [name for name in free if not reasons[name]]
    if unused := categories.difference(chosen):
        raise MetaFunError(f"--category_columns names {some(sorted(unused))}, which is no input")
    return {name: kinds[name] for name in chosen}


def reshaping_hint(table: Table) -> str:
    """Advice to add to an error if the table seems to have a column for each time."""
    names = pd.Series(list(map(str, table.frame.columns)), dtype=str)
    times = names[names.str.contains(r"(?:^|\D)(?:19|20)\d\d|^\d+$|^[A-Za-z]{3}-\d\d$")]
    if len(times) < 3:
        return ""
    return (
        f". It seems to have a column for each time ({some(times, 3)}): reshape it to a row for "
        "each task and time, as pandas.melt does"
    )


def _roles(table: Table, config: DataConfig) -> dict[str, str]:
    """From the table's own name for a column to its flag."""
    roles: dict[str, str] = {}
    for flag, given in named_columns(config):
        name = find_column(table.frame, given, table.name)
        if (earlier := roles.pop(name, None)) and (earlier, flag) != ("order_column", "x_columns"):
            raise MetaFunError(f"{name!r} is in both --{earlier} and --{flag}; give it one role")
        roles[name] = flag
    return roles


def _check_time(table: Table, kinds: dict[str, Kind], named: list[str], config: DataConfig) -> None:
    """A score for filling in between known dates must not pass for that of a forecast."""
    task = pd.factorize(task_names(table, config.task_column))[0]
    times = [name for name, kind in kinds.items() if _is_time(table, name, kind, task)]
    if times and not set(times) & set(named):
        raise MetaFunError(
            f"{table.name}: column {times[0]!r} holds dates; forecast along it with "
            f"--order_column={times[0]}, or name it in --x_columns to interpolate between dates"
        )


def _is_time(table: Table, name: str, kind: Kind, task: np.ndarray) -> bool:
    """Whether it holds dates, in any form, that move within the tasks."""
    if kind == "category":
        return False
    if kind == "date" or table.has_compact_dates(name):
        return bool((table.text(name).groupby(task).nunique() > 1).any())
    start = pd.to_numeric(table[name].iloc[:20], errors="coerce").astype(float).dropna()
    day = next((d for low, high, d in _SERIALS if len(start) and start.between(low, high).all()), 0)
    if not day:
        return False
    # Salaries lie in the range of a spreadsheet's dates too, but not in even steps.
    values = pd.to_numeric(table[name], errors="coerce").to_numpy(float, na_value=np.nan) / day
    order = np.lexsort([values, task])
    steps = np.diff(values[order])[np.diff(task[order]) == 0]
    if not len(steps := steps[steps > 0]):
        return False
    step = np.median(steps)
    even = step <= 366 and np.mean(np.isclose(steps, step, 0.1, 0)) > 0.6
    return bool(even or re.search(_TIME_WORDS, folded(name)))


def _numbers_rows(table: Table, name: str) -> bool:
    """Whether each row has a whole number of its own, and those count up or are called an ID."""
    if not table[name].iloc[:20].astype(str).str.fullmatch(r" *\d+(?:\.0)? *").all():
        return False
    values = pd.to_numeric(table[name], errors="coerce").dropna().astype(float)
    counts = np.ptp(values) < 2 * len(values) or re.fullmatch(_ROW_WORDS, folded(name))
    return bool(values.is_unique and 2 * len(values) > len(table) and counts)


def _reason_to_leave_out(table: Table, name: str, kind: Kind | None) -> str:
    if kind is None:
        return "its cells hold lists, records or bytes"
    if kind == "date":
        return "it holds dates; --x_columns can name it"
    if kind == "number" and _numbers_rows(table, name):
        return "it numbers the rows; --x_columns can name it"
    if not folded(name) or name.startswith(UNNAMED):
        return "it has no heading"
    if kind == "category" and np.all(split_numbers(table, name) >= 0):
        return f"it names splits; --split_column={name} would use them"
    if kind == "category" and table[name].nunique() > max(len(table) / 2, MAX_CATEGORIES):
        return "most rows have a text of their own"
    return ""
