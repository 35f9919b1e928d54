"""The training loop: steps, validation, checkpoints and resuming."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from metafun_jax.config import Config, EvalConfig
from metafun_jax.console import say
from metafun_jax.data import sharding
from metafun_jax.data.custom import EpisodeFunction
from metafun_jax.data.feed import episode_shapes
from metafun_jax.errors import Diverged, Interrupted, MetaFunError
from metafun_jax.evaluation.evaluate import episode_sizes
from metafun_jax.evaluation.scoring import Scorer
from metafun_jax.evaluation.summary import in_user_units, main_metric, merit
from metafun_jax.runs import checkpoints
from metafun_jax.runs.build import ModelFactory
from metafun_jax.runs.checkpoints import Progress
from metafun_jax.runs.directory import with_first_defaults
from metafun_jax.runs.lock import locked
from metafun_jax.runs.trained import check_weights, structure_of
from metafun_jax.training import messages
from metafun_jax.training.meter import Meter, Reading, Row
from metafun_jax.training.profiling import PROFILED_STEPS, traced
from metafun_jax.training.reporting import Callback, Reporter
from metafun_jax.training.setup import read_data, starting_weights
from metafun_jax.training.signals import Deadline, stop_requests
from metafun_jax.training.step import Stepper, TrainState

_SYNC_SECONDS = 0.5  # How often the loop looks up: to move the bar, and to notice a signal.


def train(
    config: Config,
    *,
    model_factory: ModelFactory | None = None,
    episode_fn: EpisodeFunction | None = None,
    callback: Callback | None = None,
    stop: threading.Event | None = None,
) -> Progress:
    """Trains the run that `config` describes, or resumes it, and returns where it ended.

    Args:
      config: from `configure`.
      model_factory: `(model_config, spec, rngs) -> Model`, in place of the built-in model.
      episode_fn: `(key, split) -> Episode`, or a `numpy_episodes`, in place of built-in data.
      callback: gets each new row of metrics, in the first process. If it returns True, the run
        saves and returns. If it raises, the run saves and passes the error on.
      stop: set it to save and stop. A signal sets it too, even once the last step is taken.

    Raises:
      MetaFunError: for bad input, or `Diverged` for a non-finite loss.
      Interrupted: after saving, on SIGTERM, Ctrl-C, `stop` or `max_minutes`.
    """
    deadline = Deadline(config.training.max_minutes)
    checkpoints.check_path(config.workdir)
    with contextlib.ExitStack() as stack:
        # A host that left while the others were starting would keep them waiting.
        if jax.distributed.is_initialized():
            stop = stack.enter_context(stop_requests(stop))
        check_lock = stack.enter_context(locked(config.workdir)) if sharding.is_writer() else None
        trainer = Trainer(with_first_defaults(config), model_factory, episode_fn, callback)
        with stop_requests(stop) as requested, trainer.reporter, trainer.saver, trainer.meter:
            trainer.run(lambda: requested.is_set() or deadline.is_set(), check_lock)
        return trainer.progress


class Trainer:
    def __init__(
        self,
        config: Config,
        factory: ModelFactory | None,
        episode_fn: EpisodeFunction | None,
        callback: Callback | None = None,
    ):
        self.options = config.training
        self.record, dataset = read_data(config, factory, episode_fn)
        if sharding.is_writer():
            say("\n".join(dataset.summary))
        self.sampler = sampler = dataset.sampler("train", config.data)
        episode_shapes(sampler, self.options.batch_size)  # Refuses sizes that cannot fit.
        self.structure = structure_of(self.record, factory)
        self.validate, self.shown = None, sampler
        if not config.data.train_on_val:
            self.shown = dataset.sampler(
                "val", episode_sizes(config.data, self.record, EvalConfig())
            )
            self.validate = Scorer(self.structure, self.shown, "val", self.options.eval_episodes)

        restored = checkpoints.restore(config.workdir)
        if restored is None:
            weights = starting_weights(self.record, dataset, self.structure, factory)
            restored = (
                dict.fromkeys(("initial", "best", "latest"), weights),
                Progress(self.options.steps),
            )
        self.saved, self.progress = restored
        self.saver = checkpoints.Saver(config.workdir)
        check_weights(self.structure, self.saved["latest"], f"the weights in {config.workdir}")
        self._follow_steps()
        self.stepper = Stepper(self.structure, sampler, self.options, self.progress.cycle_start)
        self.state = self._restore_state()
        if sharding.is_writer():
            say(messages.opening(self.record, self.structure, sampler))
        sharding.largest(0)  # Every process has read the directory before the writer changes it.
        self.reporter = Reporter(self.record, self.progress, dataset.memory.seen, callback)
        self.meter = Meter(self.options, self.progress)
        self.unread: Future[Reading] | None = None  # Of the last steps that were dispatched.

    def run(self, interrupted: Callable[[], bool], check_lock: Callable[[], None] | None) -> None:
        progress, options, reporter = self.progress, self.options, self.reporter
        if not progress.rows and self.validate:
            self._log({"step": 0, **self.meter.now()})  # The starting weights compete too.
        inputs = self.stepper.inputs(range(progress.step, options.steps))
        # The first step compiles, so a trace starts after it.
        trace_at = progress.step + 1 if options.profile else None
        stride, stopping, dismissed = 1, 0, 0
        while not (self._finished() or stopping or dismissed):
            if progress.step == trace_at:
                count = min(PROFILED_STEPS, self._steps_to_next_duty())
                with traced(self.record.config.workdir, range(trace_at + 1, trace_at + count + 1)):
                    pace = self._take_steps(inputs, count)
            else:
                pace = self._take_steps(inputs, min(stride, self._steps_to_next_duty()))
            if check_lock:
                check_lock()
            if self._validates_at(progress.step):
                self._read()
            reporter.advance()
            stride, stopping, dismissed = sharding.largest(pace, interrupted(), reporter.stop_asked)
            ending = stopping or dismissed or self._finished()
            if ending or progress.step % options.checkpoint_every == 0:
                self._save()
        self.saver.wait()
        if reporter.failure:
            raise reporter.failure
        if stopping and not self._finished():
            raise Interrupted(f"saved at step {progress.step}; run it again to resume")
        if trace_at is not None and progress.step <= trace_at and reporter.active:
            say("warning: --profile wrote no trace, as it needs two steps; raise --steps")
        reporter.finish(self.structure, self.saved["best"], self.shown)

    def _take_steps(self, inputs: Iterator[Any], count: int) -> int:
        """Takes `count` steps, and returns how many would fit between two looks up.

        A row is logged only once the steps after it are dispatched, so the device stays busy.
        """
        progress, every = self.progress, self.options.log_every
        end, started = progress.step + count, time.monotonic()
        while progress.step < end:
            part = min(end - progress.step, _steps_to(every, progress.step) if every else count)
            began = time.monotonic()
            state = self.stepper.advance(self.state, inputs, part)
            progress.step += part
            logs = every > 0 and progress.step % every == 0
            ends_row = logs or self._validates_at(progress.step)
            self.state, reading = self.meter.read(state, part, began, ends_row)
            self._read()
            self.unread = reading
        self._checked(reading)
        progress.seconds = self.meter.now()["seconds"]
        return math.ceil(_SYNC_SECONDS * count / (time.monotonic() - started))

    def _read(self) -> None:
        """Waits for the unread steps, and logs their row if they end one."""
        reading, self.unread = self.unread, None
        if reading and (row := self._checked(reading)):
            self._log(row)

    def _checked(self, reading: Future[Reading]) -> Row | None:
        diverged_at, row = reading.result()
        if diverged_at:
            self._diverge(diverged_at, "the loss or its gradient")
        return row

    def _validates_at(self, step: int) -> bool:
        return step % self.options.eval_every == 0 or step == self.options.steps

    def _finished(self) -> bool:
        return (
            self.progress.step >= self.options.steps
            or 0 < self.options.patience <= self.progress.stale
        )

    def _steps_to_next_duty(self) -> int:
        step, options = self.progress.step, self.options
        waits = (_steps_to(every, step) for every in (options.eval_every, options.checkpoint_every))
        return min(options.steps - step, *waits)

    def _follow_steps(self) -> None:
        """Starts a new learning-rate cycle if --steps has changed."""
        progress, steps = self.progress, self.options.steps
        if steps < progress.step:
            raise MetaFunError(
                f"{self.record.config.workdir} is already at step {progress.step}, past "
                f"--steps={steps}; choose another --workdir"
            )
        if steps != progress.steps:
            progress.steps, progress.cycle_start, progress.stale = steps, progress.step, 0

    def _restore_state(self) -> TrainState:
        state = sharding.fetch(jax.jit(self.stepper.start)(self.saved["latest"]))
        if "state" in self.saved:
            # Earlier releases kept no gradient norm, and no step reads it.
            stored = {"gradient_norm": state.gradient_norm} | self.saved["state"]
            state = _name_leaves(state, lambda name, _: stored[name])
        return sharding.put(state, sharding.replicated())

    def _log(self, row: Row) -> None:
        validates = self._validates_at(row["step"])
        if validates and self.validate:
            row |= self._validation(self.validate)
        self.progress.rows.append(row)
        self.reporter.log(row, aloud=validates)

    def _validation(self, scorer: Scorer) -> Row:
        """Scores the current weights, and keeps them if they are the best.

        If they are not, the model may be overfitting, so its dials are tried at their other values.
        """
        progress = self.progress
        progress.stale += 1
        row = self._compete(scorer, {})
        for name, values in self.structure.dials.items() if progress.stale else ():
            for value in values:
                record = progress.best_score
                tried = self._compete(scorer, {name: np.array(value, np.float32)})
                row = row if progress.best_score == record else tried
        return row

    def _compete(self, scorer: Scorer, dials: checkpoints.Arrays) -> Row:
        progress = self.progress
        weights = self.state.kept | sharding.put(dials, sharding.replicated())
        scores = in_user_units(scorer(weights), self.record.spec)
        name = main_metric(scores)
        score = float(merit(name, scores[name]).mean())
        if not math.isfinite(score):
            self._diverge(progress.step, "the validation score")
        if progress.best_score is None or score > progress.best_score:
            self.saved["best"] = self._finite_weights() | dials
            progress.best_step, progress.best_score, progress.stale = progress.step, score, 0
        return {f"val_{name}": float(values.mean()) for name, values in scores.items()}

    def _save(self) -> None:
        self._read()  # The state has closed this row's sum, so the checkpoint must hold the row.
        self.saved["latest"] = self._finite_weights()
        if not self.validate:
            self.saved["best"], self.progress.best_step = self.saved["latest"], self.progress.step
        state: dict[str, np.ndarray] = {}
        _name_leaves(self.state, lambda name, leaf: state.setdefault(name, sharding.fetch(leaf)))
        self.saver.save(self.saved | {"state": state}, self.progress)

    def _finite_weights(self) -> checkpoints.Arrays:
        weights = sharding.fetch(self.state.kept)
        if not all(np.isfinite(array).all() for array in weights.values()):
            self._diverge(self.progress.step, "a weight")
        return weights

    def _diverge(self, step: int, what: str) -> None:
        cause = (
            f"--learning_rate={self.options.learning_rate:g} is likely too high"
            if step > 1
            else "the data likely holds NaN or huge values, or --step_size is too large"
        )
        raise Diverged(f"{what} is not finite at step {step}: {cause}. No checkpoint holds it")


def _steps_to(every: int, step: int) -> int:
    return every - step % every


def _name_leaves(state: TrainState, visit: Callable[[str, Any], Any]) -> TrainState:
    """Maps `visit(name, leaf)` over the state."""
    return jax.tree.map_with_path(
        lambda path, leaf: visit(jax.tree_util.keystr(path, simple=True, separator="."), leaf),
        state,
    )
