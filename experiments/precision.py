"""Scores a default run with its products rounded as an accelerator's are, emulated on the CPU.

Flags go to `train`, as in `python experiments/precision.py --data=features.npz`.
"""

import sys
import tempfile
from pathlib import Path

import jax

from metafun_jax import configure, evaluate, train
from metafun_jax.cli import flags
from metafun_jax.config.resolve import TRAIN_OPTIONS

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from rounding import rounding_like

# The device, --compute_dtype, and the precision of evaluation, which by default is full.
CASES = {
    "CPU": ("cpu", "float32", None),
    "TPU": ("tpu", "float32", None),
    "TPU, evaluated at JAX's default precision": ("tpu", "float32", "bfloat16"),
    "TPU, trained in bfloat16": ("tpu", "bfloat16", None),
    "GPU, trained in tensorfloat32": ("gpu", "tensorfloat32", None),
}
METRICS = ("accuracy", "log_loss", "mse", "log_likelihood", "coverage_90")


def main() -> None:
    options = flags.parse(TRAIN_OPTIONS, sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        for name, (device, dtype, precision) in CASES.items():
            workdir = Path(folder, f"{device}_{dtype}")
            with rounding_like(device):
                train(configure(workdir=workdir, compute_dtype=dtype, **options))
                with jax.default_matmul_precision(precision):
                    scores = evaluate(workdir, shots=5)
            figures = (f"{metric} {scores[metric]:.4g}" for metric in METRICS if metric in scores)
            print(f"{name}: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
