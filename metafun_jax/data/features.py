"""Feature files: an .npz with `x` and `y`, or a folder of train.npz, val.npz and test.npz."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Shaped

from metafun_jax.config import DataConfig, memory
from metafun_jax.console import some
from metafun_jax.data.arrays import class_labels, numbers
from metafun_jax.data.classes import class_dataset
from metafun_jax.data.dataset import Dataset, Spec
from metafun_jax.data.splits import SPLITS
from metafun_jax.errors import MetaFunError

_LARGEST = 1e15  # Sums of squares of larger features overflow float32.


class Features(NamedTuple):
    path: Path | str
    x: Float[np.ndarray, "rows features"]
    y: Shaped[np.ndarray, " rows"] | None = None
    names: Shaped[np.ndarray, " rows"] | None = None
    encoder: str | None = None
    split: Shaped[np.ndarray, " rows"] | None = None  # "train", "val" or "test".

    def all_in(self, split: str) -> "Features":
        return self._replace(split=np.full(len(self.x), split))


def load(config: DataConfig, spec: Spec | None) -> Dataset:
    if config.data == memory.ARRAYS:
        if "x" not in (arrays := memory.content(config.data)):
            raise MetaFunError(f"data has the keys {some(arrays)}; pass data={{'x': x, 'y': y}}")
        return feature_dataset([checked(config.data, arrays)], config, spec)
    path = config.path()
    if not path.is_dir():
        return feature_dataset([read_features(path)], config, spec)
    found = {file.stem.lower(): file for file in path.glob("*.npz")}
    if "train" not in found and spec is None:
        raise MetaFunError(f"{path} has no train.npz; give --data one file to split it by class")
    parts = [read_features(found[split]).all_in(split) for split in SPLITS if split in found]
    if not parts:
        raise MetaFunError(f"{path} has none of train.npz, val.npz and test.npz")
    return feature_dataset(parts, config, spec)


def read_features(path: Path) -> Features:
    return checked(path, read_arrays(path))


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Those of a file's arrays that `Features` names, unchecked."""
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
            arrays = {name: file[name] for name in Features._fields[1:] if name in file}
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise MetaFunError(f"{path} is not a whole .npz file ({error}); save it again") from None
    except ValueError as error:
        raise MetaFunError(
            f"{path} must hold plain arrays, such as np.array(labels, dtype=str): {error}"
        ) from None
    if "x" not in arrays:
        raise MetaFunError(
            f"{path} has no array named x; save it with np.savez(path, x=..., y=...)"
        )
    return arrays


def checked(path: Path | str, arrays: Mapping[str, Any]) -> Features:
    """The features in `arrays`, which has the keys of a feature file, if they fit together."""
    x, y, names, encoder, split = map(arrays.get, Features._fields[1:])
    names, split = (None if each is None else np.asarray(each) for each in (names, split))
    x = numbers(x, f"x of {path}")
    if not len(x):
        raise MetaFunError(f"{path} has no rows")
    if max(float(x.max()), -float(x.min())) > _LARGEST:
        raise MetaFunError(f"x of {path} has values beyond {_LARGEST:g}; scale them down")
    y = None if y is None else class_labels(y, f"y of {path}")
    for name, column in (("y", y), ("names", names), ("split", split)):
        if column is not None and column.shape != (len(x),):
            raise MetaFunError(f"{path} has {len(x):,} rows of x, but {name} is {column.shape}")
    if split is not None and not np.isin(split, SPLITS).all():
        raise MetaFunError(f"split of {path} must hold only {', '.join(SPLITS)}")
    encoder = None if encoder is None else str(encoder)
    return Features(path, x.astype(np.float32, copy=False), y, names, encoder, split)


def check_against(spec: Spec, features: Features) -> None:
    """Refuses features that a model with this spec cannot read."""
    if features.x.shape[1:] != spec.x_shape:
        raise MetaFunError(
            f"{features.path} has {features.x.shape[1]} features a row, but the model reads "
            f"{spec.x_shape}"
        )
    encoder = spec.format.get("encoder")
    if encoder and features.encoder and features.encoder != encoder:
        flags = encoder_flags(encoder)
        same_flags = flags == encoder_flags(features.encoder)
        raise MetaFunError(
            f"{features.path} was made by {features.encoder}, but the model reads features of "
            f"{encoder}; embed "
            + ("all files again, and train again" if same_flags else f"it again with {flags}")
        )


def encoder_flags(encoder: str) -> str:
    """The flags of `metafun embed` in an encoder's name, which may end in a note on its pooling."""
    return f"--encoder={encoder.partition(' (')[0]}"


def labels_of(features: Features) -> Shaped[np.ndarray, " rows"]:
    if features.y is None:
        raise MetaFunError(f"{features.path} has no array named y; its rows need labels")
    return features.y


def feature_dataset(parts: Sequence[Features], config: DataConfig, spec: Spec | None) -> Dataset:
    """The classes of all `parts`, split as their rows say or else from the seed."""
    encoder = next((part.encoder for part in parts if part.encoder), None)
    spec = spec or Spec(
        "classification", parts[0].x.shape[1:], format={"kind": "arrays", "encoder": encoder}
    )
    for part in parts:
        check_against(spec, part)
    x = np.concatenate([part.x for part in parts])
    labels = np.concatenate([labels_of(part) for part in parts])
    given = [part.split for part in parts if part.split is not None]
    split = np.argmax(np.concatenate(given)[:, None] == np.array(SPLITS), -1) if given else None
    return class_dataset(x, labels, split, config, spec)
