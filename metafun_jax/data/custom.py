"""Episodes from the user's own function, written in JAX or in NumPy."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from metafun_jax.config import DataConfig, Task
from metafun_jax.core.episode import Episode
from metafun_jax.core.scaling import Scaling
from metafun_jax.data.arrays import refuse_mask
from metafun_jax.data.dataset import PROBE, Dataset, Spec, fingerprint
from metafun_jax.data.samplers import FunctionSampler, HostSampler, Sampler, first_episodes
from metafun_jax.errors import MetaFunError


@dataclasses.dataclass(frozen=True)
class numpy_episodes:
    """Marks `function(rng, split) -> Episode` as NumPy code, to be run on the host.

    Args:
      function: takes a `numpy.random.Generator` and "train", "val" or "test", and returns one
        episode. Episodes may differ in size.

    Returns:
      An `episode_fn` for `train`, `evaluate` and the studies.

    >>> @numpy_episodes
    ... def lines(rng, split):
    ...     x = rng.normal(size=(20, 1))
    ...     y = rng.normal() * x
    ...     return Episode(x[:5], y[:5], x[5:], y[5:])
    """

    function: Callable[[np.random.Generator, str], Episode]


EpisodeFunction = Callable[[PRNGKeyArray, str], Episode] | numpy_episodes


def load(config: DataConfig, spec: Spec | None, function: EpisodeFunction) -> Dataset:
    def sampler(spec: Spec, split: str, sizes: DataConfig) -> Sampler | HostSampler:
        def ready(episode: Episode, xp: Any) -> Episode:
            return _complete(episode, spec.task, xp).scaled(spec.x_scaling, spec.y_scaling)

        if not isinstance(function, numpy_episodes):
            return FunctionSampler(lambda key: ready(function(key, split), jnp))

        def batch(keys: PRNGKeyArray) -> Episode:
            generators = map(np.random.default_rng, np.asarray(jax.random.key_data(keys)))
            return _stack([ready(function.function(rng, split), np) for rng in generators])

        return HostSampler(batch)

    try:
        probe = first_episodes(sampler(Spec(config.task, ()), "train", config), PROBE)
    except jax.errors.JAXTypeError as error:
        raise MetaFunError(
            "episode_fn cannot be compiled; wrap NumPy code in metafun_jax.numpy_episodes"
        ) from error
    if all((leaf == leaf[:1]).all() for leaf in jax.tree.leaves(probe)):
        raise MetaFunError(
            "episode_fn gives the same episode every time; draw from the key that it is passed, "
            "or wrap NumPy code in metafun_jax.numpy_episodes"
        )
    # Only shapes go into the fingerprint, as values round differently on each kind of device.
    form = np.array([*probe.x_context.shape[2:], *probe.y_context.shape[2:]])
    spec = spec or _spec(probe, config)
    return Dataset(spec, sampler, fingerprint(form), ("episodes from episode_fn",))


def _spec(probe: Episode, config: DataConfig) -> Spec:
    shape = probe.x_context.shape[2:]
    if config.task == "classification":
        return Spec(config.task, shape)
    x, y = (np.asarray(values[probe.target_mask]) for values in (probe.x_target, probe.y_target))
    if not config.standardize:
        return Spec(config.task, shape, y.shape[-1])
    x_scaling = Scaling.fit(x) if len(shape) == 1 else None
    return Spec(config.task, shape, y.shape[-1], x_scaling, Scaling.fit(y))


def _complete(episode: Episode, task: Task, xp: Any) -> Episode:
    """Checks one episode's shapes, fills in its missing masks, and gives each array its type."""
    if not isinstance(episode, Episode):
        raise MetaFunError("episode_fn must return a metafun_jax.Episode")
    y_ndim, y_form = (2, "(points, outputs)") if task == "regression" else (1, "(points,)")
    for name in ("context", "target"):
        fields = f"x_{name}", f"y_{name}", f"{name}_mask"
        x, y, mask = (getattr(episode, field) for field in fields)
        refuse_mask([x, y], f"the {name} of episode_fn")
        if x.ndim < 2 or y.ndim != y_ndim or len(x) != len(y):
            raise MetaFunError(
                f"episode_fn gave x_{name} {x.shape} and y_{name} {y.shape}; for {task} they "
                f"are (points, inputs) and {y_form}"
            )
        mask = xp.ones(len(x), bool) if mask is None else xp.asarray(mask, bool)
        if mask.shape != (len(x),):
            raise MetaFunError(
                f"episode_fn gave {name}_mask {mask.shape}, not (points,), here ({len(x)},); in "
                "training, a mask keeps or drops whole points"
            )
        y = y.astype(float)
        if task == "classification":  # A label that is not whole becomes -1, which has no class.
            y = xp.where(y == xp.trunc(y), y, -1).astype(int)
        episode = episode._replace(**dict(zip(fields, (x, y, mask), strict=True)))
    if task == "classification" and episode.class_mask is None:
        raise MetaFunError("episode_fn must give a class_mask, such as np.ones(ways, bool)")
    return episode


def _stack(episodes: list[Episode]) -> Episode:
    """A batch. Sizes are padded to a power of two, so few shapes need compiling."""

    def stack(*leaves: np.ndarray) -> np.ndarray:
        first = np.asarray(leaves[0])
        dtype = jax.dtypes.canonicalize_dtype(first.dtype)
        if not first.ndim:
            return np.array(leaves, dtype)
        size = 1 << max(max(map(len, leaves)) - 1, 0).bit_length()
        batch = np.zeros((len(leaves), size, *first.shape[1:]), dtype)
        for row, leaf in zip(batch, leaves, strict=True):
            row[: len(leaf)] = leaf
        return batch

    return jax.tree.map(stack, *episodes)
