"""Which of a table's columns are inputs, and of what kind."""

import numpy as np

from metafun_jax.config import DataConfig
from metafun_jax.console import some
from metafun_jax.data.tables.cells import Kind, Table
from metafun_jax.data.tables.columns import MAX_CATEGORIES, Notes
from metafun_jax.data.tables.reading import UNNAMED, find_column, folded
from metafun_jax.data.tables.rows import split_numbers
from metafun_jax.errors import MetaFunError


def named_columns(config: DataConfig) -> list[tuple[str, str]]:
    """Each column that a flag gives a role, after the flag's name."""
    single = ("task_column", "label_column", "split_column", "order_column")
    return [
        *((flag, name) for flag in single if (name := getattr(config, flag))),
        *((flag, name) for flag in ("y_columns", "x_columns") for name in getattr(config, flag)),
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
    if config.horizon is not None and not config.order_column:
        raise MetaFunError("--horizon has no effect without --order_column; add it or remove this")


def input_kinds(table: Table, config: DataConfig, notes: Notes) -> dict[str, Kind]:
    """The input columns, in the order in which arrays hold them."""
    roles = _roles(table, config)
    categories = {find_column(table.frame, name, table.name) for name in config.category_columns}
    kinds: dict[str, Kind] = {
        name: "category" if name in categories else table.kind(name)
        for name in table.frame.columns
        if roles.get(name, "x_columns") in ("x_columns", "order_column")
    }
    free = [name for name in kinds if name not in roles]
    _check_dates(table, [name for name in free if kinds[name] == "date"], config)
    if config.x_columns:
        chosen = [name for name in roles if name in kinds]
        if free:
            notes.append(f"left out, as they are not in --x_columns: {some(free, 20)}")
    else:
        reasons = {name: _reason_to_leave_out(table, name, kinds[name]) for name in free}
        notes += [f"left out {name!r}: {reason}" for name, reason in reasons.items() if reason]
        chosen = [name for name in free if not reasons[name]]
    if unused := categories.difference(chosen):
        raise MetaFunError(f"--category_columns names {some(sorted(unused))}, which is no input")
    return {name: kinds[name] for name in chosen}


def _roles(table: Table, config: DataConfig) -> dict[str, str]:
    """From the table's own name for a column to its flag."""
    roles: dict[str, str] = {}
    for flag, given in named_columns(config):
        name = find_column(table.frame, given, table.name)
        if (earlier := roles.pop(name, None)) and (earlier, flag) != ("order_column", "x_columns"):
            raise MetaFunError(f"{name!r} is in both --{earlier} and --{flag}; give it one role")
        roles[name] = flag
    return roles


def _check_dates(table: Table, dates: list[str], config: DataConfig) -> None:
    """A score for filling in between known dates must not pass for that of a forecast."""
    if dates and config.y_columns:
        raise MetaFunError(
            f"{table.name}: column {dates[0]!r} holds dates; forecast along it with "
            f"--order_column={dates[0]}, or name it in --x_columns to interpolate between dates"
        )
    if dates and not config.x_columns:
        raise MetaFunError(
            f"{table.name}: column {dates[0]!r} holds dates; list the inputs, with or without it, "
            "in --x_columns (--order_column, which forecasts, is for regression)"
        )


def _reason_to_leave_out(table: Table, name: str, kind: Kind) -> str:
    if not folded(name) or name.startswith(UNNAMED):
        return "it has no heading"
    if kind == "category" and np.all(split_numbers(table, name) >= 0):
        return f"it names splits; --split_column={name} would use them"
    if kind == "category" and table[name].nunique() > max(len(table) / 2, MAX_CATEGORIES):
        return "most rows have a text of their own"
    return ""
