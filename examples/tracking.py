"""Sending a run's metrics to Weights & Biases, and stopping once the model is good enough.

pip install wandb && python examples/tracking.py runs/tracked
"""

import sys

import wandb

import metafun_jax


def main(workdir, good_enough=0.3, **flags):
    config = metafun_jax.configure(workdir=workdir, **{"log_every": 50} | flags)
    with wandb.init(project="metafun", config=config.options()) as tracker:

        def callback(row):
            tracker.log(row, step=row["step"])
            # Only validation rows have scores. True stops the run.
            return "val_mse" in row and row["val_mse"] < good_enough

        return metafun_jax.train(config, callback=callback)


if __name__ == "__main__":
    print("stopped at step", main(sys.argv[1]).step)
