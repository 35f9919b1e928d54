"""Predicting from files: tables, .npz files and folders of images."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from metafun_jax.data import features
from metafun_jax.data.arrays import numbers
from metafun_jax.data.dataset import Spec
from metafun_jax.data.images.folders import labelled, list_images
from metafun_jax.data.tables.encoding import Layout
from metafun_jax.data.tables.reading import folded, read_table
from metafun_jax.errors import MetaFunError
from metafun_jax.predictor.predictor import Predictor
from metafun_jax.predictor.results import ClassPrediction, check_probabilities
from metafun_jax.predictor.tables import predict_table_files


class _Task(NamedTuple):
    x_context: Any
    y_context: np.ndarray
    x_target: Any
    kept: dict[str, Any]  # What the output says of each target, beside its prediction.


def predict_files(
    predictor: Predictor, context: Path, target: Path, num_iters: int | None
) -> pd.DataFrame:
    """A row for each target: what names it, and its prediction."""
    spec = predictor.spec
    if spec.format["kind"] == "table":
        return predict_table_files(predictor, context, target, num_iters)
    if spec.format["kind"] == "images":
        read = _images
    else:
        read = _features if spec.task == "classification" else _points
    for path in (context, target):
        _check_form(spec, path)
    task = read(spec, context, target)
    adapted = predictor.adapt(task.x_context, task.y_context, num_iters)
    if adapted.classes is not None:
        check_probabilities(len(task.x_target), len(adapted.classes), str(target))
    result = adapted.predict(task.x_target)
    if isinstance(result, ClassPrediction):
        return pd.DataFrame(task.kept | result.columns())
    return pd.DataFrame(task.kept | result.columns(_output_names(spec)))


def is_prediction(path: Path, predictor: Predictor) -> bool:
    """Whether a table names this model's targets, and ends in the columns that `predict` adds."""
    try:
        columns = list(map(str, read_table(path).columns))
    except MetaFunError:
        return False
    spec, header = predictor.spec, "\0".join(columns)
    if not _target_names(spec) <= {_plain(column) for column in columns}:
        return False
    if spec.task == "classification":
        return bool(re.search("\0predicted_label(\0prob_[^\0]*)+$", header))

    def ends_in(*parts: str) -> bool:
        added = (f"\0'?{re.escape(name)}_{part}" for name in _output_names(spec) for part in parts)
        return bool(re.search("".join(added) + "$", header))

    return ends_in("mean", "std") or (ends_in("mean") and not _gives_std(predictor))


def _plain(name: str) -> str:
    """Without the apostrophe that is written before a name that a spreadsheet would run."""
    return folded(name.removeprefix("'"))


def _target_names(spec: Spec) -> set[str]:
    """The columns that say which target a row of predictions is for."""
    if spec.format["kind"] == "table":
        return {_plain(column.name) for column in Layout.of(spec).inputs if column.width}
    return {"name"}


def _gives_std(predictor: Predictor) -> bool:
    spec, model = predictor.spec, predictor.model
    x, y = (np.zeros((1, *shape), np.float32) for shape in (spec.x_shape, (spec.y_dim,)))
    return jax.eval_shape(lambda x, y: model(x, y, x), x, y).std is not None


def _output_names(spec: Spec) -> list[str]:
    if spec.format["kind"] == "table":
        return [column.name for column in Layout.of(spec).outputs]
    return ["y"] if spec.y_dim == 1 else [f"y{index}" for index in range(spec.y_dim)]


def _check_form(spec: Spec, path: Path) -> None:
    npz = path.suffix.lower() == ".npz" and not path.is_dir()
    if spec.format["kind"] == "images":
        if npz:
            raise MetaFunError(f"this model reads pixels; give a folder of images, not {path}")
    elif not npz:
        remedy = "give one"
        if encoder := spec.format.get("encoder"):
            remedy = f"make one with `metafun embed {features.encoder_flags(encoder)}`"
        raise MetaFunError(f"this model reads .npz files, and {path} is not one; {remedy}")


def _images(spec: Spec, context: Path, target: Path) -> _Task:
    known, asked = labelled(list_images(context)), list_images(target)
    assert known.labels is not None
    return _Task(known.paths, known.labels, asked.paths, {"name": asked.names})


def _features(spec: Spec, context: Path, target: Path) -> _Task:
    known, asked = features.read_features(context), features.read_features(target)
    if known.encoder and not spec.format.get("encoder"):  # The two files must still agree.
        spec = Spec(spec.task, spec.x_shape, format={"encoder": known.encoder})
    for part in (known, asked):
        features.check_against(spec, part)
    kept = {"name": _names(asked.names, len(asked.x), target)}
    if asked.y is not None:
        kept["label"] = asked.y
    return _Task(known.x, features.labels_of(known), asked.x, kept)


def _points(spec: Spec, context: Path, target: Path) -> _Task:
    known, asked = features.read_arrays(context), features.read_arrays(target)
    if "y" not in known:
        raise MetaFunError(f"{context} has no array named y; the context needs outputs")
    x = numbers(known["x"], f"x of {context}", spec.x_dim)
    y = numbers(known["y"], f"y of {context}", spec.y_dim, gaps=spec.output_gaps)
    if len(x) != len(y):
        raise MetaFunError(f"{context} has {len(x):,} rows of x, but {len(y):,} of y")
    x_target = numbers(asked["x"], f"x of {target}", spec.x_dim)
    inputs = {f"x{i}" if spec.x_dim > 1 else "x": column for i, column in enumerate(x_target.T)}
    return _Task(
        x, y, x_target, {"name": _names(asked.get("names"), len(x_target), target)} | inputs
    )


def _names(names: np.ndarray | None, count: int, path: Path) -> np.ndarray:
    """A file's names for its rows, or else their numbers from 0."""
    if names is None:
        return np.arange(count)
    if names.shape != (count,):
        raise MetaFunError(f"{path} has {count:,} rows of x, but names is {names.shape}")
    return np.char.decode(names) if names.dtype.kind == "S" else names
