"""Reading and writing pictures, grey maps and label maps."""

import io
import os
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import PathLike, explained, write_bytes
from caffe_compat.media import Array, Labels, Map, Picture
from caffe_compat.media.depth import eight_bit
from caffe_compat.media.image_files import IMAGE_SUFFIXES as IMAGE_SUFFIXES
from caffe_compat.media.image_files import decoding_errors_explained, opened, upright

ImageLike = PathLike | Image.Image | Array

WRITABLE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".bmp", ".ppm", ".pgm"})


def read_image(path: PathLike, content: bytes | None = None) -> Picture:
    """Any picture as a viewer shows it: upright, 8-bit RGB, with white behind what is transparent.

    If the file's `content` is given, the path is only for messages.
    """
    with opened(path, content) as file:
        return _rgb(file.decode())


def decode_like_caffe(content: bytes, name: str, color: bool | None) -> Picture:
    """(H, W, C) in BGR order, as OpenCV gives it to Caffe's data layers. With `color` None, all the file's channels."""
    flags = {True: cv2.IMREAD_COLOR, False: cv2.IMREAD_GRAYSCALE, None: cv2.IMREAD_UNCHANGED}[color]
    with opened(name, content):  # refuses absurd sizes before OpenCV allocates them
        picture = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    if picture is None or picture.dtype not in (np.uint8, np.uint16):  # damaged, or nothing that Caffe can read
        picture = cv2.cvtColor(read_image(name, content), cv2.COLOR_RGB2GRAY if color is False else cv2.COLOR_RGB2BGR)
    return np.atleast_3d(picture if picture.dtype == np.uint8 else np.right_shift(picture, 8).astype(np.uint8))


def as_picture(source: ImageLike) -> Picture:
    """A path, a PIL image or an array (grey, RGB or RGBA; uint8, uint16, or float in [0, 1]) as a `Picture`."""
    if isinstance(source, str | os.PathLike):
        return read_image(source)
    if isinstance(source, Image.Image):
        with decoding_errors_explained(getattr(source, "filename", "") or "the PIL image"):
            source = _rgb(upright(source.copy()))
    array = np.asarray(source)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)):
        raise CaffeCompatError(f"expected a picture of shape (H, W), (H, W, 3) or (H, W, 4), not {array.shape}")
    if array.dtype.kind in "fb" and array.min() >= 0 and array.max() <= 1:
        array = to_bytes(array.astype(np.float32))
    if array.dtype.kind != "u" or array.itemsize > 2:
        raise CaffeCompatError(
            f"expected a picture of uint8, uint16, or float in [0, 1], not {array.dtype}"
            + (f" from {array.min():g} to {array.max():g}" if array.dtype.kind in "fiu" else "")
        )
    return _rgb(np.atleast_3d(array))


def read_colors(path: PathLike) -> Array:
    """float32 (H, W, 1) or (H, W, 3) at the file's full depth, without alpha. Whole numbers are scaled to [0, 1]."""
    with opened(path) as file:
        image = file.decode()
        return _fractions(np.asarray(image.convert("RGB")) if isinstance(image, Image.Image) else image)


def read_map(path: PathLike) -> Map:
    """A grey picture as values in [0, 1], at its full depth, or a .npy file of shape (H, W) as it is."""
    if Path(path).suffix.lower() == ".npy":
        return _read_npy(path).astype(np.float32)
    with opened(path) as file:
        image = file.decode()
        values = _fractions(np.asarray(image.convert("L"))[..., None] if isinstance(image, Image.Image) else image)
    is_grey = values.shape[2] == 1 or (values == values[..., :1]).all()
    return np.ascontiguousarray(values[..., 0] if is_grey else cv2.cvtColor(values, cv2.COLOR_RGB2GRAY), np.float32)


def read_labels(path: PathLike) -> Labels:
    """A label map: grey values or palette indices as they are, and true colours packed as 0xRRGGBB."""
    if Path(path).suffix.lower() == ".npy":
        return _read_npy(path).astype(np.int32)
    with opened(path) as file:
        image = file.decode()
        if isinstance(image, Image.Image) and len(image.getbands()) > 2:
            image = image.convert("RGB")
        samples = _without_alpha(np.atleast_3d(np.asarray(image)))
    if file.maxval:
        samples = np.rint(samples * (file.maxval / np.iinfo(samples.dtype).max))
    if (samples == samples[..., :1]).all() or samples.shape[2] == 1:
        return samples[..., 0].astype(np.int32)
    red, green, blue = eight_bit(samples).astype(np.int32).transpose(2, 0, 1)
    return np.asarray(red << 16 | green << 8 | blue, np.int32)


def image_size(path: PathLike) -> tuple[int, int]:
    """Height and width as stored, from the header alone."""
    with opened(path) as file:
        return file.height, file.width


def is_animated_gif(path: PathLike) -> bool:
    """False too for a file that cannot be read, which is reported when it is."""
    with suppress(CaffeCompatError), decoding_errors_explained(path), Image.open(path, formats=["GIF"]) as image:
        return bool(getattr(image, "is_animated", False))
    return False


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


def _rgb(image: Image.Image | Array) -> Picture:
    if not isinstance(image, Image.Image):
        colors = eight_bit(_without_alpha(image))
        if image.shape[2] == 3:
            return np.ascontiguousarray(colors)
        if image.shape[2] > 1:  # alpha has a range of its own
            colors = np.dstack([colors, eight_bit(image[..., -1])])
        image = Image.fromarray(colors[..., 0] if colors.shape[2] == 1 else colors)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _without_alpha(samples: Array) -> Array:
    return samples[..., : 3 if samples.shape[2] > 2 else 1]


def _fractions(samples: Array) -> Array:
    """Values are measurements here, so a dim 16-bit file stays dim. Only other integer types have no set white."""
    samples = _without_alpha(samples)
    if samples.dtype.kind == "f":
        return samples.astype(np.float32)
    if samples.dtype.kind == "u" and samples.itemsize <= 2:
        white = np.iinfo(samples.dtype).max
    else:
        white = next((white for white in (255, 65535) if samples.max() <= white), np.iinfo(samples.dtype).max)
    return samples.astype(np.float32) / np.float32(white)


def _read_npy(path: PathLike) -> Array:
    with explained("read", path):
        try:
            array: Array = np.load(path, mmap_mode="r")  # mapped, so that a false header allocates nothing
        except (ValueError, EOFError) as error:
            raise CaffeCompatError(f"{path}: not a .npy file of plain numbers") from error
    if not isinstance(array, np.ndarray) or array.ndim != 2 or array.dtype.kind not in "biuf":
        raise CaffeCompatError(f"{path}: expected one array of numbers of shape (H, W)")
    return np.asarray(array)
