"""What every source of data gives the trainer."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from metafun_jax.config import DataConfig, Task
from metafun_jax.core import Distribution
from metafun_jax.core.scaling import Scaling
from metafun_jax.data.samplers import HostSampler, Sampler, first_episodes
from metafun_jax.data.splits import TRAIN, Memory, Seen
from metafun_jax.errors import MetaFunError

PROBE = 256  # How many generated episodes stand for all of them.


@dataclasses.dataclass(frozen=True)
class Spec:
    """The form of a model's inputs and outputs, and its preprocessing. A run stores it.

    A `model_factory` reads `task`, `x_dim` (or `x_shape`, for images) and `y_dim` from it.
    """

    task: Task
    x_shape: tuple[int, ...]
    y_dim: int = 0  # Outputs, in regression.
    x_scaling: Scaling | None = None
    y_scaling: Scaling | None = None
    # How users' inputs become arrays: a "kind" of `sources.FORMATS`, and the JSON that it needs.
    format: Mapping[str, Any] = dataclasses.field(default_factory=lambda: {"kind": "arrays"})
    # What the model has met, for splitting other data. It can be large, so it is stored apart.
    seen: Seen = dataclasses.field(default_factory=dict, repr=False)
    # The name of the model's likelihood, if that reads outputs as they are, unstandardised.
    raw_likelihood: str | None = None
    # The JSON of a `Profile`, for a table whose rows are regressed in any order.
    profile: Mapping[str, Any] | None = None

    @property
    def shared_classes(self) -> Mapping[str, float] | None:
        """At natural frequencies: the classes that all tasks share, each with its share."""
        return self.format.get("classes")

    @property
    def output_gaps(self) -> bool:
        """Whether a point may lack some of its outputs."""
        return self.y_dim > 1 and self.format.get("output_gaps", True)

    @property
    def x_dim(self) -> int:
        return self.x_shape[-1]

    def scaled_outputs(self, y: Float[np.ndarray, "rows outputs"]) -> np.ndarray:
        """Outputs as the model reads them."""
        return (self.y_scaling.apply(y) if self.y_scaling else y).astype(np.float32)

    def to_json(self) -> dict[str, Any]:
        return {
            name: np.array(value).tolist() if isinstance(value, Scaling) else value
            for name, value in vars(self).items()
            if name != "seen" and (name not in ("raw_likelihood", "profile") or value)
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Spec":
        fields = {**stored, "x_shape": tuple(stored["x_shape"])}
        for name in ("x_scaling", "y_scaling"):
            fields[name] = stored[name] and Scaling(*np.array(stored[name]))
        return cls(**fields)


class Rows(NamedTuple):
    """The rows of a finite data set."""

    x: Shaped[np.ndarray, "rows ..."]
    y: Float[np.ndarray, "rows outputs"]  # In the user's units, or NaN. Classes have none.
    group: Int[np.ndarray, " rows"]  # The task in regression, and otherwise the class.
    split: Int[np.ndarray, " rows"]

    def take(self, index: np.ndarray) -> "Rows":
        return Rows(*(part[index] for part in self))

    def training(self) -> "Rows":
        """The training split, or every row if there is none."""
        return self.take(self.split == TRAIN) if TRAIN in self.split else self

    def in_order(self, feature: int | None) -> "Rows":
        """Sorted by group, and then by any `feature`."""
        keys = [self.group] if feature is None else [self.x[:, feature], self.group]
        return self.take(np.lexsort(keys))


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Data that has been read and split. Episodes are in standardised units."""

    spec: Spec
    # What `sampler` calls. It is passed the spec, which changes if the model's likelihood asks.
    make_sampler: Callable[[Spec, str, DataConfig], Sampler | HostSampler]
    # Changes when the data does.
    fingerprint: str
    # What was read and what was left out, a line each.
    summary: tuple[str, ...] = ()
    # With inputs as the model reads them. Generated tasks have no rows.
    rows: Rows | None = None
    memory: Memory = Memory({})

    def sampler(self, split: str, sizes: DataConfig) -> Sampler | HostSampler:
        """Draws episodes of these sizes from a split."""
        return self.make_sampler(self.spec, split, sizes)

    def check_outputs(self, likelihood: type[Distribution], split: str, sizes: DataConfig) -> None:
        """Refuses what `likelihood` cannot give: in any row, or in a sample of generated tasks."""
        if likelihood.supports is Distribution.supports:
            return
        if self.rows is not None:
            y, gaps = self.rows.y, np.isnan(self.rows.y)
        else:
            unscaled = dataclasses.replace(self.spec, y_scaling=None)
            drawn = first_episodes(self.make_sampler(unscaled, split, sizes), PROBE)
            y = np.concatenate(
                [drawn.y_context[drawn.context_mask], drawn.y_target[drawn.target_mask]]
            )
            gaps = np.zeros(y.shape, bool)
        if len(wrong := np.argwhere(~(likelihood.supports(y) | gaps))):
            (row, output), columns = wrong[0], self.spec.format.get("outputs")
            where = f"column {columns[output]['name']!r}" if columns else f"output {output}"
            raise MetaFunError(
                f"{sizes.data}: {where} holds {y[row, output]!s}, which the {likelihood.__name__} "
                "likelihood does not support; correct it, or train with another --loss"
            )
        if not (likelihood.supports(self.spec.scaled_outputs(y)) | gaps).all():
            raise MetaFunError(
                f"{likelihood.__name__} does not support standardised outputs; give the class "
                "may_standardize = False"
            )


def fingerprint(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]
