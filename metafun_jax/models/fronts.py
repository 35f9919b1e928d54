"""The costly first layers of a model that read each input alone, so that results can be reused."""

import copy
from collections.abc import Callable

from jaxtyping import Array

from metafun_jax.layers.backbones import Conv4
from metafun_jax.models.base import Model
from metafun_jax.models.classifier import MetaFunClassifier
from metafun_jax.models.wrappers import WithBackbone

Front = Callable[[Array], Array]


def split_front(model: Model) -> tuple[list[Front], Model]:
    """Those layers in order, and a model that predicts as this one does from what they give.

    It knows exact types only: a user's subclass or backbone may read the raw inputs, or several.
    """
    if type(model) is WithBackbone and type(model.backbone) is Conv4:
        later, rest = split_front(model.inner)
        return [model.backbone, *later], rest
    if type(model) is MetaFunClassifier and model.metric is not None:
        rest = copy.copy(model)
        rest.metric = lambda features: features  # type: ignore[assignment]
        return [model.metric], rest
    return [], model
