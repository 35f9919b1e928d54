"""The MetaFun regressor."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from metafun_jax.config.metafun import RegressorConfig
from metafun_jax.core import Context, Distribution
from metafun_jax.core.context import real_padding, zero_padding
from metafun_jax.core.episode import Episode
from metafun_jax.core.likelihoods import LIKELIHOODS
from metafun_jax.core.precision import at_least_float32
from metafun_jax.errors import MetaFunError
from metafun_jax.layers import decoders, updates
from metafun_jax.layers.decoders import Decoder
from metafun_jax.layers.encoder import Memory
from metafun_jax.layers.mlp import MLP, own_key, split_key
from metafun_jax.layers.module import set_dtypes
from metafun_jax.layers.multiscale import RotaryPooling
from metafun_jax.layers.pooling import Pooling
from metafun_jax.layers.process import Process
from metafun_jax.layers.representation import Representation
from metafun_jax.layers.residual import ResidualNetwork
from metafun_jax.layers.start import Guess, ProcessStart, Started
from metafun_jax.layers.updates import Update
from metafun_jax.models.metafun import MetaFun, make_encoder, make_pooling
from metafun_jax.models.objective import Objective
from metafun_jax.models.process import process_losses


class RegressorMemory(NamedTuple):
    encoder: Memory
    started: Started | None


class MetaFunRegressor(MetaFun):
    """MetaFun for regression. It predicts a `Distribution`, by default a `Gaussian`.

    Args:
      x_dim: the number of inputs.
      y_dim: the number of outputs.
      config: the sizes and the choice of parts. The next four arguments take the place of its own.
      update: `(r, local) -> u`.
      pooling: a `Pooling`.
      decoder: `(representation, key) -> raw`, with `likelihood.num_raw * y_dim` columns.
      likelihood: a subclass of `Distribution`.
      dtype: the type that dense layers compute in. Pooling and predictions stay in float32.
      param_dtype: the type of the parameters, if not float32.
      rngs: draws the starting weights.

    >>> model = MetaFunRegressor(x_dim=2, y_dim=1, rngs=nnx.Rngs(0))
    >>> model(jnp.ones((8, 5, 2)), jnp.ones((8, 5, 1)), jnp.ones((8, 7, 2))).mean.shape
    (8, 7, 1)
    """

    config: RegressorConfig
    likelihood: type[Distribution]
    output_width: int

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        config: RegressorConfig = RegressorConfig(),
        *,
        update: Update | None = None,
        pooling: Pooling | None = None,
        decoder: Decoder | None = None,
        likelihood: type[Distribution] | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ):
        self.config, self.num_iters, self.remat = config, config.num_iters, config.remat
        self.input_width, self.output_width = x_dim, y_dim
        self.objective = Objective(config.anytime, config.warm_starts, config.context_loss)
        hidden = [config.hidden_dim] * config.num_layers
        self.likelihood = likelihood or LIKELIHOODS[config.loss]
        raw_dim = self.likelihood.num_raw * y_dim
        widths = [*hidden[1:], raw_dim]
        repr_dim = raw_dim if config.decoder == "none" else config.repr_dim
        heads = 1 if config.decoder == "none" else config.heads
        pooling = pooling or make_pooling(
            config,
            x_dim,
            config.hidden_dim,
            lambda: RotaryPooling(x_dim, repr_dim, heads, rngs=rngs),
            rngs,
        )
        density_dim = pooling.density_dim
        in_dim = x_dim + density_dim

        def network(side_dim: int, out_dim: int) -> ResidualNetwork:
            return ResidualNetwork(
                repr_dim, x_dim, side_dim, hidden, out_dim, config.input_decay, rngs=rngs
            )

        make_update: dict[str, Callable[[], Update]] = {
            "residual": lambda: updates.ResidualUpdate(network(y_dim + density_dim, repr_dim)),
            "neural": lambda: updates.RegressionUpdate(
                MLP(repr_dim + y_dim + in_dim, [*hidden, repr_dim], rngs=rngs)
            ),
            "gradient": lambda: updates.GradientUpdate(repr_dim),
        }
        make_decoder: dict[str, Callable[[], Decoder]] = {
            "residual": lambda: decoders.ResidualDecoder(network(density_dim, raw_dim)),
            "conditioned": lambda: decoders.ConditionedDecoder(in_dim, repr_dim, widths, rngs=rngs),
            "hypernetwork": lambda: decoders.HypernetworkDecoder(
                x_dim, repr_dim, hidden, widths, rngs=rngs
            ),
            "none": decoders.IdentityDecoder,
        }
        update = update or make_update[config.update]()
        self.encoder = make_encoder(
            config, x_dim, repr_dim, 0.0, update, pooling, rngs, config.damping
        )
        self.decoder = decoder or make_decoder[config.decoder]()
        self.reads_gaps = config.start == "process" and self.likelihood.may_standardize
        process = None
        if self.reads_gaps:
            process = Process(x_dim, y_dim, config.min_std, config.linear_trend, rngs=rngs)
        self.start = ProcessStart(process, y_dim, repr_dim, rngs=rngs) if process else None
        has_slopes = config.linear_trend and not process
        self.slopes = nnx.Param(jnp.zeros((x_dim, y_dim))) if has_slopes else None
        self.prior = decoders.PriorHead(x_dim, raw_dim) if config.learn_prior else None
        set_dtypes(self, dtype, param_dtype)

    @property
    def process(self) -> Process | None:
        return self.start.process if self.start else None

    def prepare(
        self, context: Context, key: PRNGKeyArray | None
    ) -> tuple[RegressorMemory, Callable]:
        if self.start:
            started, guess, y = self.start.at_context(context, own_key(key))
        else:
            started, guess = None, self._trend(context.x)
            y = zero_padding(self.likelihood.link(context.y) - guess.mean, context.mask)
        known = context.mask[:, None] & ~jnp.isnan(context.y)
        memory, iterate = self.encoder.prepare(
            context._replace(x=guess.x, y=y),
            key,
            decode=lambda r: self._decode(r, Guess(guess.x, 0.0), None),
            losses=lambda r: self._decode(r, guess, None).loss(
                real_padding(context.y, known), known
            ),
            start=guess.r,
        )
        return RegressorMemory(memory, started), iterate

    def predict_task(
        self, memory: RegressorMemory, adapted: Array, x: Array, key: PRNGKeyArray | None
    ) -> Distribution:
        encoder_key, decoder_key = split_key(key, 2)
        started = memory.started
        guess = self.start.at_targets(started, x) if self.start and started else self._trend(x)
        r = self.encoder.representation(memory.encoder, adapted, guess.x, encoder_key, guess.r)
        prior = self.prior(x, memory.encoder.mask) if self.prior else 0.0
        return self._decode(r, guess, decoder_key, prior)

    def losses(self, episodes: Episode, key: PRNGKeyArray | None) -> Float[Array, "*batch"]:
        if not self.start:
            return super().losses(episodes, key)
        # The process learns from its own loss alone. Trained for the network, it overfits.
        own = process_losses(self.start.process, episodes)
        return own + MetaFun.losses(self.with_frozen_process(), episodes, key)

    def with_frozen_process(self) -> Self:
        """The same model, but no gradient reaches the weights of its process."""

        def frozen(part: Any) -> Any:
            return jax.lax.stop_gradient(part) if isinstance(part, Process) else part

        return jax.tree.map(frozen, self, is_leaf=lambda part: isinstance(part, Process))

    def _trend(self, x: Float[Array, "points inputs"]) -> Guess:
        """The linear trend that all tasks share. The encoder adapts to what it leaves."""
        slopes = self.slopes
        return Guess(x, 0.0 if slopes is None else jnp.dot(x, slopes[...], precision="highest"))

    def _decode(
        self, r: Representation, guess: Guess, key: PRNGKeyArray | None, prior: Array | float = 0.0
    ) -> Distribution:
        raw, outputs = at_least_float32(self.decoder(r, key)), self.output_width
        if raw.shape[1:] != (wanted := self.likelihood.num_raw * outputs,):
            raise MetaFunError(f"the decoder gave {raw.shape}, and not (points, {wanted})")
        raw += prior
        if self.start and guess.df is not None:
            raw = self.likelihood.standard_raw(guess.df) + self.start.correction[...] * raw
            standard = self.likelihood.from_raw(raw, self.config.min_std)
            return standard.rescaled(guess.mean, guess.scale)
        raw = jnp.concatenate([raw[:, :outputs] + guess.mean, raw[:, outputs:]], -1)
        return self.likelihood.from_raw(raw, self.config.min_std)
