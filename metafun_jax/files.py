"""Users' paths, on a disk or in a bucket, and writing to them so that nothing is lost."""

import contextlib
import functools
import io
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import cast

from metafun_jax.errors import MetaFunError

# One slash is enough, as pathlib turns gs://bucket into gs:/bucket. C:/ is a drive.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.:-]+:/")
_BUCKET = re.compile(r"gs:/+(?=[^/])")


def local_path(path: str | os.PathLike[str], flag: str) -> Path:
    """What a user gave for `--flag`. A URL would otherwise be taken for a relative path."""
    if _URL.match(os.fspath(path)):
        raise MetaFunError(
            f"--{flag}={path} is a URL, and only a local path will do here; copy or mount it"
        )
    return Path(path).expanduser()


def any_path(path: str | os.PathLike[str], flag: str) -> Path:
    """The absolute form of what a user gave for a `--flag` that may name a place in a bucket.

    That is an `epath.Path`, as Orbax uses, which has the common methods of a `Path`.
    """
    if is_remote(path):
        return _in_bucket(_BUCKET.sub("gs://", os.fspath(path), count=1))
    if _URL.match(os.fspath(path)):
        raise MetaFunError(
            f"--{flag}={path} is a URL other than gs://BUCKET/...; copy or mount what it names"
        )
    return local_path(path, flag).resolve()


def is_remote(path: str | os.PathLike[str]) -> bool:
    return bool(_BUCKET.match(os.fspath(path)))


@functools.cache
def _in_bucket(url: str) -> Path:
    from etils.epath import Path as BucketPath  # Local commands start without it.
    from etils.epath.backend import fsspec_backend

    path = BucketPath(url)
    with reaching(path):
        files = fsspec_backend.fs(url)
        # Cached listings would hide what TensorStore and other processes write.
        files.dircache.use_listings_cache = False
        files.invalidate_cache()
        found = files.exists(url) or files.exists(url.split("/")[2])
    if not found:  # Making a folder would create it.
        raise MetaFunError(f"the bucket of {url} does not exist; create it first")
    return cast(Path, path)


@contextlib.contextmanager
def reaching(path: os.PathLike[str]) -> Iterator[None]:
    """Makes one line of a bucket's errors, which are of many types."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise MetaFunError(
            f"cannot use {path}: {cause}; check the network and your Google Cloud credentials"
        ) from error


def contents(folder: Path) -> list[Path]:
    """What a folder holds, or nothing if it does not exist."""
    try:
        return list(folder.iterdir())
    except FileNotFoundError:
        return []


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
    if not path.is_file() or (head(path) and not is_earlier_output(path)):
        raise MetaFunError(
            f"{path} already exists and is not an earlier output of this command, so it is never "
            "overwritten; move it or write elsewhere"
        )


def head(path: Path) -> str:
    """The start of any file, by which to tell its kind."""
    with io.TextIOWrapper(path.open("rb"), encoding="latin-1") as file:
        return file.read(4096)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a local path to write to, which takes the place of `path` if no error is raised."""
    if is_remote(path):
        with tempfile.TemporaryDirectory() as folder:
            yield (draft := Path(folder, path.name))
            upload(draft, path)
        return
    draft = path.with_name(f".{path.stem}.{os.getpid()}{path.suffix}")
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def upload(local: Path, path: Path) -> None:
    """An object in a bucket appears whole or not at all."""
    content = local.read_bytes()
    with reaching(path):
        path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")
