"""From a folder of images or a table of texts to a feature file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from metafun_jax.config.embedding import EmbedConfig
from metafun_jax.data.features import Features, checked
from metafun_jax.data.images.folders import labelled, list_images
from metafun_jax.data.splits import SPLITS
from metafun_jax.data.tables import rows
from metafun_jax.data.tables.cells import Table
from metafun_jax.data.tables.reading import find_column, read_table
from metafun_jax.errors import MetaFunError
from metafun_jax.files import check_output, local_path, replacing

_TABLE_OPTIONS = ("text_column", "label_column", "name_column", "split_column")
_FOLDER_OPTIONS = ("image_size", "folder_labels")


class _Items(NamedTuple):
    inputs: Sequence[Any]  # Paths of images, or texts.
    names: np.ndarray
    labels: np.ndarray | None
    split: np.ndarray | None  # Indices in SPLITS.


def embed(config: EmbedConfig) -> Features:
    """Writes `config.output`, and returns what it holds."""
    data, output = local_path(config.data, "data"), local_path(config.output, "output")
    local_path(config.encoder, "encoder")
    if output.suffix.lower() != ".npz" or not output.parent.is_dir():
        raise MetaFunError(f"--output={output} must be an .npz file in an existing folder")
    check_output(output)
    if not data.exists():
        raise MetaFunError(f"--data={data} does not exist")
    for name in (*_TABLE_OPTIONS, "prompt") if data.is_dir() else _FOLDER_OPTIONS:
        if getattr(config, name) != getattr(EmbedConfig, name):
            raise MetaFunError(f"--{name} has no effect with --data={data}; remove it")
    items = _images(data, config) if data.is_dir() else _texts(data, config)

    from metafun_jax.data.embedding import encoders  # PyTorch is slow to import, and optional.

    encoder = (encoders.ImageEncoder if data.is_dir() else encoders.TextEncoder)(config)
    split = None if items.split is None else np.array(SPLITS)[items.split]
    x = encoder.encode(items.inputs)
    arrays = {"x": x, "y": items.labels, "names": items.names, "split": split}
    features = checked(output, arrays | {"encoder": encoder.name})
    stored = {k: v for k, v in features._asdict().items() if k != "path" and v is not None}
    with replacing(output) as draft, draft.open("wb") as file:
        np.savez(file, **stored)
    return features


def _images(folder: Path, config: EmbedConfig) -> _Items:
    listing = list_images(folder)
    if config.folder_labels and any("/" in name for name in listing.names):
        listing = labelled(listing)
    return _Items(listing.paths, np.array(listing.names), listing.labels, listing.split)


def _texts(path: Path, config: EmbedConfig) -> _Items:
    named = [column for name in _TABLE_OPTIONS if (column := getattr(config, name))]
    table = Table(read_table(path, named), str(path))
    if not len(table):
        raise MetaFunError(f"{path} has no rows")
    taken = {find_column(table.frame, column, path) for column in named}
    others = [column for column in table.frame.columns if column not in taken]
    if not config.text_column and len(others) != 1:
        raise MetaFunError(f"--text_column is required: which column of {path} holds the texts")
    text_column = config.text_column or others[0]
    for column in (text_column, *named):
        if (blank := rows.blank(table, column)).any():
            table.refuse(column, blank, "is empty; fill it in or delete the row")

    def cells(column: str) -> np.ndarray:
        return np.array(table.text(column).tolist())

    return _Items(
        table.text(text_column).tolist(),
        cells(config.name_column) if config.name_column else table.frame.index.to_numpy(),
        cells(config.label_column) if config.label_column else None,
        rows.given_splits(table, config.split_column) if config.split_column else None,
    )
