"""Reading images, class folders and Omniglot."""

import hashlib
import http.server
import io
import struct
import threading
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from metafun_jax.config import DataConfig
from metafun_jax.data.dataset import Spec
from metafun_jax.data.images import omniglot, pixels
from metafun_jax.data.images.folders import labelled, list_images
from metafun_jax.data.sources import encode_inputs, load_dataset
from metafun_jax.errors import MetaFunError

SPEC = Spec("classification", (16, 16, 3), format={"kind": "images"})
SHARED = Path(__file__).parents[2] / "shared/data/omniglot"


def folder(root, *names, colour=(200, 0, 0)):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9, 5), colour).save(root / name, "PNG")
    return root


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("colour.jpg", Image.new("RGB", (300, 90), (200, 100, 50)), (200, 100, 50)),
        ("grey.png", Image.new("L", (5, 7), 77), (77, 77, 77)),
        ("bits.png", Image.new("1", (5, 7), 1), (255, 255, 255)),
        ("deep.png", Image.new("I;16", (5, 7), 100 * 256), (100, 100, 100)),
        ("twelve_bits.png", Image.new("I;16", (5, 7), 100 * 16), (100, 100, 100)),
        ("eight_bits.png", Image.new("I;16", (5, 7), 100), (100, 100, 100)),
        ("clear.png", Image.new("RGBA", (5, 7), (255, 0, 0, 0)), (128, 128, 128)),
        ("palette.png", Image.new("RGB", (5, 7), (0, 255, 0)).quantize(), (0, 255, 0)),
        ("print.jpg", Image.new("CMYK", (8, 8), (255, 0, 0, 0)), (0, 255, 255)),
    ],
)
def test_every_mode_gives_its_colour(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    x = encode_inputs(SPEC, [tmp_path / name, image], "x")
    np.testing.assert_allclose(x, np.broadcast_to(expected, (2, 16, 16, 3)), atol=2)


@pytest.mark.parametrize("unit", [1, 16, 256])
def test_sixteen_bit_colour_keeps_small_values(tmp_path, unit):
    def chunk(body):  # Pillow cannot write such a file.
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    row = b"\0" + (unit * np.array([200, 100, 50] * 2)).astype(">u2").tobytes()
    header = b"IHDR" + struct.pack(">IIBBBBB", 2, 2, 16, 2, 0, 0, 0)
    chunks = map(chunk, (header, b"IDAT" + zlib.compress(2 * row), b"IEND"))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    assert (encode_inputs(SPEC, [tmp_path / "a.png"], "x") == (200, 100, 50)).all()


def test_exif_rotation_is_applied(tmp_path):
    upright = np.zeros((32, 32), np.uint8)
    upright[:16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn clockwise to show.
    Image.fromarray(np.rot90(upright)).save(tmp_path / "a.jpg", exif=exif)
    x = encode_inputs(SPEC, [str(tmp_path / "a.jpg")], "x")[0]
    assert x[:6].min() > 250 and x[10:].max() < 5


@given(
    st.integers(1, 40),
    st.integers(5, 40),
    st.sampled_from([(), (1,), (3,)]),
    st.sampled_from([np.uint8, np.int64, np.float32]),
    st.integers(2, 255),
)
def test_arrays_of_any_size_keep_their_level(height, width, channels, dtype, level):
    x = encode_inputs(SPEC, np.full((2, height, width, *channels), level, dtype), "x")
    assert x.shape == (2, 16, 16, 3) and x.dtype == np.uint8 and (x == level).all()


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.full((1, 16, 16, 3), 0.5), "multiply them by 255"),
        (np.full((1, 16, 16, 3), np.nan), "from 0 to 255"),
        (np.zeros((16, 16, 3)), r"not \(images, height"),
        (np.zeros((2, 3, 16, 16)), r"x\[0\] has shape"),
        ("a.png", "must be a list"),
        ([None], "pixel values"),
    ],
)
def test_bad_arrays_are_refused(x, message):
    with pytest.raises(MetaFunError, match=message):
        encode_inputs(SPEC, x, "x")


@pytest.mark.parametrize("kept", [0, 50])
def test_an_unreadable_image_is_named(tmp_path, kept):
    path = folder(tmp_path, "a/1.png", "b/2.png") / "b/2.png"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(MetaFunError, match=r"2\.png is not a readable image"):
        load_dataset(DataConfig(str(tmp_path)))


def test_too_many_pixels_are_refused_before_any_is_read():
    with pytest.raises(MetaFunError, match="GiB"):
        pixels.stack(None, 10**6, (512, 512, 3))


@pytest.mark.parametrize(
    ("names", "labels", "split"),
    [
        (["a/x/1.png", "a/y/1.PNG", "b/1.jpg"], ["a/x", "a/y", "b"], None),
        (["bus/1.png", "train/1.png"], ["bus", "train"], None),
        (["Test/a/1.png", "train/train/1.png", "valid/b/1.png"], ["a", "train", "b"], [2, 0, 1]),
        (["set/test/a/1.png", "set/train/b/1.png"], ["set/a", "set/b"], [2, 0]),
    ],
)
def test_layouts(tmp_path, names, labels, split):
    listing = labelled(list_images(folder(tmp_path, *names)))
    assert (listing.names, listing.labels.tolist()) == (names, labels)
    np.testing.assert_equal(listing.split, split)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/a/1.png", "test/a/2.png"], "class 'a' is in more than one split"),
        (["a/train/1.png", "a/test/2.png"], "class 'a' is in more than one split"),
        (["train/a/1.png", "holdout/a/2.png"], "'holdout/a' is not a class folder in one"),
        (["1.png"], "no class folders"),
        (["a/notes.txt"], "holds no images"),
    ],
)
def test_bad_layouts(tmp_path, names, message):
    with pytest.raises(MetaFunError, match=message):
        load_dataset(DataConfig(str(folder(tmp_path, *names))))


def test_stray_files_are_reported_and_loops_are_not_followed(tmp_path, capsys):
    folder(tmp_path, "a/1.png", "a/._1.png", "a/.DS_Store", "__MACOSX/a/1.png", "cover.png")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert labelled(list_images(tmp_path)).names == ["a/1.png"]
    said = capsys.readouterr().err
    assert "a/.DS_Store" in said and "cover.png" in said


@pytest.mark.parametrize(("colour", "channels"), [((9, 9, 9), 1), ((9, 9, 99), 3)])
def test_grey_data_has_one_channel(tmp_path, colour, channels):
    folder(tmp_path, "a/1.png", "b/1.png", colour=colour)
    assert load_dataset(DataConfig(str(tmp_path))).spec.x_shape == (32, 32, channels)


def archive(*characters):
    """Two drawings of each character: a dark top left corner."""
    drawing, png, content = np.full((28, 28), 255, np.uint8), io.BytesIO(), io.BytesIO()
    drawing[:9, :9] = 0
    Image.fromarray(drawing).save(png, "PNG")
    with zipfile.ZipFile(content, "w") as file:
        for name in characters:
            for number in range(2):
                file.writestr(f"images_x/{name}/0001_0{number}.png", png.getvalue())
    return content.getvalue()


@pytest.fixture
def server(monkeypatch, tmp_path):
    """The publisher's stand-in, on loopback. Tests edit its `files` and read its `requests`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            site.requests.append(self.path)
            body = site.files.get(self.path[1:])
            self.send_response(404 if body is None else 200)
            self.end_headers()
            self.wfile.write(body or b"")

    site = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    site.requests = []
    site.files = {
        "images_background.zip": archive("Greek/character01", "Hebrew/character01"),
        "images_evaluation.zip": archive("Gurmukhi/character41", "Gurmukhi/character42"),
    }
    sums = {name: hashlib.sha256(body).hexdigest() for name, body in site.files.items()}
    monkeypatch.setattr(omniglot, "ARCHIVES", sums)
    monkeypatch.setattr(omniglot, "URL", f"http://127.0.0.1:{site.server_port}/")
    monkeypatch.setattr(omniglot.platformdirs, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=site.serve_forever, args=(0.01,)).start()
    yield site
    site.shutdown()
    site.server_close()


def test_omniglot_downloads_once_and_is_split_and_rotated(server, tmp_path):
    config = DataConfig("omniglot", image_size=28)
    dataset = load_dataset(config)
    assert dataset.summary == (
        "train: 16 rows, 8 classes",
        "val: 8 rows, 4 classes",
        "test: 8 rows, 4 classes",
    )
    corners = dataset.sampler("test", config).x[::2, ::27, ::27].reshape(4, 4)
    assert corners.argmin(-1).tolist() == [0, 2, 3, 1]
    for data in ("omniglot", f"omniglot:{tmp_path}/omniglot"):
        assert load_dataset(DataConfig(data, image_size=28)).fingerprint == dataset.fingerprint
    assert len(server.requests) == 2


@pytest.mark.parametrize("damage", [lambda body: body[:99], lambda _: b"<html>", lambda _: None])
def test_a_bad_download_is_not_kept(server, tmp_path, damage):
    name = "images_background.zip"
    whole, server.files[name] = server.files[name], damage(server.files[name])
    with pytest.raises(MetaFunError, match=r"could not download .*omniglot:DIR"):
        load_dataset(DataConfig("omniglot"))
    assert not list((tmp_path / "omniglot").iterdir())
    server.files[name] = whole
    assert omniglot.fetch(name).read_bytes() == whole


def test_missing_and_damaged_archives_are_named(tmp_path):
    with pytest.raises(MetaFunError, match=r"images_background\.zip does not exist"):
        load_dataset(DataConfig(f"omniglot:{tmp_path}"))
    (tmp_path / "images_background.zip").write_bytes(archive("Greek/character01")[:99])
    with pytest.raises(MetaFunError, match=r"images_background\.zip is not a whole archive"):
        load_dataset(DataConfig(f"omniglot:{tmp_path}"))


@pytest.mark.skipif(not SHARED.exists(), reason="needs the published lists")
@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_the_split_is_the_published_one(split):
    lines = (SHARED / f"vinyals_splits/{split}.txt").read_text().split()
    assert {omniglot.split_of(line.rpartition("/")[0]) for line in lines} == {split}
