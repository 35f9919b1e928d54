"""A run's checkpoints: checkpoints/<step>/ holds the best and latest weights of that moment.

Saving them together keeps them consistent whenever the process dies. The newest two are kept.
The initial weights never change, so they are saved once, in checkpoints/initial/.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from metafun_jax.console import say
from metafun_jax.errors import MetaFunError
from metafun_jax.files import contents
from metafun_jax.runs import storage
from metafun_jax.runs.directory import CHECKPOINTS
from metafun_jax.runs.storage import Arrays as Arrays
from metafun_jax.runs.storage import check_path as check_path

ITEMS = ("initial", "best", "latest", "state")  # The state is all that training needs to go on.

_INITIAL = "initial"
_KEPT = 2


@dataclasses.dataclass
class Progress:
    """Where training stands."""

    steps: int  # The step at which the learning rate's schedule ends.
    cycle_start: int = 0  # The step at which it began. Extending a run starts it again.
    step: int = 0
    best_step: int = 0
    best_score: float | None = None
    stale: int = 0  # Validations since the best.
    seconds: float = 0.0
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # Of metrics.jsonl.


class Saver:
    """Writes a run's checkpoints in the background, one at a time. Every process has one.

    A save that fails raises at the next `save` or `wait`. Leaving the context waits.
    """

    def __init__(self, workdir: Path):
        self._workdir, self._root = workdir, workdir / CHECKPOINTS
        self._found, self._has_saved = saved_steps(workdir), False
        # With no step saved, any initial weights here may come from another --init_from.
        self._has_initial = bool(self._found) and storage.is_committed(self._root / _INITIAL)
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._pending: Future[None] | None = None

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, *exception: object) -> None:
        with self._thread:
            self.wait()

    def save(self, items: Mapping[str, Arrays], progress: Progress) -> None:
        """Starts to write copies of these as a new step, which appears whole or not at all."""
        self.wait()
        is_first, self._has_saved = not self._has_saved, True
        changing = {name: arrays for name, arrays in items.items() if name != _INITIAL}
        with self._writing(path := self._root / str(progress.step)):
            if is_first:
                self._root.mkdir(parents=True, exist_ok=True)
                self._discard(lambda each: self._is_in_the_way(each, progress.step))
            if _INITIAL in items and not self._has_initial:
                storage.start_writing(self._root / _INITIAL, {_INITIAL: items[_INITIAL]}, {})()
                self._has_initial = True
            commit = storage.start_writing(path, changing, {"progress": vars(progress)})
        self._pending = self._thread.submit(self._finish, commit, path, read_back=is_first)

    def wait(self) -> None:
        """Returns once every process can rely on what was saved."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _finish(self, commit: Callable[[], None], path: Path, read_back: bool) -> None:
        """This runs in a thread during training, so it must not run any JAX collective."""
        with self._writing(path):
            commit()
            if read_back:  # Every process reads, as Orbax matches their calls by counting them.
                notes = storage.read_notes(path)
                storage.read_items(path, notes, notes["checksums"])
        with self._writing(None):
            earlier = [str(step) for step in saved_steps(self._workdir) if step < int(path.name)]
            self._discard(lambda each: each.name in earlier[_KEPT - 1 :])

    def _is_in_the_way(self, path: Path, step: int) -> bool:
        """Whether an earlier process left `path` unfinished or damaged."""
        if path.name == _INITIAL:
            return not self._has_initial
        if not path.name.isdigit():
            return storage.is_leftover(path)
        # A step that was here at the start and that training has not passed must be damaged.
        is_damaged = int(path.name) >= step and int(path.name) in self._found
        return is_damaged or not storage.is_committed(path)

    def _discard(self, is_unwanted: Callable[[Path], bool]) -> None:
        if jax.process_index() == 0:
            for path in filter(is_unwanted, contents(self._root)):
                storage.discard(path)

    @contextlib.contextmanager
    def _writing(self, path: Path | None) -> Iterator[None]:
        """Turns a failure into one line, and takes back what was written at `path`."""
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many types, for a full disk too.
            with contextlib.suppress(Exception):  # The next run clears what this one cannot.
                self._discard(lambda each: each == path or storage.is_leftover(each))
            raise MetaFunError(
                f"cannot write a checkpoint in {self._root}: {storage.gist(error)}. Earlier ones "
                "are whole; make room or allow writing, then run the same command again"
            ) from error


def save(workdir: Path, items: Mapping[str, Arrays], progress: Progress) -> None:
    """Writes one checkpoint, and waits for it."""
    with Saver(workdir) as saver:
        saver.save(items, progress)


def restore(
    workdir: Path, names: Sequence[str] = ITEMS
) -> tuple[dict[str, Arrays], Progress] | None:
    """The named items of the newest checkpoint that is whole, or None if none was ever saved.

    Initial weights that are damaged are left out, as training goes on without them.
    """
    failed: set[int] = set()
    # List again after each failure: a running trainer may have replaced what was listed.
    while untried := [step for step in saved_steps(workdir) if step not in failed]:
        failed.add(untried[0])
        path = workdir / CHECKPOINTS / str(untried[0])
        with _unless_damaged(path, "trying the one before"):
            notes = storage.read_notes(path)
            # In formats 1 and 2, every step holds the initial weights.
            here = [name for name in names if name != _INITIAL or name in notes["checksums"]]
            items = storage.read_items(path, notes, here)
            progress = Progress(**notes["progress"])
            break
    else:
        if failed:
            raise MetaFunError(
                f"every checkpoint in {workdir} is damaged; restore them from a copy"
            )
        return None
    if _INITIAL in names and _INITIAL not in items:
        with _unless_damaged(path := path.with_name(_INITIAL), "going on without it"):
            items |= storage.read_items(path, storage.read_notes(path), [_INITIAL])
    return items, progress


def saved_steps(workdir: Path) -> list[int]:
    """Newest first."""
    paths = (path for path in contents(workdir / CHECKPOINTS) if path.name.isdigit())
    return sorted((int(path.name) for path in paths if storage.is_committed(path)), reverse=True)


@contextlib.contextmanager
def _unless_damaged(path: Path, remedy: str) -> Iterator[None]:
    """Leaves the block quietly if the checkpoint has gone, and with a message if it is damaged."""
    try:
        yield
    except Exception as error:
        if not storage.is_committed(path):
            return
        cause = storage.gist(error)
        # Resuming from an older checkpoint deletes this one, so only real damage may skip it.
        if not storage.is_damage(error):
            raise MetaFunError(f"cannot read the checkpoint {path}: {cause}") from error
        say(f"Checkpoint {path} is damaged ({cause}); {remedy}.")
