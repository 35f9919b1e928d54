"""From the encoded rows of a table to a data set for regression or forecasting."""

import dataclasses
import math

import numpy as np
from jaxtyping import Shaped

from metafun_jax.config import DataConfig, Range
from metafun_jax.console import counted, say, some
from metafun_jax.core.scaling import Scaling
from metafun_jax.data.dataset import Dataset, Rows, Spec, fingerprint
from metafun_jax.data.samplers import RowSampler
from metafun_jax.data.splits import SPLITS, TRAIN, in_split
from metafun_jax.data.tables.columns import Notes
from metafun_jax.data.tables.encoding import Layout
from metafun_jax.data.tables.forecast import Forecast, in_doubled_task
from metafun_jax.data.tables.samplers import find_cuts, forecast_picker, task_picker
from metafun_jax.errors import MetaFunError

_DEFAULT_HORIZON = 10  # In steps of the order column.


def with_forecast(rows: Rows, config: DataConfig, spec: Spec, order: str) -> Spec:
    """Adds the horizon and the window to `spec`. A new model also gets units of time and change."""
    layout = Layout.of(spec)
    if layout.forecast and TRAIN not in rows.split:
        return spec
    names = [column.name for column in layout.inputs for _ in range(column.width)]
    if order not in names:
        raise MetaFunError(f"{config.data}: --order_column={order} is the same in every row")
    feature = names.index(order)
    x, y, task, _ = rows.take(rows.split == TRAIN).in_order(feature)
    time = x[:, feature]
    every = find_cuts(task, time, np.finfo(float).max / 2).row
    if not len(every):
        raise MetaFunError(f"{config.data}: no training task has two different values of {order!r}")
    step = float(np.median(time[every] - time[every - 1]))
    trained = layout.forecast
    horizon = config.horizon or (trained.horizon if trained else _DEFAULT_HORIZON * step)
    cuts = find_cuts(task, time, horizon)
    if not len(cuts.row):
        raise MetaFunError(
            f"--horizon={horizon:g} reaches no later row; {order!r} moves in steps of {step:g}"
        )
    window = min(config.shots.high, int(cuts.past.max()))
    if trained:
        forecast = dataclasses.replace(trained, horizon=horizon, window=window)
    else:
        assert spec.x_scaling is not None and spec.y_scaling is not None
        y = spec.y_scaling.apply(y)
        last = cuts.row + cuts.future - 1
        change = np.abs(y[last] - y[cuts.row - 1]).mean(0)
        y_change = np.where(change > 0, change, 1).tolist()
        forecast = Forecast(
            order, feature, horizon, window, y_change, bool(in_doubled_task(task, time).any())
        )
        # Time gets the spread that it has within an episode, not within the table.
        span = np.mean(time[last] - time[cuts.row - np.minimum(cuts.past, window)])
        scale = spec.x_scaling.scale.copy()
        scale[feature] = span / math.sqrt(12)
        spec = dataclasses.replace(spec, x_scaling=Scaling(spec.x_scaling.shift, scale))
    return dataclasses.replace(
        spec, format=dataclasses.replace(layout, forecast=forecast).to_json()
    )


def regression_dataset(
    rows: Rows, names: Shaped[np.ndarray, " tasks"], config: DataConfig, spec: Spec, notes: Notes
) -> Dataset:
    forecast = Forecast.of(spec)
    rows = rows.in_order(forecast.feature if forecast else None)
    if forecast:
        rows = _with_a_future(rows, names, forecast, config, notes)
    x = _standardised(rows, spec, forecast)

    def sampler(spec: Spec, name: str, sizes: DataConfig) -> RowSampler:
        chosen = in_split(rows.split, name, config)
        task, y, shots = rows.group[chosen], spec.scaled_outputs(rows.y[chosen]), sizes.shots
        if forecast:
            if shots.high > max(config.shots.high, forecast.window):
                say(f"The model reads only the latest {forecast.window} rows of each context.")
            cuts = find_cuts(task, rows.x[chosen, forecast.feature], forecast.horizon)
            picker = forecast_picker(task, y, cuts, shots, sizes.queries)
            return RowSampler(picker, x[chosen])
        size = np.bincount(task, minlength=len(names))
        if len(small := names[(size > 0) & (size <= shots.low)]):
            say(f"Tasks of {name} too small for --shots={shots} get fewer: {some(small)}")
        if name == "train" and sizes == config and shots.low == 1 < shots.high:
            shots = Range(0, shots.high)  # Training also learns the prior, for a new task.
        return RowSampler(task_picker(task, y, shots, sizes.queries), x[chosen])

    summary = tuple(
        f"{name}: {np.sum(chosen):,} rows, {counted(len(np.unique(rows.group[chosen])), 'task')}"
        for index, name in enumerate(SPLITS)
        if (chosen := rows.split == index).any()
    )
    return Dataset(spec, sampler, fingerprint(*rows), summary, rows._replace(x=x))


def _with_a_future(
    rows: Rows, names: np.ndarray, forecast: Forecast, config: DataConfig, notes: Notes
) -> Rows:
    """The rows of the tasks that can give a past and a future."""
    cuts = find_cuts(rows.group, rows.x[:, forecast.feature], forecast.horizon)
    usable = np.bincount(rows.group[cuts.row], minlength=len(names)) > 0
    reason = f"no two values of {forecast.order!r} within the horizon, {forecast.horizon:g}"
    if not usable.any():
        raise MetaFunError(f"every task of {config.data} has {reason}; give rows closer in time")
    if len(lost := names[~usable]):
        notes.append(f"left out {counted(len(lost), 'task')} with {reason}: {some(lost)}")
    return rows.take(usable[rows.group])


def _standardised(rows: Rows, spec: Spec, forecast: Forecast | None) -> np.ndarray:
    assert spec.x_scaling is not None
    x = spec.x_scaling.apply(rows.x)
    if forecast:
        # Only differences in time matter. Centring each task keeps them exact in float32.
        _, task, size = np.unique(rows.group, return_inverse=True, return_counts=True)
        x[:, forecast.feature] -= (np.bincount(task, x[:, forecast.feature]) / size)[task]
    return x.astype(np.float32)
