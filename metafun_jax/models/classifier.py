"""The MetaFun classifier."""

from collections.abc import Callable

import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from metafun_jax.config.metafun import ClassifierConfig
from metafun_jax.core import Categorical, Context, masked_mean
from metafun_jax.core.episode import Episode
from metafun_jax.core.losses import orthogonality_penalty
from metafun_jax.errors import MetaFunError
from metafun_jax.layers import decoders, updates
from metafun_jax.layers.metric import Metric, unit
from metafun_jax.layers.mlp import split_key
from metafun_jax.layers.multiscale import SpherePooling
from metafun_jax.layers.pooling import Pooling
from metafun_jax.layers.representation import Representation
from metafun_jax.layers.updates import Update
from metafun_jax.models.metafun import MetaFun, make_encoder, make_pooling


class MetaFunClassifier(MetaFun):
    """MetaFun for classification, with any number of ways and shots. It predicts a `Categorical`.

    `update` and `pooling` replace the parts that `config` names with your own.

    >>> model = MetaFunClassifier(x_dim=16, rngs=nnx.Rngs(0))
    >>> model(np.eye(3, 16), np.arange(3), np.eye(7, 16), ways=3).probs.shape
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
        pooling = pooling or make_pooling(config, x_dim, x_dim, SpherePooling, rngs)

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
        self.encoder = make_encoder(config, x_dim, repr_dim, config.dropout, update, pooling, rngs)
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
        adapt_key, predict_key = split_key(key, 2)
        memory, adapted = self.adapt_task(
            episode.context, self.num_iters, self.config.anytime, adapt_key
        )

        def loss(total: Array) -> Array:
            prediction = self.predict_task(memory, total, episode.x_target, predict_key)
            losses = prediction.loss(episode.y_target, self.config.label_smoothing)
            return masked_mean(losses, episode.target_mask)

        return self.iterations_loss(adapted, loss, episode.batch_key)

    def penalty(self) -> Float[Array, ""] | float:
        penalty, weight = super().penalty(), self.config.orthogonality_weight
        if weight and isinstance(self.decoder, decoders.LinearWeightsDecoder):
            penalty += weight * orthogonality_penalty(self.decoder.layer.kernel[...])
        return penalty if self.metric is None else penalty + self.metric.penalty()
