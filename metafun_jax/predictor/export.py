"""A trained model as one `jax.export` artefact, which runs without this package."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from metafun_jax.core import Categorical
from metafun_jax.predictor.predictor import Predictor, checked_iters

PLATFORMS = ("cpu", "cuda", "tpu")


def export(predictor: Predictor, num_iters: int | None = None) -> jax.export.Exported:
    """The model with its weights and scaling inside, for one task of any size.

    A regressor is called as (x_context, y_context, x_target) and returns {"mean", "std"}.
    A classifier is called as (x_context, y_context, x_target, class_mask), with labels from 0 to
    len(class_mask) - 1, and returns {"logits", "probs"}.
    """
    spec, model, num_iters = predictor.spec, predictor.model, checked_iters(num_iters)

    def predict(x: Array, y: Array, x_target: Array, class_mask: Array | None = None) -> dict:
        prediction = model(x, y, x_target, class_mask=class_mask, num_iters=num_iters)
        if isinstance(prediction, Categorical):
            return {"logits": prediction.logits, "probs": prediction.probs}
        return {name: value for name, value in prediction._asdict().items() if value is not None}

    context, targets, ways = jax.export.symbolic_shape("context, targets, ways")
    shape = jax.ShapeDtypeStruct
    x, x_target = (shape((size, *spec.x_shape), jnp.float32) for size in (context, targets))
    if spec.task == "regression":
        arguments = [x, shape((context, spec.y_dim), jnp.float32), x_target]
    else:
        arguments = [x, shape((context,), jnp.int32), x_target, shape((ways,), bool)]
    return jax.export.export(jax.jit(predict), platforms=PLATFORMS)(*arguments)
