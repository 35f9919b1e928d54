"""Opening a run to use its model."""

import dataclasses
import os
from collections.abc import Mapping

import jax
import numpy as np
from flax import nnx

from metafun_jax.config.training import Checkpoint
from metafun_jax.console import some
from metafun_jax.errors import MetaFunError
from metafun_jax.models.structure import Structure
from metafun_jax.runs import checkpoints
from metafun_jax.runs.build import ModelFactory, build_model, guarded
from metafun_jax.runs.checkpoints import Arrays, Progress
from metafun_jax.runs.directory import Record


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    """A run's record, with the weights of one checkpoint and the model that they fit."""

    record: Record
    structure: Structure
    weights: Arrays
    step: int  # The step that `weights` are from.
    progress: Progress

    @classmethod
    def open(
        cls,
        workdir: str | os.PathLike[str],
        checkpoint: Checkpoint = "best",
        model_factory: ModelFactory | None = None,
    ) -> "TrainedRun":
        record = Record.read(workdir)
        if record.custom_model and model_factory is None:
            raise MetaFunError(
                f"{workdir} was trained with a model_factory; pass the same one as "
                "model_factory= or --model_factory=module:name"
            )
        weights, progress = read_weights(record, checkpoint)
        structure = structure_of(record, model_factory)
        check_weights(structure, weights, f"the weights in {workdir}")
        step = {"best": progress.best_step, "latest": progress.step, "initial": 0}[checkpoint]
        return cls(record, structure, weights, step, progress)

    @property
    def guarded(self) -> Structure:
        """The model as it predicts for users, with any check of each context."""
        return self.structure.changed(lambda model: guarded(model, self.record))


def read_weights(record: Record, checkpoint: Checkpoint) -> tuple[Arrays, Progress]:
    if checkpoint not in ("best", "latest", "initial"):
        raise MetaFunError(f"checkpoint={checkpoint!r} is not one of best, latest, initial")
    restored = checkpoints.restore(record.config.workdir, [checkpoint])
    if restored is None:
        raise MetaFunError(f"{record.config.workdir} has no checkpoint yet; train it further")
    if checkpoint not in restored[0]:
        raise MetaFunError(
            f"{record.config.workdir} has lost its {checkpoint} weights; restore them from a copy"
        )
    return restored[0][checkpoint], restored[1]


def structure_of(record: Record, model_factory: ModelFactory | None) -> Structure:
    return Structure(nnx.eval_shape(lambda: build_model(record.config, record.spec, model_factory)))


def check_weights(structure: Structure, weights: Mapping[str, np.ndarray], what: str) -> None:
    found = {name: jax.ShapeDtypeStruct(w.shape, w.dtype) for name, w in weights.items()}
    names = sorted(found.keys() | structure.shapes.keys())
    if unlike := [name for name in names if found.get(name) != structure.shapes.get(name)]:
        raise MetaFunError(f"{what} do not fit this model, at {some(unlike, 3)}")
