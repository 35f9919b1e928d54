"""Running many configurations: each is trained once, whichever worker gets to it."""

import dataclasses
import json
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from metafun_jax.config import Config, DataConfig, EvalConfig
from metafun_jax.console import say
from metafun_jax.data.custom import EpisodeFunction
from metafun_jax.errors import Diverged, Interrupted, RunBusy
from metafun_jax.evaluation.cache import STUDY, Scored, deciding, score
from metafun_jax.evaluation.scoring import Scores
from metafun_jax.files import write_text
from metafun_jax.runs.build import ModelFactory
from metafun_jax.runs.directory import existing_record
from metafun_jax.runs.lock import locked
from metafun_jax.runs.trained import TrainedRun
from metafun_jax.training.loop import train
from metafun_jax.training.setup import read_data
from metafun_jax.training.signals import Deadline

_ENDING = "ending.json"  # The options with which training ended, and why if it diverged.
_POLL_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class Job:
    """The arguments of `train`."""

    config: Config
    model_factory: ModelFactory | None = None
    episode_fn: EpisodeFunction | None = None


class Outcome(NamedTuple):
    """A finished job. One that diverged has no run and no scores."""

    job: Job
    run: TrainedRun | None
    scores: tuple[Scored, ...] = ()


def finished(entries: Mapping[Any, Sequence[Outcome]]) -> list[Outcome]:
    """The outcomes, of every entry and seed, that did not diverge."""
    return [each for seeds in entries.values() for each in seeds if each.run]


def by_seed(seeds: Sequence[Outcome], index: int) -> dict[int, Scores]:
    """The model's scores in one of the evaluations, for each seed that did not diverge."""
    return {each.job.config.training.seed: each.scores[index].model for each in seeds if each.run}


class Runner:
    """Trains and scores jobs, doing only what is not yet on disk."""

    def __init__(self, stop: Deadline | None = None) -> None:
        self._stop = stop or Deadline()  # A signal during training sets it too.
        self._verified: set[tuple[DataConfig, str]] = set()

    def finish(self, job: Job, evaluations: Sequence[EvalConfig], history: bool = False) -> Outcome:
        """Trains and scores a job. Call it inside `share`, so that no other worker has the job."""
        workdir = job.config.workdir
        if not self._has_ended(job):
            self._train(job)
        if reason := _ending(workdir)["diverged"]:
            say(f"{workdir} diverged: {reason}")
            return Outcome(job, None)
        run = TrainedRun.open(workdir, "best", job.model_factory)
        scores = (
            score(run, each, job.model_factory, job.episode_fn, history) for each in evaluations
        )
        return Outcome(job, run, tuple(scores))

    def _has_ended(self, job: Job) -> bool:
        """Whether the job needs no more training. `train` resumes any other, or refuses it."""
        config = job.config
        record, custom = existing_record(config.workdir), job.model_factory is not None
        if record is None or record.custom_model != custom:
            return False
        ended = _ending(config.workdir).get("options") == repr(deciding(config))
        if not ended or deciding(record.config) != deciding(config):
            return False
        if (config.data, record.fingerprint) not in self._verified:
            read_data(config, job.model_factory, job.episode_fn)  # Refuses data that has changed.
            self._verified.add((config.data, record.fingerprint))
        return True

    def _train(self, job: Job) -> None:
        config, stop, reason = job.config, self._stop, None
        say(f"Training {config.workdir}")
        try:
            train(config, model_factory=job.model_factory, episode_fn=job.episode_fn, stop=stop)
        except Diverged as error:
            reason = str(error)
        ending = {"options": repr(deciding(config)), "diverged": reason}
        write_text(config.workdir / STUDY / _ENDING, json.dumps(ending))
        if stop.is_set():  # The request came too late to stop this run, but there may be others.
            raise Interrupted("run it again to resume")


def run_entries(
    entries: Mapping[str, Sequence[Job]],
    evaluations: Callable[[Job], Sequence[EvalConfig]],
    history: bool = False,
    stop: Deadline | None = None,
) -> dict[str, list[Outcome]]:
    """Finishes each entry's jobs, a seed at a time, so that a study cut short is still balanced."""
    runner = Runner(stop)
    jobs = {job.config.workdir: job for seed in zip(*entries.values(), strict=True) for job in seed}
    done = share(
        list(jobs), lambda at: runner.finish(jobs[at], evaluations(jobs[at]), history), stop
    )
    return {name: [done[job.config.workdir] for job in each] for name, each in entries.items()}


def share[Result](
    workdirs: Sequence[Path], work: Callable[[Path], Result], stop: Deadline | None = None
) -> dict[Path, Result]:
    """Calls `work` on each run directory while no other worker does.

    A busy one is put off and tried again, so its run is taken over if its worker dies.
    """
    done: dict[Path, Result] = {}
    announced = 0
    while True:
        for workdir in workdirs:
            if workdir not in done:
                try:
                    with locked(workdir / STUDY):
                        done[workdir] = work(workdir)
                except RunBusy:
                    continue
        if not (left := len(workdirs) - len(done)):
            return {workdir: done[workdir] for workdir in workdirs}
        if stop and stop.is_set():
            raise Interrupted("other workers hold the runs that are left; run it again to resume")
        if left != announced:
            say(f"Waiting for other workers to finish {left} of {len(workdirs)} runs.")
            announced = left
        time.sleep(_POLL_SECONDS)


def _ending(workdir: Path) -> dict[str, str | None]:
    try:
        return json.loads((workdir / STUDY / _ENDING).read_text(encoding="utf-8"))
    except (FileNotFoundError, ValueError):
        return {}
