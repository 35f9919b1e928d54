"""Real prepared TFDS data sets, built here without TensorFlow or a network."""

import io
import os

import numpy as np
import pytest
from PIL import Image

from metafun_jax.config import DataConfig
from metafun_jax.data.sources import load_dataset
from metafun_jax.errors import MetaFunError

os.environ["NO_GCE_CHECK"] = "true"
tfds = pytest.importorskip("tensorflow_datasets")

NAMES = [f"class {number}" for number in range(6)]


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """Builds a set whose TFDS splits hold two examples of each class, and gives its config."""
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))

    def build(feature, make, file_format="array_record", supervised_keys=None):
        with tfds.core.registered.skip_registration():

            class Tiny(tfds.core.GeneratorBasedBuilder):
                VERSION = tfds.core.Version("1.0.0")

                def _info(self):
                    features = {"input": feature, "label": tfds.features.ClassLabel(names=NAMES)}
                    return tfds.core.DatasetInfo(
                        builder=self,
                        features=tfds.features.FeaturesDict(features),
                        supervised_keys=supervised_keys,
                    )

                def _split_generators(self, dl_manager):
                    return {name: self._generate_examples() for name in ("train", "test", "small")}

                def _generate_examples(self):
                    for index, label in enumerate([*range(6), *range(6), -1]):
                        yield index, {"input": make(max(label, 0)), "label": label}

        Tiny(data_dir=tmp_path, file_format=file_format).download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
        return DataConfig("tfds:tiny", ways=2, image_size=16)

    return build


def assert_split_by_class(config, shape):
    """Each input is 40 times its class number."""
    dataset = load_dataset(config)
    assert dataset.spec.x_shape == shape
    levels = [dataset.sampler(name, config).x.reshape(2, -1) for name in ("train", "val", "test")]
    assert [np.unique(rows).tolist() for rows in sorted(np.concatenate(levels), key=np.max)] == [
        [40 * number] for number in range(6)
    ]
    assert dataset.summary[0] == "train: 8 rows, 2 classes"


def test_images(prepare, capsys):
    def png(label):  # TFDS needs TensorFlow to encode an array.
        Image.new("RGB", (5 + label, 9), (40 * label,) * 3).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    config = prepare(
        tfds.features.Image(shape=(None, None, 3)),
        png,
        supervised_keys=("input", "label"),
    )
    assert_split_by_class(config, (16, 16, 1))
    said = capsys.readouterr().err
    assert "with no label: 2 examples" in said and "'small'" in said


def test_every_mode_gives_its_colour(prepare):
    green, white = Image.new("RGB", (8, 8), (0, 255, 0)), Image.new("1", (8, 8), 1)

    def encoded(label):
        image = (white, green.quantize(), green.convert("CMYK"))[label % 3]
        image.save(file := io.BytesIO(), "JPEG" if image.mode == "CMYK" else "PNG")
        return file.getvalue()

    config = prepare(tfds.features.Image(shape=(None, None, 3)), encoded)
    dataset = load_dataset(config)
    colours = dataset.sampler("all", config).x.mean((1, 2))
    np.testing.assert_allclose(colours[::4], [(255,) * 3, (0, 255, 0), (0, 255, 0)] * 2, atol=2)


def test_features_in_parquet(prepare):
    feature = tfds.features.Tensor(shape=(3,), dtype=np.float32)
    config = prepare(feature, lambda label: np.full(3, 40 * label, np.float32), "parquet")
    assert_split_by_class(config, (3,))


def test_text_and_missing_sets_are_refused(prepare):
    with pytest.raises(MetaFunError, match="for text, use `metafun embed`"):
        load_dataset(prepare(tfds.features.Text(), str))
    with pytest.raises(MetaFunError, match="tfds build absent"):
        load_dataset(DataConfig("tfds:absent"))
