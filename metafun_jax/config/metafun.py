"""Options of the MetaFun regressor and classifier."""

import dataclasses
import functools
from typing import Any, Literal

from metafun_jax.config.options import Options, option
from metafun_jax.config.sources import Source
from metafun_jax.errors import MetaFunError

_LINEAR_WEIGHTS = {"decoder": ("linear_weights",)}
_PARAMETRIC = {"initial": ("parametric",)}
_DECODED = {"decoder": ("residual", "conditioned", "hypernetwork")}
_EMBEDDED = {"pooling": ("attention", "deep_kernel")}
_CONTINUOUS = {"loss": ("gaussian", "student_t")}
_OPTIMIZER: dict[str, Any] = {
    "optimizer": "muon",
    "learning_rate": 2e-3,
    "schedule": "linear",
    "average_decay": 0.99,
}

Unfamiliar = Literal["adapt", "warn", "ignore"]

# Options that several models have, each with its own default.
channels = functools.partial(
    option, help="Channels R of the representation.", at_least=1, below=16_385
)
width = functools.partial(option, help="Hidden width H.", at_least=1, below=16_385)
depth = functools.partial(option, help="Hidden layers L of each MLP.", at_least=1, below=65)
fraction = functools.partial(option, at_least=0, below=1)
std_floor = functools.partial(
    option, help="Floor of the predicted std, in scaled units.", above=0, below=1
)
on_unfamiliar = functools.partial(
    option,
    "adapt",
    "What to do with a task unlike those of training: fall back on a process that fits it, only "
    "say so, or neither.",
)


@dataclasses.dataclass(frozen=True)
class ModelConfig(Options):
    """The options of one model for one task."""

    @classmethod
    def defaults(cls, source: Source) -> dict[str, Any]:
        """Options, of any group, that this model prefers on this source of data."""
        return {}


@dataclasses.dataclass(frozen=True)
class MetaFunConfig(ModelConfig):
    """What the regressor and the classifier share."""

    num_iters: int = option(6, "Iterations T.", at_least=1, below=100_001)
    repr_dim: int = channels(64)
    hidden_dim: int = width(64)
    num_layers: int = depth(2)
    initial: Literal["zero", "constant", "parametric"] = option("zero", "Initial representation.")
    pooling: Literal["multiscale", "attention", "deep_kernel", "se_kernel"] = option(
        "multiscale", "Functional pooling."
    )
    embedding_layers: int = option(
        1, "Layers of the pooling's embedding.", at_least=1, below=65, needs=_EMBEDDED
    )
    step_size: float = option(1.0, "Initial value of the learned step size alpha.", above=0)
    anytime: bool = option(True, "Put a loss on every iteration, not on the last alone.")
    l2_weight: float = option(0.0, "Penalty on the squares of the dense weights.", at_least=0)
    remat: bool = option(False, "Recompute iterations in the backward pass, to save memory.")


@dataclasses.dataclass(frozen=True)
class RegressorConfig(MetaFunConfig):
    """MetaFun for regression.

    Each field is a flag of `metafun train`, whose `--help` describes it. A value that is out of
    range, or that the chosen parts would ignore, raises a `MetaFunError`.

    >>> RegressorConfig(pooling="attention", embedding_layers=2).num_iters
    6
    """

    repr_dim: int = channels(64, needs=_DECODED)
    start: Literal["trend", "process"] = option(
        "trend",
        "What the iterations correct: a trend that all tasks share, or a Student-t process.",
        needs=_CONTINUOUS,
    )
    update: Literal["residual", "neural", "gradient"] = option("residual", "Local update.")
    decoder: Literal["residual", "conditioned", "hypernetwork", "none"] = option(
        "residual", "Decoder."
    )
    heads: int = option(
        4,
        "Heads of the multiscale pooling.",
        at_least=1,
        needs={"pooling": ("multiscale",), **_DECODED},
    )
    damping: bool = option(True, "Keep only a learned share of earlier updates at each iteration.")
    warm_starts: float = fraction(
        0.15,
        "With --anytime, the share of steps that begin after extra iterations.",
        needs={"anytime": (True,)},
    )
    linear_trend: bool = option(
        True, "Learn one linear trend for all tasks, and adapt to the rest."
    )
    learn_prior: bool = option(
        False,
        "Answer an empty context with a small network of its own. A process needs none.",
        needs={"start": ("trend",)},
    )
    input_decay: float = option(
        10.0,
        "Weight decay of the residual networks' weights on x, against overfitting to few tasks.",
        at_least=0,
        needs=[{"update": ("residual",)}, {"decoder": ("residual",)}],
    )
    loss: Literal["gaussian", "student_t", "bernoulli", "negative_binomial", "mse"] = option(
        "gaussian",
        "The likelihood: student_t for outliers, bernoulli for 0 or 1, negative_binomial for "
        "counts. mse gives no uncertainty.",
    )
    min_std: float = std_floor(0.002, needs=_CONTINUOUS)
    unfamiliar: Unfamiliar = on_unfamiliar(needs={**_CONTINUOUS, "standardize": (True,)})
    context_loss: bool = option(False, "Add the loss on the context to that on the targets.")

    @classmethod
    def defaults(cls, source: Source) -> dict[str, Any]:
        return _OPTIMIZER | {"learn_prior": source.kind == "generated"}


@dataclasses.dataclass(frozen=True)
class ProcessConfig(ModelConfig):
    """The Student-t process alone (--model=process)."""

    min_std: float = std_floor(0.002)
    unfamiliar: Unfamiliar = on_unfamiliar(needs={"standardize": (True,)})

    @classmethod
    def defaults(cls, source: Source) -> dict[str, Any]:
        return _OPTIMIZER | {"weight_decay": 0.1}


@dataclasses.dataclass(frozen=True)
class ClassifierConfig(MetaFunConfig):
    """MetaFun for classification.

    Its fields are flags and are checked, as those of `RegressorConfig` are.

    >>> ClassifierConfig(update="neural", decoder="linear_weights", dropout=0.1).hidden_dim
    16
    """

    repr_dim: int = channels(64, needs=_LINEAR_WEIGHTS)
    hidden_dim: int = width(16)
    num_layers: int = depth(1)
    update: Literal["descent", "neural", "gradient"] = option("descent", "Local update.")
    decoder: Literal["scaled", "linear_weights", "none"] = option("scaled", "Decoder.")
    metric: bool = option(True, "Compare features under a learned metric, not just normalised.")
    dropout: float = fraction(
        0.0, "Dropout rate of the inputs.", needs=[_LINEAR_WEIGHTS, _PARAMETRIC]
    )
    label_smoothing: float = fraction(0.0, "Label smoothing.")
    orthogonality_weight: float = option(
        0.0, "Penalty on correlation between the decoder's rows.", at_least=0, needs=_LINEAR_WEIGHTS
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.update == "descent" and self.decoder == "linear_weights":
            raise MetaFunError("--decoder=linear_weights needs --update=neural or gradient")
