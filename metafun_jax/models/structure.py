"""A model as a structure and a flat dictionary of arrays, which is cheap to pass to `jax.jit`."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, ArrayLike

from metafun_jax.models.base import Model

Variables = dict[str, Array]


class Structure:
    """All of a model but its arrays. Call it with weights to get the model."""

    def __init__(self, model: Model):
        self._change: Callable[[Model], Model] = lambda model: model
        self._graph, state = nnx.split(model)
        self._tree = jax.tree.structure(state)
        self.shapes = {
            name: jax.ShapeDtypeStruct(array.shape, array.dtype)
            for name, array in weights_of(model).items()
        }
        self.trainable = tuple(_named(nnx.state(model, nnx.Param)))
        self.decays = own_decays(model)
        self.dials = _metadata(model, "others")

    def __call__(self, weights: Mapping[str, ArrayLike | jax.ShapeDtypeStruct]) -> Model:
        state = jax.tree.unflatten(self._tree, [weights[name] for name in self.shapes])
        return self._change(nnx.merge(self._graph, state))

    def changed(self, change: Callable[[Model], Model]) -> "Structure":
        """The structure that takes the same weights, and gives `change(model)`."""
        other = copy.copy(self)
        other._change = change
        return other


def weights_of(model: Model) -> Variables:
    return _named(nnx.state(model))


def own_decays(model: nnx.Module) -> dict[str, float]:
    """The weight decay that single parameters ask for, as in nnx.Param(value, decay=rate)."""
    return _metadata(model, "decay")


def _metadata(model: nnx.Module, key: str) -> dict[str, Any]:
    return {
        ".".join(map(str, path)): value
        for path, variable in nnx.to_flat_state(nnx.state(model))
        if (value := variable.get_metadata().get(key))
    }


def name_of(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def _named(state: nnx.State) -> Variables:
    return {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}
