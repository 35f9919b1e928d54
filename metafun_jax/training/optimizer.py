"""The optimiser and its learning-rate schedule."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from metafun_jax.config import TrainingConfig
from metafun_jax.models.structure import Variables, name_of, own_decays
from metafun_jax.training.muon import scale_by_muon

_WARMUP = {"cosine": 0.05, "linear": 0.03}  # Shares of a cycle.
_LINEAR_DECAY = 0.8
_MUON_SPEED = 5.0  # Its updates are orthogonal matrices, with smaller entries than Adam's.
_MUON_MIN_SIDE = 16


def schedule(config: TrainingConfig, cycle_start: int = 0) -> optax.Schedule:
    """One cycle from `cycle_start` to the last step, so an extended run learns again."""
    peak, length = config.learning_rate, max(config.steps - cycle_start, 1)
    if config.schedule == "constant":
        return optax.constant_schedule(peak)
    warmup = int(_WARMUP[config.schedule] * length)
    if config.schedule == "cosine":
        decay = optax.cosine_decay_schedule(peak, length - warmup)
    else:
        hold = int((1 - _LINEAR_DECAY) * length) - warmup
        decay = optax.linear_schedule(peak, 0.0, length - warmup - hold, hold)
    cycle = optax.join_schedules(
        [optax.linear_schedule(peak / (warmup + 1), peak, warmup), decay], [warmup]
    )
    return lambda step: cycle(step - cycle_start)


def make_optimizer(
    config: TrainingConfig, decays: Mapping[str, float], cycle_start: int = 0
) -> optax.GradientTransformation:
    """`decays` is the weight decay that single parameters ask for, on top of the config's."""

    def clip(updates: Variables, _: Variables) -> Variables:
        return optax.tree.scale(jnp.minimum(config.clip_norm / global_norm(updates), 1), updates)

    return optax.chain(
        optax.stateless(clip) if config.clip_norm else optax.identity(),
        _muon() if config.optimizer == "muon" else optax.scale_by_adam(),
        _add_decay(decays, config.weight_decay),
        optax.scale_by_learning_rate(schedule(config, cycle_start)),
    )


def add_input_decay(model: nnx.Module) -> optax.GradientTransformation:
    """The `input_decay` of any regressor inside `model`, for an optax loop of your own.

    Like `optax.add_decayed_weights`, it goes before the scaling by the learning rate.

    Args:
      model: the NNX module whose parameters the optimiser is given.
    """
    return _add_decay(own_decays(model), 0.0)


def _add_decay(own: Mapping[str, float], of_matrices: float) -> optax.GradientTransformation:
    def decayed(path: jax.tree_util.KeyPath, update: Array, param: Array) -> Array:
        rate = own.get(name_of(path), 0) + of_matrices * (param.ndim > 1)
        return update + rate * param if rate else update

    return optax.stateless(lambda updates, params: jax.tree.map_with_path(decayed, updates, params))


def global_norm(arrays: Variables) -> Float[Array, ""]:
    """On an accelerator it is one sum, as a sum for each array would be a launch for each."""
    return jax.lax.platform_dependent(
        arrays, cpu=optax.tree.norm, default=lambda tree: jnp.linalg.norm(ravel_pytree(tree)[0])
    )


def _muon() -> optax.GradientTransformation:
    def groups(params: Variables) -> dict[str, str]:
        return {
            name: "muon"
            if name.endswith("kernel") and param.ndim == 2 and min(param.shape) >= _MUON_MIN_SIDE
            else "adam"
            for name, param in params.items()
        }

    return optax.partition(
        {
            "muon": optax.chain(scale_by_muon(), optax.scale(_MUON_SPEED)),
            "adam": optax.scale_by_adam(b2=0.99),
        },
        groups,
    )
