"""MetaFun on a backbone of your own, trained end to end with Flax NNX.

Each class is a ring of its own radius in two of eight inputs; the other six are noise. The
backbone has to discover that, and it learns only through the few-shot classifier on top.
"""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from metafun_jax import MetaFunClassifier

WAYS, X_DIM, FEATURES = 3, 8, 16


class Network(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.backbone = nnx.Sequential(
            nnx.Linear(X_DIM, 64, rngs=rngs), jnp.abs, nnx.Linear(64, FEATURES, rngs=rngs)
        )
        self.head = MetaFunClassifier(FEATURES, rngs=rngs)

    def __call__(self, x_context, y_context, x_target):
        return self.head(self.backbone(x_context), y_context, self.backbone(x_target), ways=WAYS)


def episodes(key, count=16, shots=2, queries=4):
    """x_context, y_context, x_target and y_target, each with a leading axis of `count`."""
    radius_key, key = jax.random.split(key)
    y = jnp.tile(jnp.arange(WAYS), (count, shots + queries))
    radii = jnp.take_along_axis(4 * jax.random.uniform(radius_key, (count, WAYS)), y, 1)
    x = jax.random.normal(key, (*y.shape, X_DIM))
    x = x.at[..., :2].mul(radii[..., None] / jnp.linalg.norm(x[..., :2], axis=-1, keepdims=True))
    cut = WAYS * shots
    return x[:, :cut], y[:, :cut], x[:, cut:], y[:, cut:]


def fit(apply, params, steps):
    """Trains `apply(params, x_context, y_context, x_target)`. Returns accuracy before and after."""
    optimizer = optax.adam(1e-2)

    @jax.jit
    def step(params, state, index):
        *inputs, y = episodes(jax.random.fold_in(jax.random.key(0), index))
        grads = jax.grad(lambda params: apply(params, *inputs).loss(y).mean())(params)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state

    @jax.jit
    def accuracy(params):
        *inputs, y = episodes(jax.random.key(1), count=200)
        return jnp.mean(apply(params, *inputs).labels == y)

    before, state = accuracy(params), optimizer.init(params)
    for index in range(steps):
        params, state = step(params, state, index)
    return float(before), float(accuracy(params))


def main(steps=300):
    # Splitting once and using jax.jit is faster than nnx.jit.
    graph, params, rest = nnx.split(Network(nnx.Rngs(0)), nnx.Param, ...)
    return fit(lambda params, *inputs: nnx.merge(graph, params, rest)(*inputs), params, steps)


if __name__ == "__main__":
    print("accuracy before and after:", main())
