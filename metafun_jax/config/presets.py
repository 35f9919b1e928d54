"""The values of `--preset`."""

from typing import Any

from metafun_jax.config.sources import Task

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
            "start": "trend",
            "learn_prior": False,
            "unfamiliar": "ignore",
            "decoder": "conditioned",
            "damping": False,
            "linear_trend": False,
            "warm_starts": 0.0,
            "loss": "mse",
            "min_std": 0.1,
            "context_loss": True,
            "standardize": False,
            "empty_contexts": 0.0,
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
