"""What the benchmark measures: recipes on generated data, and the plain form of their models."""

import copy
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from metafun_jax import Categorical, Config, Gaussian, Model, StudentT, configure
from metafun_jax.cli import flags
from metafun_jax.config.resolve import TRAIN_OPTIONS
from metafun_jax.models.process import process_losses, process_of
from metafun_jax.models.wrappers import Wrapper

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))
from oracle import Plain  # noqa: E402

FEATURES = "--data={data}/features.npz"
TABLE = "--data={data}/table.csv --task_column=task"
RECIPES = {
    "tiered 1-shot": "--flagfile={paper}/tiered_1shot_attention.flags " + FEATURES,
    "tiered 5-shot": "--flagfile={paper}/tiered_5shot_kernel.flags " + FEATURES,
    "sinusoid, conditioned": "--flagfile={paper}/sinusoid.flags",
    "sinusoid, hypernetwork": "--flagfile={paper}/sinusoid_hypernetwork.flags",
    "default, features": FEATURES,
    "default, sinusoid": "--data=sinusoid",
    "default, GP": "--data=gp:rbf",
    "default, table": TABLE + " --x_columns=a,b,c --y_columns=y",
    "default, table of classes": TABLE + " --x_columns=a,b,c --label_column=kind",
    "default, forecast": TABLE + " --order_column=day --x_columns=day,a --y_columns=y",
    "default, Conv-4": "--data={data}/images",
}


def recipes(folder: Path, only: str, extra: list[str]) -> Iterator[tuple[str, Config]]:
    """Those whose names match `only`, with the `extra` flags. Their data is written to `folder`."""
    _write_data(folder)
    for name, recipe in RECIPES.items():
        if re.search(only, name):
            given = [flag.format(data=folder, paper=HERE / "paper") for flag in recipe.split()]
            yield (
                name,
                configure(workdir=folder / name, **flags.parse(TRAIN_OPTIONS, given + extra)),
            )


def _write_data(folder: Path) -> None:
    random = np.random.default_rng(0)
    group, place = np.divmod(np.arange(10_000), 100)
    x = random.normal(size=(100, 640))[group] + 2 * random.normal(size=(len(group), 640))
    np.savez(folder / "features.npz", x=x.astype(np.float32), y=group)

    table = pd.DataFrame(x[:, :3], columns=["a", "b", "c"]).assign(task=group, day=place)
    y = table.a + np.sin(place / 5) + x[:, 3]
    table = table.assign(y=y, kind=np.where(y > 1, "high", "low"))
    table.to_csv(folder / "table.csv", index=False)

    for index in range(1000):
        path = folder / "images" / str(index % 50) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (32, 32, 3), np.uint8)).save(path)


def plain_form(model: Model) -> Model:
    """The same model, with MetaFun itself written straight from the equations."""
    if not isinstance(model, Wrapper):
        return _PlainModel(model)
    outer = copy.copy(model)
    outer.inner, outer.objective = plain_form(model.inner), None
    return outer


class _PlainModel(Wrapper):
    """The tests' oracle behind the interface of a model. All its work waits for the targets."""

    def __init__(self, inner):
        super().__init__(inner)
        self.objective = None

    def adapt_task(self, context, num_iters, history, key):
        return context, None

    def predict_task(self, memory, adapted, x, key):
        ways = None if memory.class_mask is None else len(memory.class_mask)
        output = Plain(self.inner).predict(memory.x, memory.y, x, ways, memory.mask)
        if ways:
            return Categorical(output)
        if process_of(self.inner):
            return StudentT(*output)
        return Gaussian(*output[: 2 if self.inner.config.loss == "gaussian" else 1])

    def task_loss(self, episode, key):
        if not process_of(self.inner):
            return Plain(self.inner).task_loss(episode, key)
        own = process_losses(self.inner.process, episode)
        return own + Plain(self.inner.with_frozen_process()).task_loss(episode, key)

    def penalty(self):
        return Plain(self.inner).penalty()
