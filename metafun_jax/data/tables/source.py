"""A table as a data set: read it, split it by task or class, and encode it."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Bool, Float, Int

from metafun_jax.config import DataConfig, memory
from metafun_jax.console import counted, some
from metafun_jax.core.scaling import Scaling
from metafun_jax.data.classes import labelled_dataset
from metafun_jax.data.dataset import Dataset, Rows, Spec
from metafun_jax.data.splits import SPLITS, TRAIN, Groups, in_split, remember, split_groups
from metafun_jax.data.tables import frequencies, roles, rows, tasks
from metafun_jax.data.tables.cells import Kind, Table
from metafun_jax.data.tables.columns import Column, Notes, fit_input
from metafun_jax.data.tables.encoding import Layout
from metafun_jax.data.tables.reading import (
    find_column,
    folded,
    matching_columns,
    read_frame,
    read_table,
)
from metafun_jax.data.tables.regression import regression_dataset, with_forecast
from metafun_jax.errors import MetaFunError


def load(config: DataConfig, spec: Spec | None) -> Dataset:
    roles.check_flags(config)
    stored = _stored_layout(spec, config) if spec else None
    expected = [name for _, name in roles.named_columns(config)]
    if config.data == memory.FRAME:
        table = Table(read_frame(memory.content(config.data), config.data), config.data)
    else:
        table = Table(read_table(config.path(), expected), config.data)
    if not len(table):
        raise MetaFunError(f"{table.name} has no rows below its header")
    config = dataclasses.replace(config, task_column=tasks.task_columns(table, config.task_column))
    notes = Notes()
    try:
        kinds = {} if stored else roles.input_kinds(table, config, notes)
        order = _order_column(table, config, kinds, stored)
        # A forecast measures all outputs from the context's last row, so its rows are complete.
        output_gaps = stored.output_gaps if stored else not order
        table, y = _usable_rows(table, config, stored, output_gaps, order, notes)
    except MetaFunError as error:
        raise MetaFunError(f"{error}{roles.reshaping_hint(table)}") from None

    group, names = rows.groups(table, config.task_column or [config.label_column], notes)
    groups = Groups("task" if config.task_column else "class", names, group)
    if order:
        remedy = "name a task by more columns, as in --task_column=shop,item"
        tasks.check_one_series(table, group, order.values(table), expected, remedy)
    given, seen = _given_splits(table, config, stored is not None, notes), spec.seen if spec else {}
    held_out = 1 if config.task_column else config.ways
    split = split_groups(groups, given, config, seen, held_out)[group]
    label, classes = group, names
    if config.task_column and config.label_column:
        label, classes = rows.groups(table, [config.label_column], notes)
    if stored is None:
        train = in_split(split, "train", config)
        layout = _fit_layout(table, config, kinds, y, output_gaps, train, notes)
        if config.sampled:
            shared = frequencies.shared_classes(group[train], label[train], classes)
            layout = dataclasses.replace(layout, classes=shared)
    else:
        layout = dataclasses.replace(stored, task=config.task_column, label=config.label_column)
    _check_gaps(table, layout, y, split, notes)

    # Unseen categories and far values are worth a note only if the model knows another table.
    x = layout.features(table, notes if stored else Notes())
    met = remember(groups, split, seen, x, y)
    if spec is None:
        y_scaling = Scaling.fit(y[train]) if config.y_columns else None
        spec = Spec(config.task, x.shape[1:], y.shape[1], _x_scaling(x[train]), y_scaling)
    spec = dataclasses.replace(spec, format=layout.to_json())

    if config.y_columns:
        data = Rows(x, y, group, split)
        if order:
            spec = with_forecast(data, config, spec, order.name)
        dataset = regression_dataset(data, names, config, spec, notes)
    else:
        assert spec.x_scaling is not None
        x, task = spec.x_scaling.apply(x).astype(np.float32), group if config.task_column else None
        dataset = labelled_dataset(x, label, classes, split, config, spec, task)
        if config.sampled:
            data = Rows(x, y, group, split)
            sampler = functools.partial(frequencies.natural_sampler, data, label, classes)
            dataset = dataclasses.replace(dataset, make_sampler=sampler)
    summary = (f"Read {table.name}", *dataset.summary, *_describe(Layout.of(spec)), *notes)
    return dataclasses.replace(dataset, summary=summary, memory=met)


def _usable_rows(
    table: Table,
    config: DataConfig,
    stored: Layout | None,
    output_gaps: bool,
    order: Column | None,
    notes: Notes,
) -> tuple[Table, Float[np.ndarray, "rows outputs"]]:
    y_columns = [column.name for column in stored.outputs] if stored else config.y_columns
    texts = [name for name in (*config.task_column, config.label_column) if name]
    table, y = rows.labelled(table, texts, y_columns, output_gaps, order, notes)
    if config.task_column:
        keep = rows.with_company(tasks.task_names(table, config.task_column), notes)
        table, y = table.where(keep), y[keep]
    if not len(table):
        raise MetaFunError(f"{table.name} has no usable rows: {'; '.join(notes)}")
    return table, y


def _check_gaps(
    table: Table,
    layout: Layout,
    y: Float[np.ndarray, "rows outputs"],
    split: Int[np.ndarray, " rows"],
    notes: Notes,
) -> None:
    """Notes each output's gaps, and refuses one that has nothing to learn from."""
    learned = split == TRAIN if TRAIN in split else slice(None)
    for column, gaps in zip(layout.outputs, np.isnan(y).T, strict=True):
        if gaps[learned].all():
            raise MetaFunError(
                f"{table.name} has no {column.name!r} in any training row; fill some in, or train "
                "without it in --y_columns"
            )
        if gaps.any():
            count = counted(gaps.sum(), "gap")
            notes.append(f"{column.name!r} has {count}; those rows count for their other outputs")


def _stored_layout(spec: Spec, config: DataConfig) -> Layout:
    """A trained model's layout, if the flags ask for the same columns."""

    def refuse(flags: str) -> None:
        raise MetaFunError(
            f"the model was trained with {flags}; give the same, or train a new one without "
            "--init_from"
        )

    layout = Layout.of(spec)
    order = [layout.forecast.order] if layout.forecast else []
    inputs = [column.name for column in layout.inputs]
    asked_order = [config.order_column] if config.order_column else []
    for flag, asked, known in (
        ("y_columns", config.y_columns, [column.name for column in layout.outputs]),
        ("order_column", asked_order, order),
        ("x_columns", [*asked_order, *(config.x_columns or inputs)], inputs),
    ):
        if set(map(folded, asked)) != set(map(folded, known)):
            refuse(f"--{flag}={','.join(known)}")
    if config.sampled != (layout.classes is not None):
        refuse(
            "--frequencies=balanced"
            if config.sampled
            else "--task_column and natural --frequencies"
        )
    return layout


def _order_column(
    table: Table, config: DataConfig, kinds: dict[str, Kind], stored: Layout | None
) -> Column | None:
    if not config.order_column:
        return None
    if stored:
        return stored.order
    name = find_column(table.frame, config.order_column, table.name)
    if kinds[name] == "category":
        table.refuse(name, ~rows.blank(table, name), "is no time; use numbers or YYYY-MM-DD dates")
    return Column(name, kinds[name])


def _given_splits(
    table: Table, config: DataConfig, trained: bool, notes: Notes
) -> Int[np.ndarray, " rows"] | None:
    if not config.split_column:
        return None
    if trained and not matching_columns(table.frame, config.split_column):
        notes.append(f"there is no column {config.split_column!r}, so every row is a test row")
        return np.full(len(table), SPLITS.index("test"))
    return rows.given_splits(table, config.split_column)


def _fit_layout(
    table: Table,
    config: DataConfig,
    kinds: dict[str, Kind],
    y: np.ndarray,
    output_gaps: bool,
    train: Bool[np.ndarray, " rows"],
    notes: Notes,
) -> Layout:
    inputs = tuple(fit_input(table, name, kind, train) for name, kind in kinds.items())
    if constant := [column.name for column in inputs if not column.width]:
        notes.append(f"left out, as they are the same in every training row: {some(constant, 20)}")
    if len(constant) == len(inputs):
        raise MetaFunError(f"{table.name} has no input column that varies in training; add one")
    outputs = tuple(
        Column.of_values(name, "number", values[~np.isnan(values)])
        for name, values in zip(config.y_columns, y[train].T, strict=True)
    )
    named = (*config.task_column, *config.y_columns)
    taken = {*kinds, *(find_column(table.frame, name, table.name) for name in named)}
    unused = tuple(str(name) for name in table.frame.columns if name not in taken)
    return Layout(inputs, outputs, config.task_column, config.label_column, unused, output_gaps)


def _x_scaling(x: np.ndarray) -> Scaling:
    """Features of 0s and 1s are only centred: scaled, a rare one would dwarf the others."""
    shift, scale = Scaling.fit(x)
    return Scaling(shift, np.where(((x == 0) | (x == 1)).all(0), 1, scale))


def _describe(layout: Layout) -> list[str]:
    lines = {
        "task": ", ".join(layout.task),
        "label": layout.label,
        "outputs": ", ".join(column.name for column in layout.outputs),
        "inputs": ", ".join(column.describe() for column in layout.inputs if column.width),
    }
    if layout.classes is not None:
        shares = [f"{name} ({share:.1%})" for name, share in layout.classes.items()]
        lines["classes"] = (
            f"at their natural frequencies. Any task can have {some(shares, 10) or 'its own'}"
        )
    if forecast := layout.forecast:
        lines["forecast"] = (
            f"up to {forecast.horizon:g} ahead in {forecast.order}, from the latest "
            f"{forecast.window} rows"
        )
    return [f"{role}: {text}" for role, text in lines.items() if text]
