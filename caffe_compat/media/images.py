"""Reading and writing pictures, grey maps and label maps."""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import PathLike, explained, write_bytes
from caffe_compat.media import MAX_PIXELS, Array, Labels, Map, Picture

ImageLike = PathLike | Image.Image | Array

_FORMATS = {
    "JPEG": ".jpg .jpeg .jpe .jfif",
    "PNG": ".png",
    "PPM": ".ppm .pgm .pbm .pnm",
    "BMP": ".bmp",
    "GIF": ".gif",
    "TIFF": ".tif .tiff",
    "WEBP": ".webp",
    "JPEG2000": ".jp2",
    "AVIF": ".avif",
}
IMAGE_SUFFIXES = frozenset(" ".join(_FORMATS.values()).split())
WRITABLE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".bmp", ".ppm", ".pgm"})

# Pillow's own guard starts at 89 megapixels, below what phones take. `_opened` enforces ours.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


def read_image(path: PathLike) -> Picture:
    """Any picture as a viewer shows it: upright, 8-bit RGB, with white behind what is transparent."""
    with _opened(path) as image:
        return _rgb(_upright(image))


def decode_image(content: bytes, name: str, grey: bool = False) -> Picture:
    """`read_image` for a file's bytes; `name` is for messages. With `grey` the result is (H, W)."""
    with _opened(name, content) as image:
        return np.array(_upright(image).convert("L")) if grey else _rgb(_upright(image))


def as_picture(source: ImageLike) -> Picture:
    """A path, a PIL image or an array (grey, RGB or RGBA; uint8, uint16, or float in [0, 1]) as a `Picture`."""
    if isinstance(source, str | os.PathLike):
        return read_image(source)
    if isinstance(source, Image.Image):
        with _undamaged(getattr(source, "filename", "") or "the PIL image"):
            source = _rgb(_upright(source.copy()))
    array = np.asarray(source)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)):
        raise CaffeCompatError(f"expected a picture of shape (H, W), (H, W, 3) or (H, W, 4), not {array.shape}")
    array = _eight_bit(array)
    return np.ascontiguousarray(array) if array.shape[2:] == (3,) else _rgb(Image.fromarray(array))


def read_map(path: PathLike) -> Map:
    """A grey picture as values in [0, 1], at its full depth, or a .npy file of shape (H, W) as it is."""
    if Path(path).suffix.lower() == ".npy":
        return _read_npy(path).astype(np.float32)
    with _opened(path) as image:
        image = _upright(image)
        if image.mode == "F":
            return np.array(image)
        if image.mode.startswith("I"):
            return np.asarray(image, np.float32) / np.float32(65535)
        return np.asarray(image.convert("L"), np.float32) / np.float32(255)


def read_labels(path: PathLike) -> Labels:
    """A label map: grey values or palette indices as they are, and true colours packed as 0xRRGGBB."""
    if Path(path).suffix.lower() == ".npy":
        return _read_npy(path).astype(np.int32)
    with _opened(path) as image:
        image = _upright(image)
        if image.mode in ("LA", "PA"):
            image = image.getchannel(0)
        if len(image.getbands()) == 1:
            return np.asarray(image).astype(np.int32)
        red, green, blue = np.asarray(image.convert("RGB"), np.int32).transpose(2, 0, 1)
    labels: Labels = red.copy() if (red == green).all() and (red == blue).all() else red << 16 | green << 8 | blue
    return labels


def image_size(path: PathLike) -> tuple[int, int]:
    """Height and width as stored, from the header alone."""
    with _opened(path) as image:
        return image.height, image.width


def to_bytes(values: Array) -> Picture:
    """Values in [0, 1] as the nearest of 0 to 255; those outside are clipped."""
    return np.asarray(cv2.convertScaleAbs(np.maximum(values, 0), alpha=255), np.uint8).reshape(values.shape)


def write_image(path: PathLike, image: Array) -> None:
    """Write grey (H, W) or RGB (H, W, 3), atomically: uint8, uint16 (PNG and TIFF), bool, or float in [0, 1].

    The suffix picks the format. A .npy file holds the array as it is.
    """
    suffix = Path(path).suffix.lower()
    if suffix == ".npy":
        np.save(buffer := io.BytesIO(), image)
        return write_bytes(path, buffer.getvalue())
    if suffix not in WRITABLE_SUFFIXES:
        raise CaffeCompatError(f"{path}: cannot write this format; use one of {' '.join(sorted(WRITABLE_SUFFIXES))}")
    if image.dtype.kind in "fb":
        image = to_bytes(image.astype(np.float32, copy=False))
    if image.dtype != np.uint8 and not (image.dtype == np.uint16 and suffix in (".png", ".tif", ".tiff")):
        raise CaffeCompatError(f"{path}: this format cannot hold {image.dtype} values")
    try:
        written, content = cv2.imencode(suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if image.ndim == 3 else image)
    except cv2.error:
        written = False
    if not written:
        raise CaffeCompatError(f"{path}: this format cannot hold a picture of shape {image.shape}; use .png")
    write_bytes(path, content.tobytes())


def write_labels(path: PathLike, labels: Array) -> None:
    """Write class numbers as grey values, in 16 bits if 8 are too few."""
    lowest, highest = int(labels.min()), int(labels.max())
    write_image(path, labels.astype(np.int32 if lowest < 0 or highest > 65535 else np.min_scalar_type(highest)))


def resize(array: Array, height: int, width: int) -> Array:
    """A picture or map at another size: averaged where it shrinks, bilinear where it grows."""
    if array.shape[:2] == (height, width):
        return array
    shrinks = height <= array.shape[0] and width <= array.shape[1]
    return cv2.resize(array, (width, height), interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)


@contextmanager
def _undamaged(name: PathLike) -> Iterator[None]:
    try:
        yield
    except CaffeCompatError:
        raise
    except UnidentifiedImageError as error:
        raise CaffeCompatError(f"{name}: not a picture in a known format ({', '.join(_FORMATS)})") from error
    except Image.DecompressionBombError as error:
        raise CaffeCompatError(f"{name}: the picture is over the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Pillow's decoders answer damage with a dozen types, from SyntaxError to KeyError
        raise CaffeCompatError(f"{name}: damaged picture: {error}") from error


@contextmanager
def _opened(path: PathLike, content: bytes | None = None) -> Iterator[Image.Image]:
    with explained("read", path):
        file = Path(path).open("rb") if content is None else io.BytesIO(content)  # noqa: SIM115
    # Naming the formats keeps out those, such as EPS, for which Pillow starts another program.
    with file, _undamaged(path):
        image = Image.open(file, formats=list(_FORMATS))
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    with suppress(SyntaxError, ValueError, TypeError, KeyError, struct.error):  # viewers pass over broken EXIF too
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _rgb(image: Image.Image) -> Picture:
    if image.mode[0] in "IF":  # Pillow's own conversion clips deep pictures at 255 instead of scaling them
        deep = np.asarray(image)
        if image.mode == "F":
            deep = np.nan_to_num(deep)
            deep = np.clip(deep / next((top for top in (1, 255) if deep.max() <= top), 65535), 0, 1)
        image = Image.fromarray(_eight_bit(deep if image.mode == "F" else deep.clip(0, 65535).astype(np.uint16)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _eight_bit(array: Array) -> Picture:
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind == "u" and array.itemsize == 2:
        return (array >> 8).astype(np.uint8)
    if array.dtype.kind in "fb" and array.min() >= 0 and array.max() <= 1:
        return to_bytes(array.astype(np.float32))
    raise CaffeCompatError(
        f"expected a picture of uint8, uint16, or float in [0, 1], not {array.dtype}"
        + (f" from {array.min():g} to {array.max():g}" if array.dtype.kind in "fiu" else "")
    )


def _read_npy(path: PathLike) -> Array:
    with explained("read", path):
        try:
            array: Array = np.load(path, mmap_mode="r")  # mapped, so that a false header allocates nothing
        except (ValueError, EOFError) as error:
            raise CaffeCompatError(f"{path}: not a .npy file of plain numbers") from error
    if not isinstance(array, np.ndarray) or array.ndim != 2 or array.dtype.kind not in "biuf":
        raise CaffeCompatError(f"{path}: expected one array of numbers of shape (H, W)")
    return np.asarray(array)
