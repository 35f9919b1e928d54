"""A trained model as one `jax.export` artefact, which runs without this package."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from metafun_jax.console import say
from metafun_jax.core import Categorical, Prediction
from metafun_jax.data.dataset import Spec
from metafun_jax.data.tables.encoding import Layout
from metafun_jax.errors import MetaFunError
from metafun_jax.files import check_output, local_path, replacing
from metafun_jax.predictor.compiled import checked_iters
from metafun_jax.predictor.predictor import Predictor, load
from metafun_jax.runs.build import ModelFactory

PLATFORMS = ("cpu", "cuda", "tpu")
_MOST_ROUNDING = 1e-3  # The share of a column's spread that float32 may round away.


def export(
    run: str | os.PathLike[str] | Predictor,
    output: str | os.PathLike[str] | None = None,
    *,
    num_iters: int | None = None,
    model_factory: ModelFactory | None = None,
) -> jax.export.Exported:
    """The model with its weights and scaling inside, for one task of any size.

    A regressor is called as (x_context, y_context, x_target) and returns {"mean", "std"},
    whatever its likelihood. One with no uncertainty leaves out "std". With several outputs, NaN
    in y_context is a gap.
    A classifier is called as (x_context, y_context, x_target, class_mask), with labels from 0 to
    len(class_mask) - 1, and returns {"logits", "probs"}.

    Args:
      run: a run directory, or a predictor from `load`.
      output: a file to write it to. Only an earlier export is ever replaced.
      num_iters: iterations T. Defaults to the run's.
      model_factory: the one that the run directory was trained with, if any.

    Returns:
      A `jax.export.Exported`, to run with its `call` method.
    """
    path = None if output is None else _checked_output(output)
    predictor = (
        load(run, model_factory=model_factory) if isinstance(run, str | os.PathLike) else run
    )
    exported = _lowered(predictor, checked_iters(num_iters))
    if path is not None:
        with replacing(path) as draft:
            draft.write_bytes(exported.serialize())
        say(
            f"Wrote {output}, which takes {', '.join(map(str, exported.in_avals))}.\n"
            f"It loads in JAX {jax.__version__}, and in releases up to 6 months newer or 3 weeks "
            "older. For any other, export again with that one."
        )
    return exported


def _checked_output(output: str | os.PathLike[str]) -> Path:
    path = local_path(output, "output")
    if not path.parent.is_dir():
        raise MetaFunError(f"--output={output} must be in an existing folder")
    check_output(path, _is_export)
    return path


def _lowered(predictor: Predictor, num_iters: int | None) -> jax.export.Exported:
    spec, model = predictor.spec, predictor.model
    _check_precision(spec)

    def predict(x: Array, y: Array, x_target: Array, class_mask: Array | None = None) -> dict:
        def call(mask: Array | None = None) -> Prediction:
            return model(
                x, y, x_target, context_mask=mask, class_mask=class_mask, num_iters=num_iters
            )

        if not spec.output_gaps:
            prediction = call()
        elif model.reads_gaps:
            prediction = call(~jnp.isnan(y))
        else:  # Only a context with gaps pays for an adaptation for each output.
            prediction = jax.lax.cond(jnp.isnan(y).any(), lambda: call(~jnp.isnan(y)), call)
        if isinstance(prediction, Categorical):
            return {"logits": prediction.logits, "probs": prediction.probs}
        mean, std = prediction
        return {"mean": mean} if std is None else {"mean": mean, "std": std}

    context, targets, ways = jax.export.symbolic_shape("context, targets, ways")
    shape = jax.ShapeDtypeStruct
    x, x_target = (shape((size, *spec.x_shape), jnp.float32) for size in (context, targets))
    if spec.task == "regression":
        arguments = [x, shape((context, spec.y_dim), jnp.float32), x_target]
    else:
        arguments = [x, shape((context,), jnp.int32), x_target, shape((ways,), bool)]
    return jax.export.export(jax.jit(predict), platforms=PLATFORMS)(*arguments)


def _is_export(path: Path) -> bool:
    try:
        return jax.export.deserialize(bytearray(path.read_bytes())).fun_name == "predict"
    except Exception:  # Other bytes can fail in any way.
        return False


def _check_precision(spec: Spec) -> None:
    """Refuses a column that float32 would blur. Only `predict` standardises in float64."""
    layout = Layout.of(spec) if spec.format["kind"] == "table" else None
    for side, scaling in (("inputs", spec.x_scaling), ("outputs", spec.y_scaling)):
        if scaling is None:
            continue
        spread = scaling.scale
        largest = [(f"column {i}", abs(shift)) for i, shift in enumerate(scaling.shift)]
        if layout:
            columns = [column for column in getattr(layout, side) for _ in range(column.width)]
            largest = [(repr(column.name), max(-column.low, column.high)) for column in columns]
            if layout.forecast and side == "outputs":
                spread = spread * layout.forecast.y_change
        for (name, size), unit in zip(largest, spread, strict=True):
            with np.errstate(over="ignore", invalid="ignore"):
                rounding = float(np.spacing(np.float32(size + unit))) / 2
            if not rounding <= _MOST_ROUNDING * unit:
                raise MetaFunError(
                    f"an export takes float32, which would blur {name} of the {side}; use "
                    "`predict`, or train on it as a number counted from a nearer origin, such as "
                    "minutes since the start"
                )
