"""Options of the baselines. docs/baselines.md says how their defaults were chosen."""

import dataclasses
from typing import Any

from metafun_jax.config.metafun import ModelConfig
from metafun_jax.config.options import option
from metafun_jax.errors import MetaFunError

_IMAGE_SOURCES = ("images", "omniglot", "tfds")


def _inner_steps(default: int) -> Any:
    return option(default, "Inner steps.", at_least=1, below=100_001)


def _step_size(default: float) -> Any:
    return option(default, "Initial value of the learned inner step sizes.", above=0)


def _width(default: int) -> Any:
    return option(default, "Hidden width H.", at_least=1, below=16_385)


def _depth(default: int) -> Any:
    return option(default, "Hidden layers L of each MLP.", at_least=1, below=65)


def _recipe(
    optimizer: str, learning_rate: float, steps: int, batch_size: int, weight_decay: float = 0.0
) -> dict[str, Any]:
    return {
        "optimizer": optimizer,
        "learning_rate": learning_rate,
        "weight_decay": weight_decay,
        "schedule": "cosine",
        "clip_norm": 1.0,
        "steps": steps,
        "batch_size": batch_size,
        "eval_every": steps // 10,
    }


@dataclasses.dataclass(frozen=True)
class MAMLRegressorConfig(ModelConfig):
    """MAML for regression (--model=maml)."""

    num_iters: int = _inner_steps(5)
    step_size: float = _step_size(0.02)
    hidden_dim: int = _width(40)
    num_layers: int = _depth(2)

    @classmethod
    def defaults(cls, source: str) -> dict[str, Any]:
        return _recipe("adam", 5e-3, 4000, 16)


@dataclasses.dataclass(frozen=True)
class CNPConfig(ModelConfig):
    """Conditional neural process (--model=cnp)."""

    hidden_dim: int = _width(64)
    num_layers: int = _depth(3)
    min_std: float = option(0.01, "Floor of the predicted std.", above=0, below=1)

    @classmethod
    def defaults(cls, source: str) -> dict[str, Any]:
        return _recipe("muon", 5e-3, 4000, 16)


@dataclasses.dataclass(frozen=True)
class ANPConfig(CNPConfig):
    """Attentive neural process (--model=anp)."""

    num_layers: int = _depth(2)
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
    def defaults(cls, source: str) -> dict[str, Any]:
        return _recipe("muon", 5e-3, 3000, 16)


@dataclasses.dataclass(frozen=True)
class FeatureClassifierConfig(ModelConfig):
    """What the baseline classifiers share."""

    normalize: bool = option(True, "Scale each input to length 1, as suits embeddings.")
    dropout: float = option(0.1, "Dropout rate of the inputs.", at_least=0, below=1)
    label_smoothing: float = option(0.1, "Label smoothing.", at_least=0, below=1)

    @classmethod
    def recipe(cls) -> dict[str, Any]:
        """How to train on fixed features."""
        return _recipe("adam", 1e-3, 500, 8)

    @classmethod
    def defaults(cls, source: str) -> dict[str, Any]:
        if source in _IMAGE_SOURCES:
            # The backbone sets the cost, so the length of the run is that of any other model.
            return {"optimizer": "adam", "learning_rate": 1e-3, "weight_decay": 0.0, "dropout": 0.0}
        return cls.recipe() | ({"normalize": False, "dropout": 0.0} if source == "table" else {})


@dataclasses.dataclass(frozen=True)
class MAMLClassifierConfig(FeatureClassifierConfig):
    """MAML for classification (--model=maml)."""

    num_iters: int = _inner_steps(5)
    step_size: float = _step_size(10.0)

    @classmethod
    def recipe(cls) -> dict[str, Any]:
        return _recipe("adam", 1e-3, 500, 4)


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


@dataclasses.dataclass(frozen=True)
class MetaOptNetConfig(FeatureClassifierConfig):
    """MetaOptNet-SVM (--model=metaoptnet)."""

    num_iters: int = _inner_steps(30)
    svm_c: float = option(1.0, "The SVM's cost C of a margin violation.", above=0)
