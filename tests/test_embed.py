"""`metafun embed`, with tiny encoders and a real one. Most tests need the embed extra."""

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
    pytest.importorskip("sentence_transformers")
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


def test_a_text_model_keeps_its_own_pooling_prompt_and_length(encoders, embed, tmp_path):
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(
        str(encoders / "text"), prompts={"own": "green "}, default_prompt_name="own"
    )
    model[1].pooling_mode, model.max_seq_length = "cls", 5
    model.save(str(tmp_path / "own"), create_model_card=False)
    (table := tmp_path / "texts.csv").write_text("text\nred blue red blue\n")
    plain = transformers.BertModel.from_pretrained(encoders / "text")
    for prompt, tokens in (("", [2, 6, 5, 7, 3]), ("blue ", [2, 7, 5, 7, 3])):
        features = embed(table, tmp_path / "own", f"{prompt}out.npz", prompt=prompt)
        expected = plain(torch.tensor([tokens])).last_hidden_state[:, 0].detach()
        np.testing.assert_allclose(features.x, expected, atol=1e-5)
        assert features.encoder.endswith(f"--prompt='{prompt or 'green '}' (cls)")


def test_a_real_model_gives_its_published_use(encoders, embed, tmp_path):
    import huggingface_hub
    import torch
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except OSError:
        pytest.skip("the model cannot be downloaded")
    texts = [
        "my card was stolen",
        "someone took my card",
        "what is the rate " * 70 + "of fish " * 99,
    ]
    (table := tmp_path / "texts.tsv").write_text("\n".join(["text", *texts]))
    features = embed(table, name)
    # Its authors cut texts at 256 tokens, take the mean over tokens, and scale that to length 1.
    model = transformers.AutoModel.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for row, text in zip(features.x, texts, strict=True):
        tokens = tokenizer(text, truncation=True, max_length=256, return_tensors="pt")
        mean = model(**tokens).last_hidden_state[0].mean(0).detach()
        np.testing.assert_allclose(row, mean / torch.linalg.norm(mean), atol=1e-5)
    assert features.encoder == name and features.x[0] @ features.x[1] > 0.7


@pytest.fixture
def embed_image(encoders, embed, tmp_path):
    """Saves a model, and gives the features of an image beside the pixels that it should read."""
    import torch
    import transformers

    def run(model, side=16, **options):
        model.eval().save_pretrained(tmp_path / "model")
        transformers.ViTImageProcessorPil(size=16).save_pretrained(tmp_path / "model")
        pixels = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
        (tmp_path / "data").mkdir()
        Image.fromarray(pixels).save(tmp_path / "data/1.png")
        scaled = torch.tensor(pixels / 127.5 - 1, dtype=torch.float32).permute(2, 0, 1)[None]
        return embed(tmp_path / "data", tmp_path / "model", **options), scaled

    with torch.no_grad():
        yield run


@pytest.mark.parametrize("kind", ["ViTMAE", "IJepa"])
def test_image_models_with_no_pooler_are_used_as_their_authors_do(embed_image, kind):
    import transformers

    config = getattr(transformers, f"{kind}Config")(
        image_size=16, patch_size=4, initializer_range=0.5, **SIZES
    )
    features, pixels = embed_image(model := getattr(transformers, f"{kind}Model")(config))
    model.config.mask_ratio = 0.0
    tokens = model(pixels).last_hidden_state
    expected = tokens.mean(1) if kind == "IJepa" else tokens[:, 0]
    assert tokens.shape[1] >= 16
    np.testing.assert_allclose(features.x, expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["ViT", "CLIP"])
def test_another_image_size_stretches_the_position_embeddings(embed_image, kind):
    import transformers

    vision = {"image_size": 16, "patch_size": 8, **SIZES}
    if kind == "ViT":
        model = transformers.ViTModel(transformers.ViTConfig(**vision))
    else:
        model = transformers.CLIPModel(
            transformers.CLIPConfig(text_config=SIZES, vision_config=vision)
        )
    features, pixels = embed_image(model, 32, image_size=32)
    forward = getattr(model, "get_image_features", model)
    expected = forward(pixels, interpolate_pos_encoding=True).pooler_output
    np.testing.assert_allclose(features.x, expected, atol=1e-5)


def test_a_model_with_nothing_for_a_whole_image_is_refused(embed_image):
    import transformers

    sizes = {"depths": [1], "sr_ratios": [1], "hidden_sizes": [8], "num_attention_heads": [1]}
    config = transformers.SegformerConfig(num_encoder_blocks=1, **sizes)
    assert (
        "no pooled output and no class token" in embed_image(transformers.SegformerModel(config))[0]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--text_column is required"),
        ({"text_column": "words"}, "no column 'words'"),
        ({"text_column": "text", "label_column": "kind"}, "is empty"),
        ({"text_column": "text", "split_column": "text"}, "must be train, val or test"),
        ({"image_size": 32}, "--image_size has no effect"),
        ({"output": "out.csv"}, "must be an .npz"),
        ({"output": "old.npz"}, "already exists"),
    ],
)
def test_bad_input_is_refused_before_an_encoder_is_loaded(embed, tmp_path, options, message):
    (tmp_path / "texts.csv").write_text("text,kind\nred,a\nblue,\n")
    (tmp_path / "old.npz").touch()
    assert message in embed(tmp_path / "texts.csv", tmp_path, **options)
