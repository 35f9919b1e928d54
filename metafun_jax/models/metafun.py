"""The MetaFun regressor and classifier: a functional encoder and a decoder."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from metafun_jax.config.metafun import ClassifierConfig, MetaFunConfig, RegressorConfig
from metafun_jax.core import Categorical, Context, Gaussian, masked_mean
from metafun_jax.core.losses import anytime_loss, l2_penalty, orthogonality_penalty
from metafun_jax.data.episode import Episode
from metafun_jax.errors import MetaFunError
from metafun_jax.layers import decoders, initial, updates
from metafun_jax.layers.encoder import FunctionalEncoder, Representation
from metafun_jax.layers.metric import Metric, unit
from metafun_jax.layers.mlp import MLP, split_key
from metafun_jax.layers.pooling import AttentionPooling, KernelPooling, Pooling, SpherePooling
from metafun_jax.layers.updates import Update
from metafun_jax.models.base import Model


class _MetaFun(Model):
    config: MetaFunConfig
    encoder: FunctionalEncoder

    def _mean_loss(
        self,
        context: Context,
        x: Array,
        loss: Callable[[Any], Float[Array, ""]],
        key: PRNGKeyArray | None,
    ) -> Float[Array, ""]:
        """The `loss` of the prediction at `x`: after the last iteration, or after each."""
        adapt_key, predict_key = split_key(key, 2)
        state = self.adapt(context, history=self.config.anytime, key=adapt_key)
        if not self.config.anytime:
            return loss(self.predict(state, x, key=predict_key))
        state = dataclasses.replace(state, adapted=state.adapted[1:])
        return anytime_loss(jax.vmap(loss)(self.predict(state, x, key=predict_key)))

    def penalty(self) -> Float[Array, ""] | float:
        if not self.config.l2_weight:
            return 0.0
        dense = [module for _, module in nnx.iter_modules(self) if isinstance(module, nnx.Linear)]
        return self.config.l2_weight * l2_penalty(layer.kernel[...] for layer in dense)


class MetaFunRegressor(_MetaFun):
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
        rngs: nnx.Rngs,
    ):
        self.config, self.num_iters = config, config.num_iters
        hidden = [config.hidden_dim] * config.num_layers
        widths = [*hidden[1:], 2 * y_dim]
        repr_dim = 2 * y_dim if config.decoder == "none" else config.repr_dim
        pooling = pooling or _pooling(config, x_dim, config.hidden_dim, KernelPooling, rngs)
        in_dim = x_dim + pooling.density_dim

        make_update: dict[str, Callable[[], Update]] = {
            "neural": lambda: updates.RegressionUpdate(
                MLP(repr_dim + y_dim + in_dim, [*hidden, repr_dim], rngs=rngs)
            ),
            "gradient": lambda: updates.GradientUpdate(repr_dim),
        }
        make_decoder: dict[str, Callable[[], Callable[[Representation], Array]]] = {
            "conditioned": lambda: decoders.ConditionedDecoder(in_dim, repr_dim, widths, rngs=rngs),
            "hypernetwork": lambda: decoders.HypernetworkDecoder(
                x_dim, repr_dim, hidden, widths, rngs=rngs
            ),
            "none": decoders.IdentityDecoder,
        }
        update = update or make_update[config.update]()
        self.encoder = _encoder(config, x_dim, repr_dim, 0.0, update, pooling, rngs)
        self.decoder = make_decoder[config.decoder]()

    def decode(self, representation: Representation) -> Gaussian:
        prediction = Gaussian.from_raw(self.decoder(representation), self.config.min_std)
        return prediction if self.config.loss == "gaussian" else Gaussian(prediction.mean)

    def adapt_task(
        self, context: Context, num_iters: int, history: bool, key: PRNGKeyArray | None
    ) -> tuple[PyTree, Array]:
        return self.encoder.adapt_task(context, num_iters, history, key, self.decode)

    def predict_task(
        self, memory: PyTree, adapted: Array, x: Array, key: PRNGKeyArray | None
    ) -> Gaussian:
        return self.decode(self.encoder.representation(memory, adapted, x, key))

    def task_loss(self, episode: Episode, key: PRNGKeyArray | None) -> Float[Array, ""]:
        sets = [(episode.x_target, episode.y_target, episode.target_mask)]
        if self.config.context_loss:
            sets.append((episode.x_context, episode.y_context, episode.context_mask))
        # One pass decodes both sets; each point's weight makes the sum of the two means.
        weighted = [(x, y, mask / jnp.maximum(mask.sum(), 1)) for x, y, mask in sets]
        x, y, weights = map(jnp.concatenate, zip(*weighted, strict=True))
        return self._mean_loss(
            episode.context, x, lambda prediction: jnp.sum(weights * prediction.loss(y)), key
        )


class MetaFunClassifier(_MetaFun):
    """MetaFun for classification, with any number of ways and shots. It predicts a `Categorical`.

    `update` and `pooling` replace the parts that `config` names with your own.

    >>> model = MetaFunClassifier(x_dim=16, rngs=nnx.Rngs(0))
    >>> model(jnp.eye(3, 16), jnp.arange(3), jnp.eye(7, 16), ways=3).probs.shape
    (7, 3)
    """

    config: ClassifierConfig

    def __init__(
        self,
        x_dim: int,
        config: ClassifierConfig = ClassifierConfig(),
        *,
        update: Update | None = None,
        pooling: Pooling | None = None,
        rngs: nnx.Rngs,
    ):
        self.config, self.num_iters = config, config.num_iters
        self.metric = Metric(x_dim) if config.metric else None
        x_dim += config.metric
        repr_dim = config.repr_dim if config.decoder == "linear_weights" else 1
        pooling = pooling or _pooling(config, x_dim, x_dim, SpherePooling, rngs)

        make_update: dict[str, Callable[[], Update]] = {
            "descent": lambda: updates.DescentUpdate(
                [config.hidden_dim] * config.num_layers, rngs=rngs
            ),
            "neural": lambda: updates.ClassificationUpdate(
                repr_dim, config.hidden_dim, config.num_layers, rngs=rngs
            ),
            "gradient": lambda: updates.GradientUpdate(repr_dim),
        }
        make_decoder: dict[str, Callable[[], Callable[..., Array]]] = {
            "scaled": decoders.ScaledDecoder,
            "linear_weights": lambda: decoders.LinearWeightsDecoder(
                x_dim, repr_dim, config.dropout, rngs=rngs
            ),
            "none": decoders.IdentityDecoder,
        }
        update = update or make_update[config.update]()
        self.encoder = _encoder(config, x_dim, repr_dim, config.dropout, update, pooling, rngs)
        self.decoder = make_decoder[config.decoder]()

    def features(self, x: Float[Array, "points inputs"]) -> Float[Array, "points width"]:
        return unit(x) if self.metric is None else self.metric(x)

    def fit_statistics(self, x: np.ndarray, labels: np.ndarray) -> None:
        if self.metric is not None:
            self.metric.fit(x, labels)

    def decode(
        self, representation: Representation, class_mask: Array, key: PRNGKeyArray | None
    ) -> Categorical:
        return Categorical.masked(self.decoder(representation, class_mask, key), class_mask)

    def adapt_task(
        self, context: Context, num_iters: int, history: bool, key: PRNGKeyArray | None
    ) -> tuple[PyTree, Array]:
        class_mask = context.class_mask
        if class_mask is None:
            raise MetaFunError("a classifier's context needs a class_mask, or pass ways=")
        memory, total = self.encoder.adapt_task(
            context._replace(x=self.features(context.x)),
            num_iters,
            history,
            key,
            decode=lambda representation: self.decode(representation, class_mask, None),
            loss=lambda prediction, y: prediction.loss(y, self.config.label_smoothing),
        )
        return (memory, class_mask), total

    def predict_task(
        self, memory: PyTree, adapted: Array, x: Array, key: PRNGKeyArray | None
    ) -> Categorical:
        encoder_memory, class_mask = memory
        encoder_key, decoder_key = split_key(key, 2)
        r = self.encoder.representation(encoder_memory, adapted, self.features(x), encoder_key)
        return self.decode(r, class_mask, decoder_key)

    def task_loss(self, episode: Episode, key: PRNGKeyArray | None) -> Float[Array, ""]:
        def loss(prediction: Categorical) -> Array:
            losses = prediction.loss(episode.y_target, self.config.label_smoothing)
            return masked_mean(losses, episode.target_mask)

        return self._mean_loss(episode.context, episode.x_target, loss, key)

    def penalty(self) -> Float[Array, ""] | float:
        penalty, weight = super().penalty(), self.config.orthogonality_weight
        if weight and isinstance(self.decoder, decoders.LinearWeightsDecoder):
            penalty += weight * orthogonality_penalty(self.decoder.layer.kernel[...])
        return penalty if self.metric is None else penalty + self.metric.penalty()


def _pooling(
    config: MetaFunConfig, x_dim: int, width: int, multiscale: Callable[[], Pooling], rngs: nnx.Rngs
) -> Pooling:
    def embedding() -> MLP:
        return MLP(x_dim, [width] * config.embedding_layers, rngs=rngs)

    make: dict[str, Callable[[], Pooling]] = {
        "multiscale": multiscale,
        "attention": lambda: AttentionPooling(embedding()),
        "deep_kernel": lambda: KernelPooling(embedding()),
        "se_kernel": KernelPooling,
    }
    return make[config.pooling]()


def _encoder(
    config: MetaFunConfig,
    x_dim: int,
    repr_dim: int,
    dropout: float,
    update: Update,
    pooling: Pooling,
    rngs: nnx.Rngs,
) -> FunctionalEncoder:
    widths = [*[config.hidden_dim] * config.num_layers, repr_dim]
    make_initial: dict[str, Callable[[], Any]] = {
        "zero": lambda: initial.ZeroInitial(repr_dim),
        "constant": lambda: initial.ConstantInitial(repr_dim, rngs=rngs),
        "parametric": lambda: initial.ParametricInitial(MLP(x_dim, widths, rngs=rngs), dropout),
    }
    return FunctionalEncoder(
        make_initial[config.initial](),
        update,
        pooling,
        num_iters=config.num_iters,
        step_size=config.step_size,
        remat=config.remat,
    )
