"""A new likelihood is one class. Training, scoring, prediction and export all use it.

python examples/own_likelihood.py runs/laplace
"""

import math
import sys

import jax
import jax.numpy as jnp
import numpy as np

import metafun_jax
from metafun_jax import Distribution, Episode, MetaFunRegressor


class Laplace(Distribution):
    """Laplace distributions. The base class supplies `mean` and `std`, units and sampling."""

    @property
    def scale(self):
        return self.std / math.sqrt(2)

    def log_density(self, y):
        return -jnp.abs(y - self.mean) / self.scale - jnp.log(2 * self.scale)

    def quantile(self, q):
        return self.mean - self.scale * jnp.sign(q - 0.5) * jnp.log(2 * jnp.minimum(q, 1 - q))


def model_factory(config, spec, rngs):
    return MetaFunRegressor(spec.x_dim, spec.y_dim, config, likelihood=Laplace, rngs=rngs)


def noisy_lines(key, split):
    """Random lines around 500, with Laplace noise of scale 5."""
    x_key, line_key, noise_key = jax.random.split(key, 3)
    x = jax.random.uniform(x_key, (16, 1), minval=-1)
    y = 500 + jnp.polyval(50 * jax.random.normal(line_key, (2,)), x)
    y += 5 * jax.random.laplace(noise_key, y.shape)
    return Episode(x[:8], y[:8], x[8:], y[8:])


def main(workdir, steps=300):
    own = {"model_factory": model_factory, "episode_fn": noisy_lines}
    config = metafun_jax.configure(
        workdir=workdir, data="custom:regression", steps=steps, num_iters=2
    )
    metafun_jax.train(config, **own)
    scores = metafun_jax.evaluate(workdir, episodes=200, **own)

    predictor = metafun_jax.load(workdir, model_factory=model_factory)
    x = np.linspace(-1, 1, 8)[:, None]
    prediction = predictor.predict(x, 520 + 40 * x, [[0.5]])
    return scores["log_likelihood"], [prediction.quantile(q).item() for q in (0.05, 0.95)]


if __name__ == "__main__":
    print("test log-likelihood, and a 90% interval for 520 + 40 x at 0.5:", main(sys.argv[1]))
