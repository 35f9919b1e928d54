"""Which task each row belongs to, and refusing rows of several that would be taken for one."""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Int

from metafun_jax.console import some
from metafun_jax.data.tables.cells import Table, Values, is_nested
from metafun_jax.data.tables.forecast import in_doubled_task
from metafun_jax.data.tables.reading import folded, matching_columns
from metafun_jax.errors import MetaFunError

_INDEX = "(the index)"
_FRACTION = r"-?[0-9]*[.,][0-9]+"


def task_columns(table: Table, given: Sequence[str]) -> tuple[str, ...]:
    """The columns of --task_column. If one column has the whole value as its name, it is that."""
    whole = ",".join(given)
    return (whole,) if given and matching_columns(table.frame, whole) else tuple(given)


def present(table: Table, columns: Sequence[str]) -> list[str]:
    return [column for column in columns if matching_columns(table.frame, column)]


def task_names(table: Table, columns: Sequence[str]) -> pd.Series:
    """Each row's task. The names in several columns are joined, as in "Leeds / tea"."""
    parts = [table.text(column).reset_index(drop=True) for column in columns]
    if len(parts) < 2:
        return parts[0] if parts else pd.Series("", range(len(table)), str)
    first, *others = (part.str.replace("/", "//") for part in parts)
    return first.str.cat(others, sep=" / ")


def check_one_task(
    context: Table, target: Table | None, columns: Sequence[str], familiar: Collection[str]
) -> None:
    """If the context lacks any of its task `columns`, refuses another that groups its rows.

    Training had the `familiar` columns, so they are known to name no task.
    """
    missing = [column for column in columns if not present(context, [column])]
    if not missing or (known := _spare_columns(context, familiar, index=True)).empty:
        return
    plain = context.frame.loc[:, [not is_nested(cells) for _, cells in context.frame.items()]]
    known = known[~(plain.duplicated().to_numpy() & known.duplicated())]  # Drops copied rows.
    asked = {} if target is None else _spare_columns(target, familiar, index=True)
    for name, cells in known.items():
        own, theirs = (each[each != ""] for each in (cells, asked.get(name, cells[:0])))
        if _groups_rows(own, theirs, is_index=name == _INDEX):
            raise MetaFunError(
                f"{context.name} has no column {some(missing)}, but {name!r} looks like several "
                f"tasks ({some(own.unique(), 3)}); rename it, or drop it if they are one task"
            )


def _groups_rows(known: pd.Series, asked: pd.Series, is_index: bool) -> bool:
    """Whether a column's names in the context and in the targets repeat as those of tasks do."""
    count, both = known.nunique(), pd.concat([known, asked])
    repeats = 1 < count <= len(known) / 2
    if is_index and known.str.isdigit().all():
        # Row numbers repeat in a frame that was joined from others, but not side by side.
        return repeats and ((known != known.shift()).sum() == count or count <= len(known) / 4)
    if repeats or not asked.isin(known).any():
        return repeats
    # With one context row for each task, names repeat only in the targets. So do row numbers
    # that restart in each table, and those must not count.
    numbered = any(known.tolist() == [str(i + first) for i in range(count)] for first in (0, 1))
    return 1 < both.nunique() <= (len(both) - numbered) / 2


def check_one_series(
    table: Table, task: Int[np.ndarray, " rows"], time: Values, used: Collection[str], remedy: str
) -> None:
    """Refuses tasks that repeat their times, if columns with no role tell those rows apart."""
    if not (doubled := in_doubled_task(task, time)).any():
        return
    task, time = task[doubled], time[doubled]
    spare = _spare_columns(table.where(doubled), used, index=False)

    def repeats(names: Sequence[str], *keys: np.ndarray) -> int:
        levels = [task, *keys, *(spare[name] for name in names)]
        return int(pd.MultiIndex.from_arrays(levels).duplicated().sum())

    # A series has several rows, so a column that numbers the rows names none.
    names = [name for name in spare if 2 * repeats([name]) >= len(task)]
    names.sort(key=lambda name: repeats([name], time))
    tolerated = repeats([], time) / 10
    if repeats(names, time) <= tolerated:
        while repeats(names[:-1], time) <= tolerated:
            names.pop()
        raise MetaFunError(
            f"{table.name} has several series in one task: rows of the same time differ in "
            f"{some(names)}; {remedy}"
        )


def _spare_columns(table: Table, used: Collection[str], index: bool) -> pd.DataFrame:
    """The text of the columns that could name tasks, and perhaps of an index with no name."""
    taken, frame = set(map(folded, used)), table.frame
    columns = {name: cells for name, cells in frame.items() if folded(name) not in taken}
    if index and None in frame.index.names and not isinstance(frame.index, pd.RangeIndex):
        columns[_INDEX] = frame.index.get_level_values(frame.index.names.index(None)).to_series()
    texts = {
        name: Table(cells.to_frame("cells"), table.name).text("cells").reset_index(drop=True)
        for name, cells in columns.items()
        if not is_nested(cells)
    }
    return pd.DataFrame(
        {name: text for name, text in texts.items() if text.str.fullmatch(_FRACTION).mean() < 0.5}
    )
