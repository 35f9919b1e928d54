"""What our modules need of Flax beyond `nnx.Module`."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from flax import nnx
from jax.typing import DTypeLike


def set_dtypes(module: nnx.Module, dtype: DTypeLike | None, param_dtype: DTypeLike | None) -> None:
    """Gives every dense layer inside `module` a `dtype`, and every parameter a `param_dtype`."""
    for _, node in nnx.iter_graph(module):
        if dtype is not None and isinstance(node, nnx.Linear):
            node.dtype = dtype
        if param_dtype is not None and isinstance(node, nnx.Param):
            node.set_value(node[...].astype(param_dtype))


class Dial(nnx.Variable):
    """A number that training leaves alone, and that validation may set to one of its `others`."""


class Composite(nnx.Module):
    """A module whose methods take and return more than arrays.

    `nnx.tabulate` would compile each public method, and fail. It looks only for plain functions,
    so the methods are wrapped, and it is left with `__call__`.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, member in list(vars(cls).items()):
            if inspect.isfunction(member) and not name.startswith("_"):
                setattr(cls, name, _Method(member))


class _Method(functools.partial):
    """A method that `inspect.isfunction` does not recognise."""

    def __init__(self, function: Callable):
        functools.update_wrapper(self, function)

    def __get__(self, instance: object, owner: type | None = None, /) -> Any:
        return self if instance is None else types.MethodType(self.func, instance)
