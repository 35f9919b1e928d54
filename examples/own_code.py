"""A new update rule and a new family of tasks, on the package's trainer.

python examples/own_code.py runs/lines
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import metafun_jax
from metafun_jax import Episode, MetaFunRegressor
from metafun_jax.layers import MLP


class ErrorDrivenUpdate(nnx.Module):
    """u is an MLP of the current prediction's error, and of nothing else."""

    def __init__(self, y_dim, repr_dim, rngs):
        self.mlp = MLP(y_dim, [32, repr_dim], activation=jax.nn.silu, rngs=rngs)

    def __call__(self, r, local):
        return self.mlp(local.decode(r).mean - local.context.y)


def model_factory(config, spec, rngs):
    update = ErrorDrivenUpdate(spec.y_dim, config.repr_dim, rngs)
    return MetaFunRegressor(spec.x_dim, spec.y_dim, config, update=update, rngs=rngs)


def jax_lines(key, split):
    """Random lines. This runs inside the compiled step, so its sizes are fixed."""
    x_key, line_key = jax.random.split(key)
    x = jax.random.uniform(x_key, (16, 1), minval=-1)
    y = jnp.polyval(jax.random.normal(line_key, (2,)), x)
    return Episode(x[:8], y[:8], x[8:], y[8:])


@metafun_jax.numpy_episodes
def numpy_lines(rng, split):
    """The same in NumPy. This runs on the host, and sizes may vary."""
    shots = rng.integers(5, 9)
    x = rng.uniform(-1, 1, (shots + 8, 1))
    y = np.polyval(rng.normal(size=2), x)
    return Episode(x[:shots], y[:shots], x[shots:], y[shots:])


def main(workdir, episode_fn=jax_lines, steps=300):
    own = {"model_factory": model_factory, "episode_fn": episode_fn}
    config = metafun_jax.configure(
        workdir=workdir, data="custom:regression", steps=steps, num_iters=3
    )
    metafun_jax.train(config, **own)
    scores = metafun_jax.evaluate(workdir, episodes=200, **own)

    predictor = metafun_jax.load(workdir, model_factory=model_factory)
    x = np.linspace(-1, 1, 8)[:, None]
    return scores["mse"], predictor.predict(x, 1 - x, [[0.5]]).mean.item()


if __name__ == "__main__":
    print("test MSE, and the line 1 - x at 0.5:", main(sys.argv[1]))
