"""Prepared tensorflow-datasets, of images or of features. TensorFlow is not needed."""

import io
import threading
from typing import Any

import jax
import numpy as np

from metafun_jax.config import DataConfig
from metafun_jax.console import say, some
from metafun_jax.data.classes import class_dataset
from metafun_jax.data.dataset import Dataset, Spec
from metafun_jax.data.features import checked, feature_dataset
from metafun_jax.data.images.pixels import MAX_BYTES, read_images
from metafun_jax.data.splits import SPLIT_NAMES
from metafun_jax.errors import MetaFunError

try:
    import tensorflow_datasets as tfds
except ImportError:
    raise MetaFunError("--data=tfds:NAME needs its extra: pip install '.[tfds]'") from None

_PREPARE = "prepare it with `tfds build {} --file_format=array_record`"


def load(config: DataConfig, spec: Spec | None) -> Dataset:
    """TFDS's own splits share their classes, so they are pooled and split again by class."""
    builder = _builder(config)
    info = builder.info
    x_key, y_key = _keys(info, config.data)
    images = isinstance(info.features[x_key], tfds.features.Image)
    # TFDS would ignore a file's mode, and so misread palettes, CMYK and single bits.
    source = _examples(builder, config, {x_key: tfds.decode.SkipDecoding()} if images else None)
    numbers, lock = np.empty(len(source), int), threading.Lock()

    def read(index: int) -> Any:
        with lock:
            example = source[index]
        numbers[index] = example[y_key]
        return example[x_key]

    if images:
        x, spec = read_images(
            lambda i: (io.BytesIO(read(i)), f"image {i} of {config.data}"),
            len(source),
            config,
            spec,
        )
    else:
        x = _read_features(read, len(source), f"{x_key} of {config.data}")
    known = numbers >= 0
    if not known.all():
        say(f"Left out of {config.data}, with no label: {np.sum(~known):,} examples")
    x, labels = x[known], _labels(info.features[y_key], numbers[known])
    if images:
        assert spec is not None
        return class_dataset(x, labels, None, config, spec)
    return feature_dataset([checked(config.data, {"x": x, "y": labels})], config, spec)


def _builder(config: DataConfig) -> Any:
    """A builder that only reads prepared files, and downloads nothing."""
    try:
        return tfds.core.read_only_builder.builder_from_files(config.argument)
    except (tfds.core.DatasetNotFoundError, ValueError):
        raise MetaFunError(
            f"{config.data} is not in $TFDS_DATA_DIR (by default ~/tensorflow_datasets); "
            + _PREPARE.format(config.argument)
        ) from None


def _examples(builder: Any, config: DataConfig, decoders: dict[str, Any] | None) -> Any:
    # Splits with other names can repeat these examples, as Omniglot's small1 and small2 do.
    splits = sorted(split for split in builder.info.splits if split in SPLIT_NAMES)
    if splits and (others := sorted(set(builder.info.splits) - set(splits))):
        say(f"Left out of {config.data}, as not train, validation or test: {some(others)}")
    try:
        return builder.as_data_source("+".join(splits) or "all", decoders=decoders)
    except (NotImplementedError, ValueError) as error:
        cause = str(error).partition("\n")[0].removesuffix(" Possible root causes:")
        prepare = _PREPARE.format(config.argument)
        raise MetaFunError(f"{config.data} cannot be read ({cause}); {prepare}") from None


def _keys(info: Any, name: str) -> tuple[str, str]:
    """The input and the label: the supervised keys, or else the only candidates."""
    features = dict(info.features.items())
    labels = [k for k, v in features.items() if isinstance(v, tfds.features.ClassLabel)]
    images = [k for k, v in features.items() if isinstance(v, tfds.features.Image)]
    inputs = images or [key for key in features if key not in labels]
    keys = tuple(info.supervised_keys or (*inputs, *labels))
    if len(keys) != 2 or keys[0] not in inputs or keys[1] not in labels:
        raise MetaFunError(
            f"{name} has {some(features, 12)}, not one input and one ClassLabel; name them in "
            "its supervised_keys"
        )
    return keys


def _read_features(read: Any, count: int, name: str) -> np.ndarray:
    """All of each example's numbers as a row."""

    def row(index: int) -> np.ndarray:
        parts = [np.ravel(part) for part in jax.tree.leaves(read(index))]
        if any(part.dtype.kind not in "biuf" for part in parts):
            raise MetaFunError(f"{name} is not images or numbers; for text, use `metafun embed`")
        return np.concatenate(parts)

    width = len(row(0))
    if 4 * count * width > MAX_BYTES:
        raise MetaFunError(f"{name} takes more than {MAX_BYTES >> 30} GiB; prepare a part of it")
    x = np.empty((count, width), np.float32)
    for index in range(count):
        if len(values := row(index)) != width:
            raise MetaFunError(f"{name} varies in size; each example needs the same features")
        x[index] = values
    return x


def _labels(feature: Any, numbers: np.ndarray) -> np.ndarray:
    """Class names, if each class has one of its own."""
    distinct = feature.num_classes and len(set(feature.names)) == feature.num_classes
    return np.array(feature.names)[numbers] if distinct else numbers
