"""Options of the baselines. Their defaults were chosen on validation episodes."""

import dataclasses
import functools
from typing import Any

from metafun_jax.config.metafun import ModelConfig, depth, fraction, std_floor, width
from metafun_jax.config.options import option
from metafun_jax.config.sources import Source
from metafun_jax.errors import MetaFunError

_EMBEDDINGS = ("features", "custom")  # The kinds of source whose inputs are taken for embeddings.

_inner_steps = functools.partial(option, help="Inner steps.", at_least=1, below=100_001)
_step_size = functools.partial(
    option, help="Initial value of the learned inner step sizes.", above=0
)


def _optimizer(name: str, learning_rate: float) -> dict[str, Any]:
    plain = {"schedule": "linear", "weight_decay": 0.0, "average_decay": 0.0}
    return {"optimizer": name, "learning_rate": learning_rate, **plain}


def _length(steps: int, batch_size: int) -> dict[str, Any]:
    return {"steps": steps, "batch_size": batch_size, "eval_every": min(steps // 10, 1000)}


def _regression_length(source: Source, sinusoid: int, gp: int) -> dict[str, Any]:
    """A table's few tasks are soon overfitted. Generated tasks never run out."""
    if source.kind == "table":
        return _length(2000, 16)
    return _length(gp if source.name == "gp" else sinusoid, 16)


@dataclasses.dataclass(frozen=True)
class MAMLRegressorConfig(ModelConfig):
    """MAML for regression (--model=maml)."""

    num_iters: int = _inner_steps(5)
    step_size: float = _step_size(0.01)
    hidden_dim: int = width(40)
    num_layers: int = depth(3)

    @classmethod
    def defaults(cls, source: Source) -> dict[str, Any]:
        return _optimizer("muon", 5e-3) | _regression_length(source, sinusoid=12_000, gp=12_000)


@dataclasses.dataclass(frozen=True)
class CNPConfig(ModelConfig):
    """Conditional neural process (--model=cnp)."""

    hidden_dim: int = width(128)
    num_layers: int = depth(3)
    min_std: float = std_floor(0.002)

    @classmethod
    def defaults(cls, source: Source) -> dict[str, Any]:
        return _optimizer("muon", 2e-3) | _regression_length(source, sinusoid=12_000, gp=24_000)


@dataclasses.dataclass(frozen=True)
class ANPConfig(CNPConfig):
    """Attentive neural process (--model=anp)."""

    hidden_dim: int = width(64)
    num_layers: int = depth(2)
    heads: int = option(4, "Attention heads. They share --hidden_dim.", at_least=1, below=257)
    self_attention_layers: int = option(
        2, "Layers of self-attention over the context.", at_least=0, below=65
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden_dim % self.heads:
            raise MetaFunError(
                f"--hidden_dim={self.hidden_dim} must be a multiple of --heads={self.heads}"
            )

    @classmethod
    def defaults(cls, source: Source) -> dict[str, Any]:
        return _optimizer("muon", 1e-3) | _regression_length(source, sinusoid=6000, gp=14_000)


@dataclasses.dataclass(frozen=True)
class FeatureClassifierConfig(ModelConfig):
    """What the baseline classifiers share."""

    normalize: bool = option(True, "Scale each input to length 1, as suits embeddings.")
    dropout: float = fraction(0.1, "Dropout rate of the inputs.")
    label_smoothing: float = fraction(0.1, "Label smoothing.")

    @classmethod
    def defaults(cls, source: Source) -> dict[str, Any]:
        if source.kind == "images":
            # Nearly all the weights are the backbone's, so every model trains by its recipe.
            return {"dropout": 0.0}
        recipe = _optimizer("adam", 5e-4) | _length(600, 8)
        if source.kind == "table":
            recipe |= {"learning_rate": 1e-2, "normalize": False, "dropout": 0.0}
        return recipe


@dataclasses.dataclass(frozen=True)
class MAMLClassifierConfig(FeatureClassifierConfig):
    """MAML for classification (--model=maml)."""

    num_iters: int = _inner_steps(3)
    step_size: float = _step_size(25.0)

    @classmethod
    def defaults(cls, source: Source) -> dict[str, Any]:
        # With few features, or uncentred ones, the loss curves more and needs shorter steps.
        own = {"dropout": 0.0} if source.kind in _EMBEDDINGS else {"step_size": 3.0}
        return super().defaults(source) | own


@dataclasses.dataclass(frozen=True)
class ProtoNetConfig(FeatureClassifierConfig):
    """Prototypical network (--model=protonet)."""


@dataclasses.dataclass(frozen=True)
class LEOConfig(FeatureClassifierConfig):
    """Latent embedding optimisation (--model=leo)."""

    num_iters: int = _inner_steps(5)
    step_size: float = _step_size(1.0)
    latent_dim: int = option(64, "Size of a class's latent code.", at_least=1, below=4097)
    finetune_steps: int = option(
        5, "Steps on the decoded weights, after those on the codes.", at_least=0, below=100_001
    )
    finetune_step_size: float = option(
        10.0, "Initial value of the learned fine-tuning step sizes.", above=0
    )
    kl_weight: float = option(1e-3, "Penalty on the codes' divergence from N(0, I).", at_least=0)
    encoder_weight: float = option(1e-6, "Penalty on how far the codes must move.", at_least=0)
    orthogonality_weight: float = option(
        0.1, "Penalty on correlation between the decoder's rows.", at_least=0
    )

    @classmethod
    def defaults(cls, source: Source) -> dict[str, Any]:
        own: dict[str, Any] = {"finetune_step_size": 3.0}
        if source.kind in _EMBEDDINGS:
            own = {"learning_rate": 3e-3, "dropout": 0.4} | _length(1500, 8)
        return super().defaults(source) | own


@dataclasses.dataclass(frozen=True)
class MetaOptNetConfig(FeatureClassifierConfig):
    """MetaOptNet-SVM (--model=metaoptnet)."""

    num_iters: int = _inner_steps(30)
    svm_c: float = option(1.0, "The SVM's cost C of a margin violation.", above=0)
