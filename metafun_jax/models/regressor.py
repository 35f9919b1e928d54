"""The MetaFun regressor."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from metafun_jax.config.metafun import RegressorConfig
from metafun_jax.core import Context, Distribution
from metafun_jax.core.episode import Episode
from metafun_jax.core.likelihoods import LIKELIHOODS
from metafun_jax.layers import decoders, updates
from metafun_jax.layers.mlp import MLP, split_key
from metafun_jax.layers.multiscale import RotaryPooling
from metafun_jax.layers.pooling import Pooling
from metafun_jax.layers.representation import Representation
from metafun_jax.layers.residual import ResidualNetwork
from metafun_jax.layers.updates import Update
from metafun_jax.models.base import split_loss_key
from metafun_jax.models.metafun import MetaFun, make_encoder, make_pooling


class MetaFunRegressor(MetaFun):
    """MetaFun for regression. It predicts a `Gaussian`.

    `update` and `pooling` replace the parts that `config` names with your own.

    >>> model = MetaFunRegressor(x_dim=2, y_dim=1, rngs=nnx.Rngs(0))
    >>> model(jnp.ones((8, 5, 2)), jnp.ones((8, 5, 1)), jnp.ones((8, 7, 2))).mean.shape
    (8, 7, 1)
    """

    config: RegressorConfig

    def __init__(
        self,
        x_dim: int,
        y_dim: int,
        config: RegressorConfig = RegressorConfig(),
        *,
        update: Update | None = None,
        pooling: Pooling | None = None,
        likelihood: type[Distribution] | None = None,
        rngs: nnx.Rngs,
    ):
        self.config, self.num_iters = config, config.num_iters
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
        make_decoder: dict[str, Callable[[], Callable[[Representation], Array]]] = {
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
        self.decoder = make_decoder[config.decoder]()
        self.slopes = nnx.Param(jnp.zeros((x_dim, y_dim))) if config.linear_trend else None

    def trend(self, x: Float[Array, "points inputs"]) -> Float[Array, "points outputs"] | float:
        return 0.0 if self.slopes is None else jnp.dot(x, self.slopes[...], precision="highest")

    def decode(self, representation: Representation) -> Distribution:
        """The prediction of y less the trend."""
        return self.likelihood.from_raw(self.decoder(representation), self.config.min_std)

    def adapt_task(
        self,
        context: Context,
        num_iters: int,
        history: bool,
        key: PRNGKeyArray | None,
        warm_start: Array | None = None,
    ) -> tuple[PyTree, Array]:
        context = context._replace(y=self.likelihood.link(context.y) - self.trend(context.x))
        return self.encoder.adapt_task(
            context, num_iters, history, key, self.decode, warm_start=warm_start
        )

    def predict_task(
        self, memory: PyTree, adapted: Array, x: Array, key: PRNGKeyArray | None
    ) -> Distribution:
        raw = self.decoder(self.encoder.representation(memory, adapted, x, key))
        raw = raw.at[:, : raw.shape[-1] // self.likelihood.num_raw].add(self.trend(x))
        return self.likelihood.from_raw(raw, self.config.min_std)

    def task_loss(self, episode: Episode, key: PRNGKeyArray | None) -> Float[Array, ""]:
        adapt_key, predict_key = split_key(key, 2)
        warm_key, iteration_key = split_key(episode.batch_key, 2)
        memory, adapted = self.adapt_task(
            episode.context,
            self.num_iters,
            self.config.anytime,
            adapt_key,
            None if episode.starts_cold else self._warm_start(warm_key),
        )
        sets = [(episode.x_target, episode.y_target, episode.target_mask)]
        if self.config.context_loss:
            sets.append((episode.x_context, episode.y_context, episode.context_mask))
        # One pass decodes both sets; each point's weight makes the sum of the two means.
        weighted = [(x, y, mask / jnp.maximum(mask.sum(), 1)) for x, y, mask in sets]
        x, y, weights = map(jnp.concatenate, zip(*weighted, strict=True))
        if episode.max_points is not None and episode.max_points < len(x):  # Skip the padding.
            weights, real = jax.lax.top_k(weights, int(episode.max_points))
            x, y = x[real], y[real]

        def loss(total: Array) -> Array:
            return jnp.sum(weights * self.predict_task(memory, total, x, predict_key).loss(y))

        return self.iterations_loss(adapted, loss, iteration_key)

    def starts_warm(self, key: PRNGKeyArray) -> Array | None:
        warm_key, _ = split_key(split_loss_key(key)[1], 2)
        count = self._warm_start(warm_key)
        return None if count is None else count > 0

    def _warm_start(self, key: PRNGKeyArray | None) -> Array | None:
        """Mostly 0; in a `warm_starts` share of the steps, uniform on 1..2T."""
        share = self.config.warm_starts
        if key is None or not share or not self.config.anytime:
            return None
        draw = jax.random.uniform(key) / share
        return jnp.where(draw < 1, 1 + (2 * self.num_iters * draw).astype(int), 0)
