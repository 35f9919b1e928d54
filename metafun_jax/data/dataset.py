"""What every source of data gives the trainer."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from metafun_jax.config import DataConfig, Task
from metafun_jax.core import Prediction
from metafun_jax.core.episode import Episode
from metafun_jax.core.scaling import Scaling
from metafun_jax.data.samplers import HostSampler, Sampler
from metafun_jax.data.splits import Memory, Seen


@dataclasses.dataclass(frozen=True)
class Spec:
    """The form of a model's inputs and outputs, and its preprocessing. A run stores it."""

    task: Task
    x_shape: tuple[int, ...]
    y_dim: int = 0  # Outputs, in regression.
    x_scaling: Scaling | None = None
    y_scaling: Scaling | None = None
    # How users' inputs become arrays: a "kind" of `sources.FORMATS`, and the JSON that it needs.
    format: Mapping[str, Any] = dataclasses.field(default_factory=lambda: {"kind": "arrays"})
    # What the model has met, for splitting other data. It can be large, so it is stored apart.
    seen: Seen = dataclasses.field(default_factory=dict, repr=False)

    @property
    def shared_classes(self) -> Mapping[str, float] | None:
        """At natural frequencies: the classes that all tasks share, each with its share."""
        return self.format.get("classes")

    @property
    def x_dim(self) -> int:
        return self.x_shape[-1]

    def to_json(self) -> dict[str, Any]:
        return {
            name: np.array(value).tolist() if isinstance(value, Scaling) else value
            for name, value in vars(self).items()
            if name != "seen"
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Spec":
        x, y = (
            stored[name] and Scaling(*np.array(stored[name])) for name in ("x_scaling", "y_scaling")
        )
        return cls(
            stored["task"], tuple(stored["x_shape"]), stored["y_dim"], x, y, stored["format"]
        )


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Data that has been read and split. Episodes are in standardised units."""

    spec: Spec
    # From a split's name and the episode sizes to its sampler.
    sampler: Callable[[str, DataConfig], Sampler | HostSampler]
    # Changes when the data does.
    fingerprint: str
    # Simple rules that evaluation scores on the same episodes. Each takes one episode.
    baselines: Mapping[str, Callable[[Episode], Prediction]] = dataclasses.field(
        default_factory=dict
    )
    # What was read and what was left out, a line each.
    summary: tuple[str, ...] = ()
    # Gives the training split's features and class numbers, for `Model.fit_statistics`.
    training_rows: Callable[[], tuple[np.ndarray, np.ndarray]] | None = None
    memory: Memory = Memory({})


def fingerprint(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]
