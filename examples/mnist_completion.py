"""Completing digits from a few of their pixels, with a Bernoulli likelihood.

Each image is a task: a function from a pixel's coordinates to its intensity. The data is a
Keras-style mnist.npz, whose x_train and x_test hold 28 x 28 images with values from 0 to 255.

python examples/mnist_completion.py mnist.npz runs/mnist
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import metafun_jax
from metafun_jax import Episode

SIDE = 28
PIXELS = (np.indices((SIDE, SIDE), np.float32).reshape(2, -1).T - 13.5) / 8  # A std of about 1.
SIZES = (10, 30, 80, 200)  # The contexts to score and draw. Training has up to the last.
TARGETS = 128


def episodes_of(splits):
    """An `episode_fn` that draws some pixels of one image as the context, and others as targets."""

    def episode_fn(key, split):
        image_key, order_key, size_key = jax.random.split(key, 3)
        image = jax.random.choice(image_key, splits[split]) / 255
        order = jax.random.permutation(order_key, len(PIXELS))
        x, y = jnp.asarray(PIXELS)[order], image[order]
        most = SIZES[-1]
        # Small contexts are drawn more often, as they leave more to be learned.
        mask = jnp.arange(most) <= most * jax.random.uniform(size_key) ** 1.5
        return Episode(x[:most], y[:most], x[-TARGETS:], y[-TARGETS:], context_mask=mask)

    return episode_fn


def complete(predictor, images, size):
    """Returns which pixels were shown, the completed images, and the loss on the other pixels."""
    rng = np.random.default_rng(0)  # With one seed, a larger context holds the smaller ones.
    shown = np.array([rng.permutation(len(PIXELS)) < size for _ in images])
    completed, losses = [], []
    for image, seen in zip(images, shown, strict=True):
        prediction = predictor.predict(PIXELS[seen], image[seen], PIXELS)
        completed.append(prediction.mean)
        losses.append(-prediction.log_prob(image)[~seen].mean())
    return shown, np.array(completed), float(np.mean(losses))


def draw(images, results, path, digits=10):
    """A column for each digit. The rows are each context and its completion, then the truth."""
    rows = {}
    for size, (shown, completed, _) in results.items():
        rows[f"{size} pixels"] = np.where(shown[..., None], images, [0.25, 0.4, 0.7])
        rows[f"from {size}"] = completed.repeat(3, -1)
    rows["truth"] = images.repeat(3, -1)
    figure = Figure(figsize=(0.6 * digits + 1, 0.6 * len(rows)), layout="constrained")
    for axis, (name, row) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        tiles = row[:digits].reshape(-1, SIDE, SIDE, 3)
        spaced = np.pad(tiles, [(0, 0), (0, 0), (1, 1), (0, 0)], constant_values=1)
        axis.imshow(np.hstack(spaced), interpolation="nearest")
        axis.set(xticks=[], yticks=[], frame_on=False)
        axis.set_ylabel(name, rotation=0, ha="right", va="center")
    figure.savefig(path, dpi=110, bbox_inches="tight")


def main(data, workdir, **flags):
    """Trains, draws completion.png, and returns cross-entropies on up to 1,000 test digits."""
    with np.load(data) as file:
        train, test = (file[name].reshape(-1, len(PIXELS), 1) for name in ("x_train", "x_test"))
    val, train = np.split(train, [len(train) // 20])
    flags = {"steps": 6000, "batch_size": 8, "num_iters": 3, "eval_every": 1000} | flags
    config = metafun_jax.configure(
        workdir=workdir,
        data="custom:regression",
        loss="bernoulli",
        standardize=False,
        input_decay=0,  # There are many tasks, and where a pixel lies says much about it.
        **flags,
    )
    metafun_jax.train(config, episode_fn=episodes_of({"train": train, "val": val}))

    predictor, images = metafun_jax.load(workdir), test[:1000] / 255
    results = {size: complete(predictor, images, size) for size in SIZES}
    draw(images, results, Path(workdir) / "completion.png")
    mean = np.clip(train.mean(0) / 255, 1e-6, 1 - 1e-6)
    blind = -np.mean(images * np.log(mean) + (1 - images) * np.log1p(-mean))
    return {"mean image": blind} | {f"{size} pixels": each[2] for size, each in results.items()}


if __name__ == "__main__":
    for name, loss in main(*sys.argv[1:]).items():
        print(f"{name}: {loss:.4f} nats a pixel")
