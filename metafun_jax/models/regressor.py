"""The MetaFun regressor."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from metafun_jax.config.metafun import RegressorConfig
from metafun_jax.core import Context, Distribution
from metafun_jax.core.context import real_padding, zero_padding
from metafun_jax.core.likelihoods import LIKELIHOODS
from metafun_jax.core.precision import at_least_float32
from metafun_jax.errors import MetaFunError
from metafun_jax.layers import decoders, updates
from metafun_jax.layers.decoders import Decoder
from metafun_jax.layers.encoder import Memory
from metafun_jax.layers.mlp import MLP, split_key
from metafun_jax.layers.module import set_dtypes
from metafun_jax.layers.multiscale import RotaryPooling
from metafun_jax.layers.pooling import Pooling
from metafun_jax.layers.representation import Representation
from metafun_jax.layers.residual import ResidualNetwork
from metafun_jax.layers.updates import Update
from metafun_jax.models.metafun import MetaFun, make_encoder, make_pooling
from metafun_jax.models.objective import Objective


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
        self.slopes = nnx.Param(jnp.zeros((x_dim, y_dim))) if config.linear_trend else None
        set_dtypes(self, dtype, param_dtype)

    def prepare(self, context: Context, key: PRNGKeyArray | None) -> tuple[Memory, Callable]:
        trend = self._trend(context.x)
        return self.encoder.prepare(
            context._replace(y=zero_padding(self.likelihood.link(context.y) - trend, context.mask)),
            key,
            decode=lambda r: self._decode(r, 0.0, None),
            losses=lambda r: self._decode(r, trend, None).loss(
                real_padding(context.y, context.mask)
            ),
        )

    def predict_task(
        self, memory: Memory, adapted: Array, x: Array, key: PRNGKeyArray | None
    ) -> Distribution:
        encoder_key, decoder_key = split_key(key, 2)
        r = self.encoder.representation(memory, adapted, x, encoder_key)
        return self._decode(r, self._trend(x), decoder_key)

    def _trend(self, x: Float[Array, "points inputs"]) -> Float[Array, "points outputs"] | float:
        """The linear trend that all tasks share. The encoder adapts to what it leaves."""
        return 0.0 if self.slopes is None else jnp.dot(x, self.slopes[...], precision="highest")

    def _decode(
        self, r: Representation, trend: Array | float, key: PRNGKeyArray | None
    ) -> Distribution:
        raw, outputs = at_least_float32(self.decoder(r, key)), self.output_width
        if raw.shape[1:] != (wanted := self.likelihood.num_raw * outputs,):
            raise MetaFunError(f"the decoder gave {raw.shape}, and not (points, {wanted})")
        raw = jnp.concatenate([raw[:, :outputs] + trend, raw[:, outputs:]], -1)
        return self.likelihood.from_raw(raw, self.config.min_std)
