"""The shape annotations are checked at run time, by shape_checks.py."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jaxtyping import TypeCheckError

from metafun_jax.core import se_kernel
from metafun_jax.layers.backbones import Conv4


@pytest.mark.parametrize("ones", [np.ones, jnp.ones])
def test_an_axis_that_would_broadcast_in_silence_is_caught(ones):
    assert se_kernel(ones((3, 2)), ones((5, 2))).shape == (3, 5)
    with pytest.raises(TypeCheckError, match="keys"):
        se_kernel(ones((3, 2)), ones((5, 1)))


def test_a_wrong_result_is_caught_while_tracing(monkeypatch):
    monkeypatch.setattr("metafun_jax.core.pooling.squared_distances", lambda q, k, _: k @ q.T)
    with pytest.raises(TypeCheckError, match="return value"):
        jax.eval_shape(se_kernel, np.ones((3, 2)), np.ones((5, 2)))


def test_a_layers_method_is_checked():
    layer = nnx.eval_shape(lambda: Conv4((16, 16, 1), rngs=nnx.Rngs(0)))
    with pytest.raises(TypeCheckError, match="images"):
        layer(np.zeros((16, 16, 1)))
