"""Scores a run on the 20 within-alphabet one-shot runs of Lake et al. (2015).

Their alphabets are those of the evaluation set, so train on the background set alone:

    unzip images_background.zip
    metafun train --workdir=runs/lake --data=images_background \\
        --flagfile=experiments/omniglot_background.flags
    python experiments/omniglot_runs.py runs/lake all_runs.zip
"""

import argparse
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

import metafun_jax
from metafun_jax.cli.main import plain_errors
from metafun_jax.console import say
from metafun_jax.data.images.pixels import open_image
from metafun_jax.errors import MetaFunError
from metafun_jax.predictor import Predictor


def run_errors(predictor: Predictor, archive: zipfile.ZipFile) -> list[float]:
    """Each line of a run's class_labels.txt names a test image and its training image."""

    def images(names: tuple[str, ...]) -> list[Image.Image]:
        return [open_image(archive.open(name), name, predictor.spec.x_shape[0]) for name in names]

    errors = []
    for name in sorted(archive.namelist()):
        if name.endswith("/class_labels.txt"):
            pairs = map(str.split, archive.read(name).decode().splitlines())
            targets, context = zip(*pairs, strict=True)
            labels = np.arange(len(context))
            predicted = predictor.predict(images(context), labels, images(targets)).labels
            errors.append(np.mean(predicted != labels))
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workdir")
    parser.add_argument("all_runs", type=Path, help="The publisher's all_runs.zip.")
    options = parser.parse_args()
    if not zipfile.is_zipfile(options.all_runs):
        raise MetaFunError(f"{options.all_runs} is not a zip archive; download it again")
    predictor = metafun_jax.load(options.workdir)
    if predictor.config.data.source.name == "omniglot":
        say("warning: the Vinyals split trains on some of these characters, so this score leaks")
    with zipfile.ZipFile(options.all_runs) as archive:
        errors = run_errors(predictor, archive)
    print(f"error {np.mean(errors):.2%} over {len(errors)} runs")


if __name__ == "__main__":
    with plain_errors():
        main()
