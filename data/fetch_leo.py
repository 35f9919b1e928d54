"""Fetches LEO's miniImageNet and tieredImageNet embeddings (Rusu et al., 2019)."""

import argparse
import tempfile
import zipfile
from pathlib import Path

import pooch

from metafun_jax.cli.main import plain_errors
from metafun_jax.errors import MetaFunError

URL = "https://storage.googleapis.com/leo-embeddings/embeddings.zip"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="New folder to unpack into.")
    parser.add_argument("--source", type=Path, help="embeddings.zip, if you already have it.")
    options = parser.parse_args()
    if options.output.exists():
        raise MetaFunError(f"{options.output} already exists; choose a new folder")
    with tempfile.TemporaryDirectory(dir=options.output.parent) as scratch:
        source = options.source or pooch.retrieve(URL, None, path=scratch)
        try:
            with zipfile.ZipFile(source) as archive:
                archive.extractall(Path(scratch, "unpacked"))
        except zipfile.BadZipFile as error:
            raise MetaFunError(f"{source} is not a whole archive ({error}); try again") from None
        Path(scratch, "unpacked").rename(options.output)
    for path in sorted(options.output.rglob("train_embeddings.pkl")):
        print(f"--data=leo:{path.parent}")


if __name__ == "__main__":
    with plain_errors():
        main()
