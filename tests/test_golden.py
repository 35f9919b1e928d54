"""Outputs, loss and gradients against the authors' TensorFlow code, from any file in golden/."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import assert_close, structure
from oracle import Plain

from metafun_jax import Episode

FILES = sorted(Path(__file__).with_name("golden").glob("*.npz"))
VALUES = {
    "r0": "encoder.initial.vector",
    "alpha": "encoder.step_size",
    "gradient_scale": "encoder.update.scale",
    "kernel/sigma": "encoder.pooling.sigma",
    "kernel/lengthscale": "encoder.pooling.lengthscale",
}
NETWORKS = {
    "r0_mlp": "encoder.initial.mlp",
    "embed": "encoder.pooling.embedding",
    "update": "encoder.update.mlp",
    "update_m": "encoder.update.message",
    "update_pos": "encoder.update.positive",
    "update_neg": "encoder.update.negative",
    "predictor": "decoder",
    "decoder": "decoder.mlp",
}


class Golden:
    def __init__(self, path):
        self.file = dict(np.load(path))
        self.config = json.loads(str(self.file["config"]))
        self.ways = self.config.get("ways")
        self.task = [self.file[n] for n in ("x_context", "y_context", "x_target", "y_target")]

    def structure(self, **options):
        x, y = self.task[:2]
        return structure(self.config["task"], x.shape[-1], y.shape[-1], **self._options(options))

    def arrays(self, prefix):
        """The file's weights or gradients, under our names and in our shapes."""
        shapes = {name: array.shape for name, array in self.structure().shapes.items()}
        # The authors have a row of scales for each class, which broadcasting accepts.
        shapes["encoder.update.scale"] = (-1, self.config["repr_dim"])
        named = {
            self._our_name(name.removeprefix(prefix)): array
            for name, array in self.file.items()
            if name.startswith(prefix)
        }
        return {name: array.reshape(shapes[name]) for name, array in named.items()}

    def episode(self):
        masks = (np.ones(len(x), bool) for x in self.task[::2])
        return Episode(*self.task, *masks, self.ways and np.ones(self.ways, bool))

    def _options(self, options):
        return {name: value for name, value in self.config.items() if name != "task"} | options

    def _our_name(self, name):
        if name in VALUES:
            return VALUES[name]
        network, index, kind = name.split("/")
        linear = network == "decoder" and self.config["decoder"] == "linear_weights"
        layer = "decoder.layer" if linear else f"{NETWORKS[network]}.layers.{index}"
        return f"{layer}.{'kernel' if kind == 'w' else 'bias'}"


@pytest.fixture(params=FILES, ids=lambda path: path.stem)
def golden(request):
    return Golden(request.param)


def test_golden_files_are_present():
    assert len(FILES) >= 7


def test_golden_outputs(golden):
    # A model trained on squared error gives no std, but its decoder has one to compare.
    build, file, ways = golden.structure(loss="gaussian"), golden.file, golden.ways

    @jax.jit
    def both(weights, *task):
        model = build(weights)
        return model(*task, ways=ways, history=not ways), Plain(model).predict(
            *task, ways, history=not ways
        )

    for prediction in both(golden.arrays("param/"), *golden.task[:3]):
        assert_close(prediction, file["logits"] if ways else (file["mean"], file["std"]))


def test_golden_loss_and_gradients(golden):
    build, weights = golden.structure(), golden.arrays("param/")
    assert weights.keys() == build.shapes.keys()
    loss, gradients = jax.jit(jax.value_and_grad(lambda w, e: build(w).loss(e)))(
        weights, golden.episode()
    )
    assert_close(loss, golden.file["loss"])
    expected = golden.arrays("grad/")
    assert expected.keys() == gradients.keys()
    for name, reference in expected.items():
        used = ~np.isnan(reference)
        assert_close(np.asarray(gradients[name])[used], reference[used])
