"""LEO's embeddings (Rusu et al., 2019): pickles that are read without running their code."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from metafun_jax.config import DataConfig
from metafun_jax.data.dataset import Dataset, Spec
from metafun_jax.data.features import Features, checked, feature_dataset
from metafun_jax.data.splits import SPLITS
from metafun_jax.errors import MetaFunError

# All that a pickle of plain arrays names, as NumPy 1 and 2 write it.
_ALLOWED = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
    ("_codecs", "encode"),
}


class ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it calls {module}.{name}, and only arrays are allowed")
        return super().find_class(module, name)


def load(config: DataConfig, spec: Spec | None) -> Dataset:
    folder = Path(config.argument)
    paths = {split: folder / f"{split}_embeddings.pkl" for split in SPLITS}
    if not paths["train"].is_file():
        raise MetaFunError(
            f"{paths['train']} does not exist; leo:DIR is a folder such as miniImageNet/center"
        )
    parts = [read_pickle(path).all_in(split) for split, path in paths.items() if path.exists()]
    return feature_dataset(parts, config, spec)


def read_pickle(path: Path) -> Features:
    with path.open("rb") as file:
        try:
            # latin1 is how NumPy reads the bytes in Python 2's pickles.
            content = ArrayUnpickler(file, encoding="latin1").load()
            keys, x = np.array(content["keys"]).astype(str), content["embeddings"]
            labels = np.array([key.split("-")[1] for key in keys])  # <id>-<class>-<file>
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise MetaFunError(
                f"{path} is not a pickle of LEO's embeddings ({error}); download it again"
            ) from None
    return checked(path, {"x": x, "y": labels, "names": keys})
