"""Users' paths, and writing to them so that nothing is lost."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from metafun_jax.errors import MetaFunError

# One slash is enough, as pathlib turns gs://bucket into gs:/bucket. C:/ is a drive.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.:-]+:/")


def local_path(path: str | os.PathLike[str], flag: str) -> Path:
    """What a user gave for `--flag`. A URL would otherwise be taken for a relative path."""
    if _URL.match(os.fspath(path)):
        raise MetaFunError(
            f"--{flag}={path} is a URL, and only local paths are supported; copy or mount it"
        )
    return Path(path).expanduser()


def check_output(
    path: Path,
    is_earlier_output: Callable[[Path], object] | None = None,
    inputs: Iterable[str | Path] = (),
) -> None:
    """The rule for all commands: each may replace only an earlier output of its own kind.

    Never one of its `inputs`, though, and nothing if its outputs cannot be told from users' files.
    """
    if not path.exists():
        return
    if any(os.path.exists(each) and path.samefile(each) for each in inputs):
        raise MetaFunError(f"writing {path} would overwrite an input; write elsewhere")
    if is_earlier_output is None:
        raise MetaFunError(f"{path} already exists; delete it or write elsewhere")
    # An empty file, as mktemp makes, has nothing to lose.
    if not path.is_file() or (path.stat().st_size and not is_earlier_output(path)):
        raise MetaFunError(
            f"{path} already exists and is not an earlier output of this command, so it is never "
            "overwritten; move it or write elsewhere"
        )


def head(path: Path) -> str:
    """The start of any file, by which to tell its kind."""
    with path.open(encoding="latin-1") as file:
        return file.read(4096)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which takes the place of `path` if no error is raised."""
    draft = path.with_name(f".{path.stem}.{os.getpid()}{path.suffix}")
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")
