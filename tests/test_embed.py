"""`metafun embed`, with tiny encoders that are built here. Most tests need the embed extra."""

import numpy as np
import pytest
from helpers import as_flags
from PIL import Image

from metafun_jax.config import DataConfig
from metafun_jax.data.features import read_features
from metafun_jax.data.sources import load_dataset

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "green", "blue"]


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    root = tmp_path_factory.mktemp("encoders")
    torch.manual_seed(0)
    # A classifier's checkpoint has no pooler, and loading it draws one at random.
    config = transformers.ViTConfig(image_size=16, patch_size=8, **SIZES)
    transformers.ViTForImageClassification(config).save_pretrained(root / "image")
    transformers.ViTImageProcessorPil(size=16).save_pretrained(root / "image")
    config = transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=8, **SIZES)
    transformers.BertModel(config).save_pretrained(root / "text")
    vocab = {word: index for index, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocab=vocab).save_pretrained(root / "text")
    return root


@pytest.fixture
def embed(cli, tmp_path):
    """Gives the file's features, or the error message."""

    def run(data, encoder, output="out.npz", **options):
        flags = {"data": data, "encoder": encoder, "output": tmp_path / output} | options
        code, _, said = cli("embed", *as_flags(flags))
        return said if code else read_features(tmp_path / output)

    return run


def test_image_folders_keep_names_labels_and_splits(encoders, embed, tmp_path):
    for name in ("train/red", "train/blue", "test/green"):
        (folder := tmp_path / "data" / name).mkdir(parents=True)
        Image.new("RGB", (20, 30), folder.name).save(folder / "1.png")
    features = embed(tmp_path / "data", encoders / "image", batch_size=2)
    assert features.names.tolist() == ["test/green/1.png", "train/blue/1.png", "train/red/1.png"]
    assert features.y.tolist() == ["green", "blue", "red"]
    assert features.encoder == str(encoders / "image")
    dataset = load_dataset(DataConfig(str(features.path)))
    assert dataset.summary == ("train: 2 rows, 2 classes", "test: 1 rows, 1 classes")

    red = embed(tmp_path / "data/train/red", encoders / "image", "red.npz", image_size=16)
    assert red.y is None and red.encoder.endswith("--image_size=16")
    assert np.isclose(features.x, red.x, atol=1e-5).all(-1).tolist() == [False, False, True]
    assert "cannot encode these images" in embed(tmp_path / "data", encoders / "text", "no.npz")


def test_texts_are_mean_pooled_in_their_own_order(encoders, embed, tmp_path):
    import torch
    import transformers

    table = tmp_path / "texts.csv"
    table.write_text(f"id,text,kind\n007,{'red ' * 20},NA\n8,blue,b\n9,green red,b\n")
    features = embed(table, encoders / "text", label_column="kind", name_column="id")
    assert (features.names.tolist(), features.y.tolist()) == (["007", "8", "9"], ["NA", "b", "b"])
    model = transformers.BertModel.from_pretrained(encoders / "text")
    for row, tokens in enumerate([[2, *[5] * 6, 3], [2, 7, 3], [2, 6, 5, 3]]):
        expected = model(torch.tensor([tokens])).last_hidden_state[0].mean(0).detach()
        np.testing.assert_allclose(features.x[row], expected, atol=1e-5)

    bare = embed(table, encoders / "text", "bare.npz", text_column="text")
    assert bare.y is None and bare.names.tolist() == [2, 3, 4]
    assert "cannot be loaded" in embed(table, tmp_path, "no.npz", text_column="text")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--text_column is required"),
        ({"text_column": "words"}, "no column 'words'"),
        ({"text_column": "text", "label_column": "kind"}, "is empty"),
        ({"text_column": "text", "split_column": "text"}, "is not train, val or test"),
        ({"image_size": 32}, "--image_size has no effect"),
        ({"output": "out.csv"}, "must be an .npz"),
        ({"output": "old.npz"}, "already exists"),
    ],
)
def test_bad_input_is_refused_before_an_encoder_is_loaded(embed, tmp_path, options, message):
    (tmp_path / "texts.csv").write_text("text,kind\nred,a\nblue,\n")
    (tmp_path / "old.npz").touch()
    assert message in embed(tmp_path / "texts.csv", tmp_path, **options)
