"""Muon, with all the matrices of one shape orthogonalised together.

It takes the steps of `optax.contrib.scale_by_muon` and keeps the same state. That runs a loop for
each matrix, which on a GPU makes more launches than the model's whole forward pass.
"""

import collections

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree

_MOMENTUM = 0.95
_NEWTON_SCHULZ_STEPS = 5


def scale_by_muon() -> optax.GradientTransformation:
    """Each matrix moves along the orthogonal matrix nearest to its Nesterov momentum."""

    def update(gradients: PyTree, state: optax.contrib.MuonState, params: PyTree = None) -> tuple:
        count = optax.safe_increment(state.count)
        momentum = optax.tree.update_moment(gradients, state.mu, _MOMENTUM, 1)
        ahead = optax.tree.update_moment(
            optax.tree.bias_correction(gradients, _MOMENTUM, count),
            optax.tree.bias_correction(momentum, _MOMENTUM, count + 1),
            _MOMENTUM,
            1,
        )
        matrices, structure = jax.tree.flatten(ahead)
        places = collections.defaultdict(list)
        for place, matrix in enumerate(matrices):
            places[matrix.shape].append(place)
        for alike in places.values():
            stack = _orthogonalise(jnp.stack([matrices[place] for place in alike]), state.ns_coeffs)
            for place, matrix in zip(alike, stack, strict=True):
                matrices[place] = matrix
        return jax.tree.unflatten(structure, matrices), state._replace(count=count, mu=momentum)

    return optax.GradientTransformation(optax.contrib.scale_by_muon().init, update)


def _orthogonalise(
    x: Float[Array, "matrices rows columns"], coefficients: Float[Array, "3"]
) -> Float[Array, "matrices rows columns"]:
    """Each step applies a polynomial that draws every singular value towards 1."""
    if x.shape[1] > x.shape[2]:  # The Gram matrix of the shorter side is the cheaper one.
        return _orthogonalise(x.mT, coefficients).mT
    a, b, c = coefficients
    x /= jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-8
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = (a * jnp.eye(x.shape[1])[None] + b * gram + c * (gram @ gram)) @ x
    return x
