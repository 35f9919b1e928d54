"""The table of models, the defaults for each kind of data, and the presets."""

from typing import Any

from metafun_jax.config import baselines
from metafun_jax.config.data import Task
from metafun_jax.config.metafun import ClassifierConfig, ModelConfig, RegressorConfig

MODEL_CONFIGS: dict[str, dict[Task, type[ModelConfig]]] = {
    "metafun": {"regression": RegressorConfig, "classification": ClassifierConfig},
    "maml": {
        "regression": baselines.MAMLRegressorConfig,
        "classification": baselines.MAMLClassifierConfig,
    },
    "cnp": {"regression": baselines.CNPConfig},
    "anp": {"regression": baselines.ANPConfig},
    "protonet": {"classification": baselines.ProtoNetConfig},
    "leo": {"classification": baselines.LEOConfig},
    "metaoptnet": {"classification": baselines.MetaOptNetConfig},
}

_FEATURES: dict[str, Any] = {
    "queries": 10,
    "steps": 1000,
    "batch_size": 8,
    "optimizer": "adam",
    "learning_rate": 1e-2,
    "eval_every": 100,
    "eval_episodes": 1000,
}
_IMAGES: dict[str, Any] = {
    "queries": 5,
    "steps": 4000,
    "batch_size": 2,
    "optimizer": "muon",
    "learning_rate": 2e-2,
    "weight_decay": 0.02,
    "eval_every": 500,
    "eval_episodes": 300,
    "augment": "warp_mirror",
}
_OMNIGLOT = _IMAGES | {
    "image_size": 28,
    "augment": "warp",
    "ways": 20,
    "shots": 1,
    "queries": 2,
    "steps": 15_000,
    "eval_every": 1500,
    "eval_episodes": 500,
}

# For a table whose classes come at their natural frequencies. Episodes have all of a task's.
SAMPLED = {"frequencies": "natural", "ways": 10_000, "shots": "2:128", "queries": 64}

DATA_DEFAULTS: dict[tuple[str, Task], dict[str, Any]] = {
    ("sinusoid", "regression"): {
        "shots": "1:12",
        "queries": 16,
        "steps": 12_000,
        "eval_every": 1000,
        "checkpoint_every": 2000,
    },
    ("gp", "regression"): {
        "shots": "3:46",
        "queries": "3:46",
        "max_points": 49,
        "steps": 30_000,
        "eval_every": 2000,
        "eval_episodes": 4096,  # Rare bad episodes would decide among fewer.
        "checkpoint_every": 2000,
    },
    ("table", "regression"): {
        "shots": "1:16",
        "queries": 32,
        "steps": 3000,
        "weight_decay": 0.1,
        "eval_every": 150,  # Noisy tables overfit early.
    },
    ("table", "classification"): _FEATURES,
    ("features", "classification"): _FEATURES,
    ("leo", "classification"): _FEATURES,
    ("images", "classification"): _IMAGES,
    ("tfds", "classification"): _IMAGES,
    ("omniglot", "classification"): _OMNIGLOT,
}

_PAPER = {
    "num_iters": 3,
    "repr_dim": 128,
    "hidden_dim": 128,
    "num_layers": 3,
    "initial": "zero",
    "pooling": "attention",
    "embedding_layers": 1,
    "update": "neural",
    "step_size": 0.1,
    "anytime": False,
    "l2_weight": 0.0,
    "optimizer": "adam",
    "learning_rate": 1e-4,
    "schedule": "constant",
    "clip_norm": 0.0,
    "weight_decay": 0.0,
    "average_decay": 0.0,
    "patience": 0,
}

# Frozen: the paper's flag files and the golden tests rest on these values.
PRESETS: dict[str, dict[Task, dict[str, Any]]] = {
    "paper": {
        "regression": {
            **_PAPER,
            "batch_size": 16,
            "decoder": "conditioned",
            "damping": False,
            "linear_trend": False,
            "warm_starts": 0.0,
            "loss": "mse",
            "min_std": 0.1,
            "context_loss": True,
            "standardize": False,
        },
        "classification": {
            **_PAPER,
            "batch_size": 12,
            "metric": False,
            "decoder": "linear_weights",
            "dropout": 0.0,
            "label_smoothing": 0.0,
            "orthogonality_weight": 0.0,
        },
    }
}
