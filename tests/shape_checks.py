"""Checks the annotations of array shapes at run time. Mypy checks the other annotations."""

import jaxtyping
import numpy as np
from beartype import beartype

FOLDERS = ["metafun_jax.core", "metafun_jax.layers", "metafun_jax.models"]


def install():
    """Wraps every function in the folders. Call it before they are imported."""
    jaxtyping.Array |= np.ndarray  # JAX takes a NumPy array wherever it takes one of its own.
    jaxtyping.install_import_hook(FOLDERS, f"{__name__}.checked")


def checked(function):
    if function.__name__ == "__init__":
        return function  # JAX builds pytrees around leaves of any kind, such as shapes and axes.
    hints = function.__annotations__.items()
    function.__annotations__ = {name: hint for name, hint in hints if "jaxtyping" in repr(hint)}
    return beartype(function)


def switch(on):
    jaxtyping.config.update("jaxtyping_disable", not on)
