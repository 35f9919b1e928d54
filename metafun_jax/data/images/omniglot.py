"""Omniglot (Lake, Salakhutdinov and Tenenbaum, 2015), split as by Vinyals et al. (2016)."""

import io
import re
import zipfile
import zlib
from pathlib import Path

import numpy as np
import platformdirs
import pooch

from metafun_jax.config import DataConfig
from metafun_jax.data.classes import class_dataset
from metafun_jax.data.dataset import Dataset, Spec
from metafun_jax.data.images.pixels import read_images
from metafun_jax.data.splits import SPLITS
from metafun_jax.errors import MetaFunError

URL = "https://github.com/brendenlake/omniglot/raw/master/python/"
ARCHIVES = {
    "images_background.zip": "ad41ab679c8b5d90b271ef46be6987cc81211774a695c29dcc5367b2b26ee640",
    "images_evaluation.zip": "1f61a8f3366785b057fc117d9228e78a16e3d976c8953b2a10fcc74cf0609cee",
}

# Every other alphabet is for training, but for the last characters of Gurmukhi.
_VAL = {"Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)"}
_TEST = {
    *("Kannada", "Keble", "Malayalam", "Manipuri", "Mongolian", "Old_Church_Slavonic_(Cyrillic)"),
    *("Oriya", "Sylheti", "Syriac_(Serto)", "Tengwar", "Tibetan", "ULOG"),
    *(f"Gurmukhi/character{number}" for number in range(42, 46)),
}
_DRAWING = re.compile(r"images_\w+/([^/]+/character\d+)/\w+\.png")


def load(config: DataConfig, spec: Spec | None) -> Dataset:
    """Each character, turned by each multiple of 90 degrees, is a class."""
    paths = [Path(config.argument, name) if config.argument else fetch(name) for name in ARCHIVES]
    names, characters, files = zip(*(each for p in paths for each in read_archive(p)), strict=True)
    x, spec = read_images(lambda i: (io.BytesIO(files[i]), names[i]), len(files), config, spec)
    return class_dataset(
        np.concatenate([np.rot90(x, turns, (1, 2)) for turns in range(4)]),
        np.array([f"{name}/rot{90 * turns:03}" for turns in range(4) for name in characters]),
        np.tile([SPLITS.index(split_of(name)) for name in characters], 4),
        config,
        spec,
    )


def split_of(character: str) -> str:
    """The split of a character, named as in `Greek/character01`."""
    names = {character, character.partition("/")[0]}
    return "test" if names & _TEST else "val" if names & _VAL else "train"


def read_archive(path: Path) -> list[tuple[str, str, bytes]]:
    """Each drawing's name in messages, its character and its PNG file."""
    try:
        with zipfile.ZipFile(path) as archive:
            drawings = [
                (f"{name} in {path}", match[1], archive.read(name))
                for name in sorted(archive.namelist())
                if (match := _DRAWING.fullmatch(name))
            ]
    except FileNotFoundError:
        raise MetaFunError(
            f"{path} does not exist; omniglot:DIR is a folder with {' and '.join(ARCHIVES)}"
        ) from None
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise MetaFunError(f"{path} is not a whole archive ({error}); download it again") from None
    if not drawings:
        raise MetaFunError(f"{path} holds no Omniglot drawings; download it from {URL}")
    return drawings


def fetch(name: str) -> Path:
    """An archive in the user's cache. Only a download with the right checksum is kept."""
    folder = platformdirs.user_cache_path("metafun-jax") / "omniglot"
    try:
        return Path(pooch.retrieve(URL + name, f"sha256:{ARCHIVES[name]}", name, folder))
    except (OSError, ValueError) as error:
        cause = error if isinstance(error, OSError) else "its checksum is wrong"
        raise MetaFunError(
            f"could not download {URL}{name} ({cause}); try again, or put "
            f"{' and '.join(ARCHIVES)} in a folder and pass --data=omniglot:DIR"
        ) from None
