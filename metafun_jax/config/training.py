"""Options of the optimiser, the training loop and evaluation."""

import dataclasses
import math
from typing import Literal

from metafun_jax.config.options import Options, Range, option
from metafun_jax.errors import MetaFunError

Checkpoint = Literal["best", "latest", "initial"]

JOB_OPTIONS = ("log_every", "max_minutes", "profile")  # These change no weight and no score.
MAX_LOGGED_ROWS = 50_000  # Every checkpoint holds all the rows before it.


@dataclasses.dataclass(frozen=True)
class TrainingConfig(Options):
    """Training."""

    steps: int = option(2000, "Training steps. Raise it to extend a run.", at_least=1)
    seed: int = option(0, "Seed of the weights, the episodes and the noise.", at_least=0)
    batch_size: int = option(16, "Episodes a step, over all devices.", at_least=1, below=65_537)
    optimizer: Literal["adam", "muon"] = option(
        "adam", "Optimiser. muon takes the hidden matrices, at 5 times the rate, and Adam the rest."
    )
    learning_rate: float = option(1e-3, "Peak learning rate.", above=0)
    schedule: Literal["cosine", "linear", "constant"] = option(
        "cosine", "Learning rate: a short warm-up and then a decay to zero, or constant."
    )
    clip_norm: float = option(1.0, "Largest gradient norm. 0 turns clipping off.", at_least=0)
    weight_decay: float = option(0.0, "Decoupled weight decay of the matrices.", at_least=0)
    average_decay: float = option(
        0.0,
        "Validate and keep a moving average of the weights, with this decay.",
        at_least=0,
        below=1,
    )
    compute_dtype: Literal["float32", "tensorfloat32", "bfloat16"] = option(
        "float32",
        "Precision of the matrix products in training on a GPU or TPU. Weights stay float32.",
    )
    eval_every: int = option(250, "Steps between validations.", at_least=1)
    eval_episodes: int = option(512, "Episodes in a validation.", at_least=2)
    patience: int = option(
        0,
        "Stop after this many validations with no new best. 0 never stops early.",
        at_least=0,
        needs={"train_on_val": (False,)},
    )
    checkpoint_every: int = option(1000, "Steps between checkpoints.", at_least=1)
    init_from: str = option("", "Fine-tune: start from this run's weights and preprocessing.")
    log_every: int = option(
        0,
        "Steps between rows of the loss, learning rate, gradient norm and speed in metrics.jsonl "
        "and TensorBoard. 0 writes a row only at each validation.",
        at_least=0,
    )
    max_minutes: float = option(
        0.0, "Save and exit with code 75 after this long. 0 sets no limit.", at_least=0
    )
    profile: bool = option(False, "Write a JAX trace of a few steps, for TensorBoard.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 < self.log_every < (least := math.ceil(self.steps / MAX_LOGGED_ROWS)):
            raise MetaFunError(
                f"--log_every={self.log_every} would put over {MAX_LOGGED_ROWS:,} rows in each "
                f"checkpoint; with --steps={self.steps} it must be at least {least}"
            )


@dataclasses.dataclass(frozen=True)
class EvalConfig(Options):
    """Evaluation. What is left unset is taken from the run."""

    data: str | None = option(None, "Other data of the same form to evaluate on.")
    split: Literal["test", "val", "train", "all"] = option(
        "test", "Which classes or tasks to use; all is for --data that the run has not seen."
    )
    episodes: int = option(10_000, "Episodes to score.", at_least=2, below=10_000_001)
    ways: int | None = option(None, "Classes in an episode.", at_least=2)
    shots: Range | None = option(None, "Context points per class or task.", at_least=1)
    queries: Range | None = option(
        None, "Target points per class or task. A table's tasks give up to 1,000.", at_least=1
    )
    num_iters: int | None = option(None, "Iterations T.", at_least=0, below=100_001)
    checkpoint: Checkpoint = option("best", "Which weights to score.")
