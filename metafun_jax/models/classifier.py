"""The MetaFun classifier."""

import copy
from collections.abc import Callable

import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from metafun_jax.config.metafun import ClassifierConfig
from metafun_jax.core import Categorical, Context
from metafun_jax.core.penalties import orthogonality_penalty
from metafun_jax.core.precision import at_least_float32
from metafun_jax.errors import MetaFunError
from metafun_jax.layers import decoders, updates
from metafun_jax.layers.decoders import Decoder
from metafun_jax.layers.encoder import Memory
from metafun_jax.layers.metric import Metric, unit
from metafun_jax.layers.mlp import split_key
from metafun_jax.layers.module import set_dtypes
from metafun_jax.layers.multiscale import SpherePooling
from metafun_jax.layers.pooling import Pooling
from metafun_jax.layers.representation import Representation
from metafun_jax.layers.updates import Update
from metafun_jax.models.base import Front, Model
from metafun_jax.models.metafun import MetaFun, make_encoder, make_pooling
from metafun_jax.models.objective import Objective


class MetaFunClassifier(MetaFun):
    """MetaFun for classification, with any number of ways and shots. It predicts a `Categorical`.

    The arguments are those of `MetaFunRegressor`. A `decoder` returns (points, ways) logits. r has
    one channel for each class, or `config.repr_dim` if `config.decoder` is "linear_weights".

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
        decoder: Decoder | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ):
        self.config, self.num_iters, self.remat = config, config.num_iters, config.remat
        self.input_width, self.objective = x_dim, Objective(config.anytime)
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
        make_decoder: dict[str, Callable[[], Decoder]] = {
            "scaled": decoders.ScaledDecoder,
            "linear_weights": lambda: decoders.LinearWeightsDecoder(
                x_dim, repr_dim, config.dropout, rngs=rngs
            ),
            "none": decoders.IdentityDecoder,
        }
        update = update or make_update[config.update]()
        self.encoder = make_encoder(config, x_dim, repr_dim, config.dropout, update, pooling, rngs)
        self.decoder = decoder or make_decoder[config.decoder]()
        set_dtypes(self, dtype, param_dtype)

    def features(self, x: Float[Array, "points inputs"]) -> Float[Array, "points width"]:
        return unit(x) if self.metric is None else self.metric(x)

    def fit_statistics(self, x: np.ndarray, labels: np.ndarray) -> None:
        if self.metric is not None:
            self.metric.fit(x, labels)

    def split_front(self) -> tuple[Front, Model]:
        if self.metric is None:
            return [], self
        rest = copy.copy(self)
        rest.metric, rest.input_width = lambda features: features, None  # type: ignore[assignment]
        return [self.metric], rest

    def prepare(self, context: Context, key: PRNGKeyArray | None) -> tuple[Memory, Callable]:
        if context.class_mask is None:
            raise MetaFunError("a classifier's context needs a class_mask, or pass ways=")
        return self.encoder.prepare(
            context._replace(x=self.features(context.x)),
            key,
            decode=lambda r: self._decode(r, None),
            losses=lambda r: self.point_losses(self._decode(r, None), context.y),
        )

    def predict_task(
        self, memory: Memory, adapted: Array, x: Array, key: PRNGKeyArray | None
    ) -> Categorical:
        encoder_key, decoder_key = split_key(key, 2)
        r = self.encoder.representation(memory, adapted, self.features(x), encoder_key)
        return self._decode(r, decoder_key)

    def point_losses(self, prediction: Categorical, *labels: Array) -> Float[Array, " points"]:
        return prediction.loss(labels[0], self.config.label_smoothing)

    def _decode(self, r: Representation, key: PRNGKeyArray | None) -> Categorical:
        logits = at_least_float32(self.decoder(r, key))
        assert r.class_mask is not None
        if logits.shape[1:] != r.class_mask.shape:
            raise MetaFunError(f"the decoder gave {logits.shape}, and not (points, ways)")
        return Categorical.masked(logits, r.class_mask)

    def penalty(self) -> Float[Array, ""] | float:
        penalty, weight = super().penalty(), self.config.orthogonality_weight
        if weight and isinstance(self.decoder, decoders.LinearWeightsDecoder):
            penalty += weight * orthogonality_penalty(self.decoder.layer.kernel[...])
        return penalty if self.metric is None else penalty + self.metric.penalty()
