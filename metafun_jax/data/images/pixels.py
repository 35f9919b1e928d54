"""From image files and arrays to the square uint8 arrays that a model reads."""

import io
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageFile, ImageOps

from metafun_jax.config import DataConfig
from metafun_jax.data.arrays import refuse_mask
from metafun_jax.data.dataset import Spec
from metafun_jax.errors import MetaFunError

Pixels = UInt8[np.ndarray, "images side side channels"]
File = str | os.PathLike[str] | IO[bytes]

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp")
MAX_BYTES = 2**33  # Of all the images of a data set, once they are resized.
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP")
_BEHIND_ALPHA = (128, 128, 128, 255)  # Both black and white drawings show against it.
_BLOCK = 256  # Images that a thread decodes at a time.


def encode_inputs(spec: Spec, x: Any, name: str) -> Pixels:
    """The "images" format: a sequence of paths, Pillow images or arrays, of any sizes."""
    if isinstance(x, (str, os.PathLike)) or not hasattr(x, "__len__"):
        raise MetaFunError(f"{name} must be a list of image files, Pillow images or arrays")
    refuse_mask(x, name)
    items = np.asarray(x) if hasattr(x, "__array__") else list(x)
    if isinstance(items, np.ndarray) and items.dtype.kind in "buif" and items.size:
        if items.ndim not in (3, 4) or (items.ndim == 3 and items.shape[-1] <= 4):
            raise MetaFunError(
                f"{name} has shape {items.shape}, not (images, height, width[, channels])"
            )
        items = _as_bytes(items, name)
        if items.shape[1:] == spec.x_shape:
            return items
    side = spec.x_shape[0]
    return stack(lambda i: to_image(items[i], f"{name}[{i}]", side), len(items), spec.x_shape)


def read_images(
    find: Callable[[int], tuple[File, str]], count: int, config: DataConfig, spec: Spec | None
) -> tuple[Pixels, Spec]:
    """Decodes `count` images. `find(index)` gives each one's file, and its name in messages.

    They take the shape of `spec`. A new spec has one channel if no image has any colour.
    """
    if spec is not None and spec.format["kind"] != "images":
        raise MetaFunError(
            f"{config.data} holds images, but the model reads features; pass them through "
            "`metafun embed` first"
        )
    shape = spec.x_shape if spec else (config.image_size, config.image_size, 3)
    x = stack(lambda index: open_image(*find(index), shape[0]), count, shape)
    if spec is None and all(np.array_equal(x[..., 0], x[..., other]) for other in (1, 2)):
        x = x[..., :1].copy()
    return x, spec or Spec("classification", x.shape[1:], format={"kind": "images"})


def stack(read: Callable[[int], Image.Image], count: int, shape: Sequence[int]) -> Pixels:
    """`read(index)` for each index, stretched to `shape` so that nothing is cropped away."""
    height, width, channels = shape
    if count * height * width * channels > MAX_BYTES:
        raise MetaFunError(
            f"{count:,} images of {height} x {width} pixels take more than {MAX_BYTES >> 30} GiB; "
            "use fewer, a lower --image_size, or `metafun embed`"
        )
    x = np.empty((count, *shape), np.uint8)

    def fill(start: int) -> None:
        for index in range(start, min(start + _BLOCK, count)):
            image = read(index).convert("L" if channels == 1 else "RGB")
            image = image.resize((width, height), Image.Resampling.BICUBIC)
            x[index] = np.atleast_3d(np.asarray(image))

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as threads:
        list(threads.map(fill, range(0, count, _BLOCK)))
    return x


def to_image(item: Any, name: str, side: int) -> Image.Image:
    """An upright, opaque, 8-bit image from a path, a Pillow image or an array."""
    if isinstance(item, (str, os.PathLike)):
        return open_image(item, os.fspath(item), side)
    if isinstance(item, Image.Image):
        return _opaque(ImageOps.exif_transpose(item))
    array = np.atleast_3d(_as_bytes(np.asarray(item), name))
    if np.ndim(item) not in (2, 3) or array.shape[2] > 4 or not array.size:
        raise MetaFunError(f"{name} has shape {np.shape(item)}, not (height, width[, channels])")
    return _opaque(Image.fromarray(array[..., 0] if array.shape[2] == 1 else array))


def open_image(file: File, name: str, side: int) -> Image.Image:
    """Decodes a file. A large JPEG is decoded faster, at no less than twice `side`."""
    try:
        with Image.open(file, formats=_FORMATS) as image:
            image.draft(None, (2 * side, 2 * side))
            return _opaque(ImageOps.exif_transpose(_with_deep_colour(image)))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise MetaFunError(
            f"{name} is not a readable image ({error}); remove or replace it"
        ) from None


def _opaque(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip these to 255, not scale them.
        return Image.fromarray(_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(
            Image.new("RGBA", image.size, _BEHIND_ALPHA), image.convert("RGBA")
        )
    return image.convert("L" if image.mode in ("1", "L") else "RGB")


def _with_deep_colour(image: ImageFile.ImageFile) -> Image.Image:
    """Of a 16-bit colour PNG, Pillow keeps the high bytes. A second pass reads the low ones."""
    if image.format != "PNG" or image.tile[0].args not in ("RGB;16B", "RGBA;16B"):
        return image
    assert image.fp is not None
    image.fp.seek(0)
    with Image.open(io.BytesIO(image.fp.read())) as low:
        low.tile = [tile._replace(args=f"{image.mode};16L") for tile in low.tile]
        values = np.array(image)
        whole = values[..., :3].astype(np.uint16) << 8 | np.asarray(low)[..., :3]
    values[..., :3] = _eight_bits(whole)
    image.paste(Image.fromarray(values))
    return image


def _eight_bits(values: np.ndarray) -> np.ndarray:
    """Cameras and scanners put 10, 12 or 14 bits in a 16-bit file. The brightest pixel tells."""
    bits = int(values.max(initial=0)).bit_length()
    return (values.clip(0) >> max(bits + bits % 2 - 8, 0)).astype(np.uint8)


def _as_bytes(array: np.ndarray, name: str) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "uif" or not np.all((array >= 0) & (array <= 255)):
        raise MetaFunError(f"{name} must hold pixel values from 0 to 255")
    if array.dtype.kind == "f" and 0 < array.max(initial=0) <= 1:
        raise MetaFunError(f"{name} has values from 0 to 1; multiply them by 255")
    return array.round().astype(np.uint8)
