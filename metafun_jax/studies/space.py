"""Search spaces. One maps each option to a list of choices, or to {"low", "high", "log"}."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from metafun_jax.config import Config, DataConfig, TrainingConfig
from metafun_jax.config.options import option_types
from metafun_jax.config.training import JOB_OPTIONS
from metafun_jax.errors import MetaFunError
from metafun_jax.studies.plan import FREE_DATA_OPTIONS, Flags, applicable, conditions, make_job

Space = Mapping[str, Any]

_PAPER: Space = {
    "learning_rate": {"low": 1e-5, "high": 1e-4},
    "dropout": {"low": 0.0, "high": 0.5},
    "hidden_dim": [64, 128],
    "num_layers": [2, 3],
    "num_iters": {"low": 1, "high": 6},
    "initial": ["zero", "constant", "parametric"],
    "step_size": [0.1, 1.0, 10.0],
    "embedding_layers": [1, 2],
    "l2_weight": {"low": 1e-10, "high": 1e-8, "log": True},
    "orthogonality_weight": {"low": 1e-4, "high": 1e-2, "log": True},
    "label_smoothing": [0.0, 0.1, 0.2],
}


def default_space(flags: Flags, config: Config) -> Space:
    """A built-in space, less the options that `flags` fix and those that the model lacks."""
    values = config.options()
    if flags.get("preset") == "paper":
        space = dict(_PAPER)
        if values["pooling"] != "attention":
            del space["step_size"]  # The authors keep kernels at the preset's 0.1.
    else:
        rate, width = values["learning_rate"], values.get("hidden_dim", 2)
        space = {
            "learning_rate": {"low": rate / 10, "high": rate * 5, "log": True},
            "weight_decay": [0.0, 0.01, 0.1],
            "hidden_dim": [max(width // 2, 1), width, 2 * width],
            "dropout": {"low": 0.0, "high": 0.5},
        }
    examples = {name: _ends(each)[0] for name, each in space.items() if name not in flags}
    if not (names := applicable(flags, examples)):
        raise MetaFunError("the flags fix every option of the built-in space; give a --space")
    return {name: space[name] for name in names}


def read_space(path: Path, flags: Flags, config: Config) -> Space:
    """A user's space, once it is sure that the model takes each of its values."""
    try:
        space = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise MetaFunError(f"--space={path} is not JSON: {error}") from None
    if not isinstance(space, dict) or not space:
        raise MetaFunError(f'--space={path} must be an object such as {{"num_iters": [2, 4]}}')
    kinds = option_kinds(config)
    for name, values in space.items():
        try:
            if name not in kinds:
                raise MetaFunError(f"it is no option that --model={config.model_name} can vary")
            _check_form(values, kinds[name])
            for value in _ends(values):
                make_job(Path(), {**flags, **applicable(flags, {name: value})})
            # An option that has no effect may still get one from another option of the space.
            idle = not applicable(flags, {name: value})
            if idle and space.keys().isdisjoint(needs := conditions(type(config.model), name)):
                raise MetaFunError(f"it has no effect with this --{' or --'.join(needs)}")
        except MetaFunError as error:
            raise MetaFunError(f"{name!r} in --space={path}: {error}") from None
    return space


def option_kinds(config: Config) -> dict[str, Any]:
    """The type of each option that can vary while the validation episodes stay the same."""
    data = option_types(DataConfig)
    kinds = {name: data[name] for name in FREE_DATA_OPTIONS if name != "train_on_val"}
    model: type = type(config.model)
    kinds |= option_types(TrainingConfig) | option_types(model)
    fixed = ("seed", "eval_episodes", *JOB_OPTIONS)
    return {name: kind for name, kind in kinds.items() if name not in fixed}


def _ends(values: Any) -> list[Any]:
    return values if isinstance(values, list) else [values["low"], values["high"]]


def _check_form(values: Any, kind: Any) -> None:
    choices = values if isinstance(values, list) else []
    if choices and all(isinstance(choice, str | int | float) for choice in choices):
        return
    if not (isinstance(values, dict) and values.keys() - {"log"} == {"low", "high"}):
        raise MetaFunError('give a list of choices, or {"low": ..., "high": ..., "log": false}')
    low, high = ends = _ends(values)
    if kind not in (int, float) or not all(isinstance(end, int | float) for end in ends):
        raise MetaFunError("a range is for numbers; give a list of choices")
    if not isinstance(log := values.get("log", False), bool):
        raise MetaFunError("log must be true or false")
    if low > high or (log and low <= 0):
        raise MetaFunError("low must be at most high, and above 0 on a log scale")
