"""A base for modules whose methods take contexts and give operators, not only arrays."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from flax import nnx


class Composite(nnx.Module):
    """Keeps `nnx.tabulate` to `__call__`.

    It compiles every public method that is a plain function, which only arrays can pass through.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, member in list(vars(cls).items()):
            if inspect.isfunction(member) and not name.startswith("_"):
                setattr(cls, name, _Method(member))


class _Method(functools.partial):
    """Behaves as the function does, but is not one."""

    def __init__(self, function: Callable):
        functools.update_wrapper(self, function)

    def __get__(self, instance: object, owner: type | None = None, /) -> Any:
        return self if instance is None else types.MethodType(self.func, instance)
