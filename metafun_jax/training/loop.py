"""The training loop: steps, validation, checkpoints and resuming."""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from metafun_jax.config import Config, EvalConfig
from metafun_jax.console import say
from metafun_jax.data.custom import EpisodeFunction
from metafun_jax.errors import Diverged, Interrupted, MetaFunError
from metafun_jax.models.build import ModelFactory
from metafun_jax.runs import checkpoints
from metafun_jax.runs.checkpoints import Progress
from metafun_jax.runs.lock import locked
from metafun_jax.runs.trained import check_weights, structure_of
from metafun_jax.training import sharding
from metafun_jax.training.evaluation import episode_sizes
from metafun_jax.training.feed import episode_shapes
from metafun_jax.training.reporting import Reporter
from metafun_jax.training.scoring import Scorer
from metafun_jax.training.setup import read_data, starting_weights
from metafun_jax.training.signals import stop_requests
from metafun_jax.training.step import Stepper, TrainState
from metafun_jax.training.summary import in_user_units, main_metric, merit

_SYNC_SECONDS = 0.5  # How often the loop looks up: to move the bar, and to notice a signal.


def train(
    config: Config,
    *,
    model_factory: ModelFactory | None = None,
    episode_fn: EpisodeFunction | None = None,
    stop: threading.Event | None = None,
) -> Progress:
    """Trains the run that `config` describes, or resumes it, and returns where it ended.

    Args:
      config: from `configure`.
      model_factory: `(model_config, spec, rngs) -> Model`, in place of the built-in model.
      episode_fn: `(key, split) -> Episode`, or a `numpy_episodes`, in place of built-in data.
      stop: set it to save and stop. A signal sets it too, even once the last step is taken.

    Raises:
      MetaFunError: for bad input, or `Diverged` for a non-finite loss.
      Interrupted: after saving, on SIGTERM or Ctrl-C.
    """
    checkpoints.check_path(config.workdir)
    with contextlib.ExitStack() as stack:
        # A host that left while the others were starting would keep them waiting.
        if jax.distributed.is_initialized():
            stop = stack.enter_context(stop_requests(stop))
        check_lock = stack.enter_context(locked(config.workdir)) if sharding.is_writer() else None
        trainer = Trainer(config, model_factory, episode_fn)
        with stop_requests(stop) as requested, trainer.reporter, trainer.saver:
            trainer.run(requested, check_lock)
        return trainer.progress


class Trainer:
    def __init__(
        self, config: Config, factory: ModelFactory | None, episode_fn: EpisodeFunction | None
    ):
        self.options = config.training
        self.record, dataset = read_data(config, factory is not None, episode_fn)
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
        sharding.largest(0)  # Every process has read the directory before the writer changes it.
        self.reporter = Reporter(self.record, self.progress, dataset.memory.seen)

    def run(self, stop: threading.Event, check_lock: Callable[[], None] | None) -> None:
        progress, options = self.progress, self.options
        started = time.monotonic() - progress.seconds
        if not progress.rows and self.validate:
            self._log()  # The starting weights compete to be the best.
        inputs = self.stepper.feed.inputs(range(progress.step, options.steps))
        stride = 1
        while not self._finished():
            count = min(stride, self._steps_to_next_duty())
            before = time.monotonic()
            self.state = self.stepper.advance(self.state, inputs, count)
            if diverged_at := int(self.state.diverged_at):
                self._diverge(diverged_at, "the loss or its gradient")
            progress.step += count
            progress.seconds = time.monotonic() - started
            pace = math.ceil(_SYNC_SECONDS * count / (time.monotonic() - before))
            stride, stopping = sharding.largest(pace, stop.is_set())

            if check_lock:
                check_lock()
            if progress.step % options.eval_every == 0 or progress.step == options.steps:
                self._log()
            self.reporter.advance()
            if stopping or self._finished() or progress.step % options.checkpoint_every == 0:
                self._save()
            if stopping and not self._finished():
                raise Interrupted(f"saved at step {progress.step}; run it again to resume")
        self.saver.wait()
        self.reporter.finish(self.structure, self.saved["best"], self.shown)

    def _finished(self) -> bool:
        return (
            self.progress.step >= self.options.steps
            or 0 < self.options.patience <= self.progress.stale
        )

    def _steps_to_next_duty(self) -> int:
        step, options = self.progress.step, self.options
        waits = (every - step % every for every in (options.eval_every, options.checkpoint_every))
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

    def _log(self) -> None:
        progress = self.progress
        row: dict[str, Any] = {"step": progress.step, "seconds": round(progress.seconds, 3)}
        if steps := progress.step - (progress.rows[-1]["step"] if progress.rows else 0):
            row["loss"] = float(self.state.loss_sum) / steps
            zero = sharding.put(np.float32(0), sharding.replicated())
            self.state = self.state._replace(loss_sum=zero)
        if self.validate:
            scores = in_user_units(self.validate(self.state.kept), self.record.spec)
            row |= {f"val_{name}": float(values.mean()) for name, values in scores.items()}
            name = main_metric(scores)
            score = float(merit(name, scores[name]).mean())
            if not math.isfinite(score):
                self._diverge(progress.step, "the validation score")
            progress.stale += 1
            if progress.best_score is None or score > progress.best_score:
                self.saved["best"] = self._finite_weights()
                progress.best_step, progress.best_score, progress.stale = progress.step, score, 0
        progress.rows.append(row)
        self.reporter.log(row)

    def _save(self) -> None:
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


def _name_leaves(state: TrainState, visit: Callable[[str, Any], Any]) -> TrainState:
    """Maps `visit(name, leaf)` over the state."""
    return jax.tree.map_with_path(
        lambda path, leaf: visit(jax.tree_util.keystr(path, simple=True, separator="."), leaf),
        state,
    )
