"""Builds DINOv2 features of CIFAR-100 (Krizhevsky, 2009), split as CIFAR-FS (Bertinetto et al.)."""

import argparse
import collections
import tarfile
import tempfile
from pathlib import Path

import pooch
from PIL import Image

from metafun_jax.cli.main import plain_errors
from metafun_jax.config.embedding import EmbedConfig
from metafun_jax.data.embedding.embed import embed
from metafun_jax.data.leo import ArrayUnpickler

URL = "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz"
SHA256 = "85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7"
IMAGES_PER_CLASS = 200
HELD_OUT = {
    "val": """beaver beetle butterfly camel cattle crab crocodile flatfish lamp maple_tree
        motorcycle otter sea shark television tractor""",
    "test": """baby bed bicycle chimpanzee fox leopard man pickup_truck plain poppy rocket rose
        snail sweet_pepper table telephone wardrobe whale woman worm""",
}


def write_folders(source: Path, root: Path) -> None:
    """The first training images of each class, as root/SPLIT/CLASS/INDEX.png."""
    with tarfile.open(source) as archive:
        meta, train = (
            ArrayUnpickler(
                archive.extractfile(f"cifar-100-python/{name}"), encoding="latin1"
            ).load()
            for name in ("meta", "train")
        )
    split_of = {name: split for split, names in HELD_OUT.items() for name in names.split()}
    counts = collections.Counter()
    for index, (pixels, label) in enumerate(zip(train["data"], train["fine_labels"], strict=True)):
        name = meta["fine_label_names"][label]
        counts[name] += 1
        if counts[name] <= IMAGES_PER_CLASS:
            folder = root / split_of.get(name, "train") / name
            folder.mkdir(parents=True, exist_ok=True)
            image = Image.fromarray(pixels.reshape(3, 32, 32).transpose(1, 2, 0))
            image.save(folder / f"{index:05}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="New .npz file to write.")
    parser.add_argument("--source", type=Path, help="cifar-100-python.tar.gz, if you have it.")
    parser.add_argument("--encoder", default="facebook/dinov2-small")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_folders(options.source or Path(pooch.retrieve(URL, SHA256)), Path(folder))
        embed(EmbedConfig(folder, options.encoder, options.output, image_size=112))


if __name__ == "__main__":
    with plain_errors():
        main()
