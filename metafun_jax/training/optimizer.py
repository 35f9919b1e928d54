"""The optimiser and its learning-rate schedule."""

import jax
import optax

from metafun_jax.config import TrainingConfig

_WARMUP = 0.05  # Of a cycle.


def schedule(config: TrainingConfig, cycle_start: int = 0) -> optax.Schedule:
    """One cycle from `cycle_start` to the last step, so an extended run learns again."""
    if config.schedule == "constant":
        return optax.constant_schedule(config.learning_rate)
    length = max(config.steps - cycle_start, 1)
    warmup = int(_WARMUP * length)
    cycle = optax.warmup_cosine_decay_schedule(
        config.learning_rate / (warmup + 1), config.learning_rate, warmup, length
    )
    return lambda step: cycle(step - cycle_start)


def make_optimizer(config: TrainingConfig, cycle_start: int = 0) -> optax.GradientTransformation:
    rate = schedule(config, cycle_start)
    if config.optimizer == "muon":
        optimizer = optax.contrib.muon(rate, weight_decay=config.weight_decay)
    else:
        optimizer = optax.adamw(
            rate,
            weight_decay=config.weight_decay,
            mask=lambda params: jax.tree.map(lambda param: param.ndim > 1, params),
        )
    if config.clip_norm:
        return optax.chain(optax.clip_by_global_norm(config.clip_norm), optimizer)
    return optimizer
