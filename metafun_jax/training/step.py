"""The compiled training step: sample, differentiate, update."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from metafun_jax.config import TrainingConfig
from metafun_jax.core.cpu import computed_once
from metafun_jax.core.episode import Episode, is_image
from metafun_jax.core.precision import careful_products
from metafun_jax.data import sharding
from metafun_jax.data.feed import Feed, batch_of, episode_keys, episode_shapes
from metafun_jax.data.host import on_host
from metafun_jax.data.samplers import HostSampler, Sampler
from metafun_jax.models.structure import Structure, Variables
from metafun_jax.training.optimizer import global_norm, make_optimizer

_EPISODE_STREAM, _NOISE_STREAM = 1, 2
# For each --compute_dtype. Products that ask for full precision, as distances do, keep it.
_PRECISIONS = {"float32": "float32", "tensorfloat32": "tensorfloat32", "bfloat16": "BF16_BF16_F32"}
GPU_OPTIONS = {
    # Triton cannot tile every product that XLA fuses for it, so cuBLAS takes them all.
    "xla_gpu_enable_triton_gemm": False,
    # Nearly all that follows the all-reduce needs its result. To overlap it only splits the graph.
    "xla_gpu_disable_async_collectives": "ALLREDUCE",
    # Our kernels are too small to fill a GPU, so those that are independent run side by side.
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
}


class TrainState(NamedTuple):
    weights: Variables
    average: Variables  # Of the trained weights, if a moving average is kept.
    optimizer: optax.OptState
    step: Int[Array, ""]
    loss_sum: Float[Array, ""]  # Since the last row of metrics.
    diverged_at: Int[Array, ""]  # The first step with a non-finite loss or gradient, or 0.
    gradient_norm: Float[Array, ""]  # Of the last step, before clipping.

    @property
    def kept(self) -> Variables:
        """The weights to validate and to predict with."""
        return self.weights | self.average


class Input(NamedTuple):
    """For one step: the shortest compiled program that takes it, and an item of the feed."""

    program: jax.stages.Wrapped
    item: Sampler | Episode


class Stepper:
    """Advances a `TrainState`. All randomness is a function of the seed and the step."""

    def __init__(
        self,
        structure: Structure,
        sampler: Sampler | HostSampler,
        config: TrainingConfig,
        cycle_start: int = 0,
    ):
        self.structure, self.config = structure, config
        self.optimizer = make_optimizer(config, structure.decays, cycle_start)
        self.batch_size = sharding.padded_size(config.batch_size)
        self.feed = Feed(sampler, self._episode_keys)
        # Many steps a dispatch are faster. But a GPU waits for the host in each trip of a loop of
        # unknown length, and on a CPU convolutions crawl inside one.
        images = is_image(episode_shapes(sampler).x_context.shape[2:])
        platform = sharding.platform()
        self.fused = not (self.feed.on_host or platform == "gpu" or (images and platform == "cpu"))
        # A GPU runs a warm start at its greatest length, so other steps get a shorter program.
        self._splits_warm_steps = platform == "gpu"
        compiled = functools.partial(
            jax.jit,
            donate_argnums=0,
            out_shardings=sharding.replicated(),
            compiler_options=GPU_OPTIONS if platform == "gpu" else None,
        )
        self.one_step, self.many_steps = compiled(self._step), compiled(self._steps)
        self.cold_step = compiled(functools.partial(self._step, cold=True))

    def start(self, weights: Variables) -> TrainState:
        params = {name: weights[name] for name in self.structure.trainable}
        never, zero = jnp.zeros((), jnp.int32), jnp.zeros(())
        average = params if self.config.average_decay else {}
        return TrainState(weights, average, self.optimizer.init(params), never, zero, never, zero)

    def inputs(self, steps: range) -> Iterator[Input]:
        warm_start = jax.jit(self._warm_start)
        for step, item in zip(steps, self.feed.inputs(steps), strict=True):
            with on_host():
                warm = warm_start(step) if self._splits_warm_steps else None
            yield Input(self.one_step if warm is None or warm else self.cold_step, item)

    def advance(self, state: TrainState, inputs: Iterator[Input], count: int) -> TrainState:
        """Takes `count` steps, on the next of `inputs`. It does not wait for the device."""
        if self.fused:
            steps = jax.device_put(count, sharding.replicated())
            return self.many_steps(state, next(inputs).item, steps)
        for program, item in itertools.islice(inputs, count):
            state = program(state, item)
        return state

    def _key(self, stream: int, step: ArrayLike) -> PRNGKeyArray:
        return jax.random.fold_in(
            jax.random.fold_in(jax.random.key(self.config.seed), stream), step
        )

    def _episode_keys(self, step: ArrayLike) -> PRNGKeyArray:
        return episode_keys(self._key(_EPISODE_STREAM, step), 0, self.batch_size)

    def _warm_start(self, step: ArrayLike) -> Array | None:
        model, key = self.structure(self.structure.shapes), self._key(_NOISE_STREAM, step)
        return model.objective.warm_start(model.num_iters, key) if model.objective else None

    def _steps(self, state: TrainState, item: Sampler, count: Int[Array, ""]) -> TrainState:
        return jax.lax.fori_loop(0, count, lambda _, state: self._step(state, item), state)

    @careful_products()
    def _step(self, state: TrainState, item: Sampler | Episode, cold: bool = False) -> TrainState:
        episodes = batch_of(item, self._episode_keys(state.step))
        real = jnp.arange(self.batch_size) < self.config.batch_size

        def loss_of(params: Variables) -> Array:
            model = self.structure(state.weights | params)
            model.set_attributes(inline_iterations=True, raise_if_not_found=False)
            if cold and model.objective:
                model.set_attributes(objective=dataclasses.replace(model.objective, warm_starts=0))
            return model.loss(episodes, self._key(_NOISE_STREAM, state.step), real)

        params = {name: state.weights[name] for name in self.structure.trainable}
        with jax.default_matmul_precision(_PRECISIONS[self.config.compute_dtype]):
            loss, grads = jax.value_and_grad(loss_of)(params)
        grads = computed_once(grads)
        updates, optimizer = self.optimizer.update(grads, state.optimizer, params)
        step = state.step + 1
        gradient_norm = global_norm(grads)
        finite = jnp.isfinite(loss + gradient_norm)
        params = optax.apply_updates(params, updates)
        # At first a plain mean, so that the random starting weights leave no trace.
        rate = jnp.maximum(1 - self.config.average_decay, 1 / step)
        return TrainState(
            state.weights | params,
            {name: mean + rate * (params[name] - mean) for name, mean in state.average.items()},
            optimizer,
            step,
            state.loss_sum + loss,
            jnp.where(finite | (state.diverged_at > 0), state.diverged_at, step),
            gradient_norm,
        )
