"""Reading the figures of training steps without keeping the device waiting."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from metafun_jax.config import TrainingConfig
from metafun_jax.data import sharding
from metafun_jax.runs.checkpoints import Progress
from metafun_jax.training.optimizer import schedule
from metafun_jax.training.step import TrainState

Row = dict[str, Any]  # A line of metrics.jsonl.


class Reading(NamedTuple):
    diverged_at: int
    row: Row | None  # None unless a row ends at this step.


class Meter:
    """A context manager. A thread waits for each reading, so the loop can dispatch more steps."""

    def __init__(self, config: TrainingConfig, progress: Progress):
        self._batch_size = config.batch_size
        self._origin = time.monotonic() - progress.seconds
        self._row_step = progress.rows[-1]["step"] if progress.rows else 0
        self._timed_steps, self._timed_seconds, self._arrived = 0, 0.0, 0.0
        self._thread = ThreadPoolExecutor(1)
        rate = schedule(config, progress.cycle_start)

        def copy(step: Array, diverged_at: Array, loss_sum: Array, norm: Array) -> tuple:
            # The next step takes over the state's buffers, so the figures need their own.
            figures = jnp.stack([loss_sum, rate(step - 1), norm])
            return (jnp.stack([step, diverged_at]), figures), jnp.zeros_like(loss_sum)

        self._copy = jax.jit(copy, out_shardings=sharding.replicated())

    def __enter__(self) -> "Meter":
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def now(self) -> Row:
        """The `seconds` that the run has trained for, and the Unix `time`."""
        return {"seconds": round(time.monotonic() - self._origin, 3), "time": round(time.time(), 3)}

    def read(
        self, state: TrainState, count: int, began: float, ends_row: bool
    ) -> tuple[TrainState, Future[Reading]]:
        """Asks for the figures of the last `count` steps, whose dispatch `began` at that time.

        Returns the state to go on from, in which a new row starts a new sum of losses.
        """
        copies, zero = self._copy(
            state.step, state.diverged_at, state.loss_sum, state.gradient_norm
        )
        reading = self._thread.submit(self._receive, copies, count, began, ends_row)
        return state._replace(loss_sum=zero) if ends_row else state, reading

    def _receive(self, copies: tuple, count: int, began: float, ends_row: bool) -> Reading:
        (step, diverged_at), (loss_sum, rate, norm) = (a.tolist() for a in jax.device_get(copies))
        speed = self._speed(count, began, ends_row)
        if not ends_row:
            return Reading(diverged_at, None)
        steps, self._row_step = step - self._row_step, step
        figures = {
            "learning_rate": rate,
            "gradient_norm": norm,
            "steps_per_second": speed,
            "episodes_per_second": speed * self._batch_size,
        }
        # Every checkpoint holds every row, so digits that mean nothing are dropped.
        short = {name: float(f"{value:.6g}") for name, value in figures.items()}
        return Reading(diverged_at, {"step": step, **self.now(), "loss": loss_sum / steps, **short})

    def _speed(self, count: int, began: float, ends_row: bool) -> float:
        """Steps a second since the last row, leaving out the pauses to validate and to save."""
        previous, self._arrived = self._arrived, time.monotonic()
        self._timed_steps += count
        self._timed_seconds += self._arrived - max(began, previous)
        speed = self._timed_steps / max(self._timed_seconds, 1e-9)
        if ends_row or not previous:  # The first step includes its compilation.
            self._timed_steps, self._timed_seconds = 0, 0.0
        return speed
