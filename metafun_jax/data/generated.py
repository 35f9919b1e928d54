"""Generated regression tasks: sinusoids, and samples of Gaussian processes."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from metafun_jax.config import DataConfig
from metafun_jax.core import Gaussian
from metafun_jax.core.episode import Episode, Size
from metafun_jax.core.scaling import Scaling
from metafun_jax.data.dataset import Dataset, Spec
from metafun_jax.data.samplers import FunctionSampler, draw_size
from metafun_jax.errors import MetaFunError

GP_NOISE = 0.02
MAX_GP_POINTS = 2_000  # Beyond this, a float32 Cholesky factor is no longer reliable.

# The mean and std of x and y under each family's prior, from E[a^2] = (lo^2 + lo hi + hi^2) / 3.
_MOMENTS = {
    "sinusoid": ((0.0, 10 / math.sqrt(12)), (0.0, math.sqrt(25.51 / 3 / 2))),
    "gp": ((0.0, 4 / math.sqrt(12)), (0.0, math.sqrt(1.11 / 3 + GP_NOISE**2))),
}

_Kernel = Callable[[Array, Array, Array], Array]  # Of |x - x'|, a lengthscale and a period.
_KERNELS: dict[str, _Kernel] = {
    "rbf": lambda d, length, _: jnp.exp(-0.5 * (d / length) ** 2),
    "matern": lambda d, length, _: (1 + (r := math.sqrt(5) * d / length) + r**2 / 3) * jnp.exp(-r),
    "periodic": lambda d, length, period: jnp.exp(
        -2 * (jnp.sin(jnp.pi * d / period) / length) ** 2
    ),
}


def load(config: DataConfig, spec: Spec | None) -> Dataset:
    if spec is None:
        x, y = (Scaling(*np.array(moments)[:, None]) for moments in _MOMENTS[config.source.name])
        spec = Spec("regression", (1,), 1, *((x, y) if config.standardize else ()))
    if (spec.x_shape, spec.y_dim) != ((1,), 1):
        raise MetaFunError(f"{config.data} has one input and one output, unlike the model")
    is_gp = config.source.name == "gp"

    def sampler(spec: Spec, split: str, sizes: DataConfig) -> FunctionSampler:
        if is_gp and _total(sizes) > MAX_GP_POINTS:
            raise MetaFunError(f"a GP task has at most {MAX_GP_POINTS:,} points; lower --shots")
        draw = functools.partial(gp_episode, config.argument) if is_gp else sinusoid_episode

        def sample(key: PRNGKeyArray) -> Episode:
            episode = draw(sizes, key).scaled(spec.x_scaling, spec.y_scaling)
            if split == "train" and sizes.empty_contexts:
                return _sometimes_empty(episode, sizes.empty_contexts, key)
            return episode

        return FunctionSampler(sample)

    return Dataset(spec, sampler, config.data, (f"{config.data}: generated tasks",))


def sinusoid_episode(sizes: DataConfig, key: PRNGKeyArray) -> Episode:
    """y = A sin(x - p), with A ~ U(0.1, 5), p ~ U(0, pi) and x ~ U(-5, 5)."""
    size_key, key = jax.random.split(key)
    uniform = jax.random.uniform(key, (2 + _total(sizes),))
    x = 10 * uniform[2:] - 5
    y = (0.1 + 4.9 * uniform[0]) * jnp.sin(x - jnp.pi * uniform[1])
    return _cut(sizes, size_key, x, y)[0]


def gp_episode(kernel: str, sizes: DataConfig, key: PRNGKeyArray) -> Episode:
    """The protocol of Nguyen and Grover, "Transformer Neural Processes" (2022)."""
    size_key, uniform_key, normal_key = jax.random.split(key, 3)
    count = _total(sizes)
    uniform = jax.random.uniform(uniform_key, (3 + count,))
    length, scale, period = 0.1 + jnp.array([0.5, 0.9, 0.4]) * uniform[:3]
    x = 4 * uniform[3:] - 2
    covariance = scale**2 * _KERNELS[kernel](jnp.abs(x[:, None] - x[None]), length, period)
    factor = jnp.linalg.cholesky(covariance + GP_NOISE**2 * jnp.eye(count))
    normal = jax.random.normal(normal_key, (count,))
    episode, targets = _cut(sizes, size_key, x, jnp.sum(factor * normal[None], -1))

    # The context comes first, so it fixes the first of the normals and says nothing of the rest.
    known = (jnp.arange(count) < episode.context_mask.sum())[None]
    mean = jnp.sum(factor[targets] * normal[None] * known, -1, keepdims=True)
    std = jnp.sqrt(jnp.sum(factor[targets] ** 2 * ~known, -1, keepdims=True))
    return episode._replace(posterior=Gaussian(mean, std))


def _sometimes_empty(episode: Episode, share: float, key: PRNGKeyArray) -> Episode:
    """Hides the context of a `share` of episodes. The posterior, which rests on it, is dropped."""
    kept = jax.random.uniform(jax.random.fold_in(key, 2**31 - 1)) >= share
    return episode._replace(context_mask=episode.context_mask & kept, posterior=None)


def _total(sizes: DataConfig) -> int:
    """The most points that a task can have."""
    most = sizes.shots.high + sizes.queries.high
    return min(most, max(sizes.max_points or most, sizes.shots.high + sizes.queries.low))


def _cut(
    sizes: DataConfig, key: PRNGKeyArray, x: Float[Array, " points"], y: Float[Array, " points"]
) -> tuple[Episode, Array]:
    """The first points as the context and the next as targets, and the targets' indices."""
    shots_key, queries_key = jax.random.split(key)
    shots = draw_size(shots_key, sizes.shots)
    fewest, most = sizes.queries
    room = jnp.clip((sizes.max_points or len(x)) - shots, fewest, most)
    queries = jax.random.randint(queries_key, (), fewest, room + 1) if fewest < most else most
    context = jnp.arange(sizes.shots.high)
    targets = jnp.minimum(shots + jnp.arange(most), len(x) - 1)
    episode = Episode(
        x[: len(context), None],
        y[: len(context), None],
        x[targets, None],
        y[targets, None],
        context < shots,
        jnp.arange(most) < queries,
        max_points=Size(len(x)),
    )
    return episode, targets
