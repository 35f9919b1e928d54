"""All that a training run shows: its record, metrics, progress bar, callback and plots."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import rich.console
import rich.progress
from jaxtyping import Array

from metafun_jax.console import say
from metafun_jax.core.scaling import Scaling
from metafun_jax.data import sharding
from metafun_jax.data.samplers import HostSampler, Sampler, first_episodes
from metafun_jax.data.splits import Seen
from metafun_jax.models.structure import Structure
from metafun_jax.plots.training import plot_fit, plot_learning_curve
from metafun_jax.runs import seen
from metafun_jax.runs.checkpoints import Arrays, Progress
from metafun_jax.runs.directory import FIT, LEARNING_CURVE, Record
from metafun_jax.runs.metrics import MetricsLog
from metafun_jax.training import messages
from metafun_jax.training.meter import Row

Callback = Callable[[Row], object]


class Reporter:
    """A context manager. On every process but the writer, it does nothing."""

    def __init__(self, record: Record, progress: Progress, met: Seen, callback: Callback | None):
        self.record, self.progress, self.met, self.callback = record, progress, met, callback
        self.stop_asked = False  # It is set when the callback returns True or fails.
        self.failure: Exception | None = None
        self.active = sharding.is_writer()
        console = rich.console.Console(stderr=True)
        self.bar = rich.progress.Progress(
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeRemainingColumn(),
            console=console,
            transient=True,
            auto_refresh=False,
            disable=not (self.active and console.is_terminal),
        )
        self.task = self.bar.add_task("", total=progress.steps, completed=progress.step)

    def __enter__(self) -> None:
        if self.active:
            seen.write(self.record, self.met)
            self.record.write()
            self.metrics = MetricsLog(self.record.config.workdir, self.progress.rows)
            if self.progress.step:
                say(f"Resuming from step {self.progress.step}.")
        self.bar.start()

    def __exit__(self, *exception: object) -> None:
        self.bar.stop()
        if self.active:
            self.metrics.close()

    def advance(self) -> None:
        self.bar.update(self.task, completed=self.progress.step, refresh=True)

    def log(self, row: Row, *, aloud: bool) -> None:
        if not self.active:
            return
        self.metrics.append(row)
        if aloud:  # A job's log has no bar, so each line gives the time left.
            left = self.bar.tasks[0].time_remaining
            say(messages.progress_line(row, self.progress.steps, self.record.config.data, left))
        if self.callback and not self.failure:
            try:
                answer = self.callback(dict(row))
            except Exception as error:  # The run saves before it passes this on.
                self.failure, answer = error, True
            # A tracker's own function may return anything, such as a count.
            self.stop_asked |= isinstance(answer, bool | np.bool_) and bool(answer)

    def finish(self, structure: Structure, best: Arrays, sampler: Sampler | HostSampler) -> None:
        if not self.active:
            return
        workdir, spec, progress = self.record.config.workdir, self.record.spec, self.progress
        plot_learning_curve(progress.rows, progress.best_step, workdir / LEARNING_CURVE)
        if spec.x_shape == (1,) and spec.y_dim == 1:
            self._plot_fit(structure, best, sampler)
        say(messages.closing(self.record, progress))

    def _plot_fit(self, structure: Structure, best: Arrays, sampler: Sampler | HostSampler) -> None:
        spec, episode = self.record.spec, jax.tree.map(lambda a: a[0], first_episodes(sampler, 1))
        context = episode.x_context[episode.context_mask], episode.y_context[episode.context_mask]
        targets = episode.x_target[episode.target_mask], episode.y_target[episode.target_mask]
        x = np.concatenate([context[0], targets[0]])
        grid = np.linspace(x.min(), x.max(), 200, dtype=np.float32)[:, None]

        @jax.jit
        def curves(weights: Arrays) -> list[Array]:
            prediction = structure(weights)(*context, grid, history=True)
            bounds = () if prediction.std is None else (0.025, 0.975)
            return [prediction.mean, *map(prediction.quantile, bounds)]

        def restore(values: Any, scaling: Scaling | None) -> np.ndarray:
            values = np.asarray(values)
            return (scaling.inverse().apply(values) if scaling else values)[..., 0]

        mean, *band = (restore(curve, spec.y_scaling) for curve in curves(best))
        known, asked = (
            (restore(x, spec.x_scaling), restore(y, spec.y_scaling)) for x, y in (context, targets)
        )
        path = self.record.config.workdir / FIT
        plot_fit(restore(grid, spec.x_scaling), mean, band, known, asked, path)
