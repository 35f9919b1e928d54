"""From a configuration and the form of the data to a model."""

import math
import pkgutil
from collections.abc import Callable
from typing import Any

from flax import nnx

from metafun_jax.config import Config, Task
from metafun_jax.config.metafun import Unfamiliar
from metafun_jax.config.models import MODELS
from metafun_jax.config.options import idle
from metafun_jax.data.dataset import Spec
from metafun_jax.data.profile import Profile
from metafun_jax.data.tables.forecast import Forecast
from metafun_jax.layers.backbones import Conv4
from metafun_jax.models.base import Model
from metafun_jax.models.forecaster import Forecaster
from metafun_jax.models.frequencies import WithFrequencies
from metafun_jax.models.guard import Guarded
from metafun_jax.models.process import process_of
from metafun_jax.models.profiled import Profiled
from metafun_jax.models.wrappers import WithBackbone
from metafun_jax.runs.directory import Record

# Called with the model's config dataclass, the data's spec and the random streams.
ModelFactory = Callable[[Any, Spec, nnx.Rngs], Model]


def build_model(config: Config, spec: Spec, factory: ModelFactory | None = None) -> Model:
    """The model as it is trained: it reads and predicts standardised values."""
    rngs = nnx.Rngs(config.training.seed)
    model = factory(config.model, spec, rngs) if factory else _built_in(config, spec, rngs)
    if forecast := Forecast.of(spec):
        return Forecaster(model, forecast.feature, forecast.window, forecast.y_change)
    if spec.shared_classes is not None:
        return WithFrequencies(model, spec.x_dim, list(spec.shared_classes.values()))
    if spec.profile and not factory and process_of(model):
        return Profiled(model, *Profile.from_json(spec.profile)[:3])
    return model


def unfamiliar_policy(record: Record) -> Unfamiliar:
    """The run's `--unfamiliar`, where that has an effect."""
    config = record.config
    has_no_effect = "unfamiliar" in idle([type(config.model)], config.options())
    if has_no_effect or record.custom_model or Forecast.of(record.spec):
        return "ignore"
    return getattr(config.model, "unfamiliar", "ignore")


def guarded(model: Model, record: Record) -> Model:
    if (policy := unfamiliar_policy(record)) == "ignore":
        return model
    if profile := record.spec.profile:
        tasks, copies = profile["tasks"], profile["repeats"]
    else:  # Only in our own generated tasks are equal rows known to be copies.
        data = record.config.data.data
        is_table = record.spec.format["kind"] == "table"
        tasks, copies = math.inf, is_table or data.startswith("custom:")
    if not isinstance(model, Profiled):
        return Guarded(model, tasks, copies, only_watches=policy == "warn")
    model.inner = guarded(model.inner, record)  # The guard works in the warped units.
    return model


def model_class(name: str, task: Task) -> Callable[..., Model]:
    """A regressor takes (x_dim, y_dim, config, rngs=), and a classifier (x_dim, config, rngs=)."""
    return pkgutil.resolve_name(f"metafun_jax.models.{MODELS[name][task].location}")


def _built_in(config: Config, spec: Spec, rngs: nnx.Rngs) -> Model:
    model = model_class(config.model_name, config.task)
    if len(spec.x_shape) == 3:
        backbone = Conv4(spec.x_shape, augmentation=config.data.augment, rngs=rngs)
        return WithBackbone(backbone, model(backbone.out_dim, config.model, rngs=rngs))
    dims = (spec.x_dim, spec.y_dim) if config.task == "regression" else (spec.x_dim,)
    return model(*dims, config.model, rngs=rngs)
