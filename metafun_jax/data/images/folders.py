"""Folders of images: a folder for each class, at any depth, under train/val/test or not."""

import os
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from metafun_jax.config import DataConfig
from metafun_jax.console import say, some
from metafun_jax.data.classes import class_dataset
from metafun_jax.data.dataset import Dataset, Spec
from metafun_jax.data.images.pixels import SUFFIXES, read_images
from metafun_jax.data.splits import SPLIT_NAMES
from metafun_jax.errors import MetaFunError


class Listing(NamedTuple):
    """Images, named by their paths within `root`, in the order of those."""

    root: Path
    names: list[str]
    labels: Shaped[np.ndarray, " images"] | None = None
    split: Int[np.ndarray, " images"] | None = None

    @property
    def paths(self) -> list[Path]:
        return [self.root / name for name in self.names]


def load(config: DataConfig, spec: Spec | None) -> Dataset:
    listing = labelled(list_images(Path(config.data)))
    assert listing.labels is not None
    paths = listing.paths
    x, spec = read_images(lambda i: (paths[i], str(paths[i])), len(paths), config, spec)
    return class_dataset(x, listing.labels, listing.split, config, spec)


def list_images(path: Path) -> Listing:
    """The images in a folder, or one image. Says which files are left out."""
    root, files = (path, sorted(_files(path))) if path.is_dir() else (path.parent, [path.name])
    names: list[str] = []
    stray: list[str] = []
    for name in files:
        parts = name.split("/")
        hidden = any(part.startswith(".") or part == "__MACOSX" for part in parts)
        (names if name.lower().endswith(SUFFIXES) and not hidden else stray).append(name)
    if not names:
        raise MetaFunError(f"{path} holds no images; they end in {', '.join(SUFFIXES)}")
    if stray:
        say(f"Left out of {path}, as hidden or not images: {some(stray)}")
    return Listing(root, names)


def labelled(listing: Listing) -> Listing:
    """The images that are in a class folder, whose path, less any split folder, is their label."""
    root = listing.root
    names = [name for name in listing.names if "/" in name]
    if not names:
        raise MetaFunError(f"{root} has no class folders; put each class's images in a folder")
    if loose := [name for name in listing.names if "/" not in name]:
        say(f"Left out of {root}, as in no class folder: {some(loose)}")

    folders, folder = np.unique([name.rpartition("/")[0] for name in names], return_inverse=True)
    paths = [PurePosixPath(name).parts for name in folders]
    # A last folder called "train" is a class, as in CIFAR-100, unless all are named for splits.
    split_is_last = all(len(path) > 1 and path[-1].lower() in SPLIT_NAMES for path in paths)
    labels, splits = zip(*(_label_and_split(path, split_is_last) for path in paths), strict=True)
    if all(split is None for split in splits):
        return Listing(root, names, np.array(labels)[folder])
    if outside := [name for name, split in zip(folders, splits, strict=True) if split is None]:
        raise MetaFunError(
            f"{root} has train, val or test folders, but {some(outside)} is not a class folder "
            "in one of them; move it"
        )
    return Listing(root, names, np.array(labels)[folder], np.array(splits)[folder])


def _label_and_split(path: tuple[str, ...], split_is_last: bool) -> tuple[str, int | None]:
    for depth, name in enumerate(path if split_is_last else path[:-1]):
        if name.lower() in SPLIT_NAMES:
            return "/".join(path[:depth] + path[depth + 1 :]), SPLIT_NAMES[name.lower()]
    return "/".join(path), None


def _files(folder: Path, above: tuple[Path, ...] = ()) -> list[str]:
    """Paths within `folder`. Links are followed, but not round a loop."""
    real, names = folder.resolve(), []
    if real not in above:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir() and not entry.name.startswith("."):
                    inside = _files(Path(entry.path), (*above, real))
                    names += [f"{entry.name}/{name}" for name in inside]
                else:
                    names.append(entry.name)
    return names
