"""Opening picture files. Pillow decodes most; tifffile and OpenCV decode the deep ones that it refuses or truncates."""

import io
import logging
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from caffe_compat.errors import CaffeCompatError, listing
from caffe_compat.files import PathLike, explained, visible_files
from caffe_compat.media import MAX_PIXELS, Array

_FORMATS = {
    "JPEG": ".jpg .jpeg .jpe .jfif .jif .mpo",
    "PNG": ".png .apng",
    "PPM": ".ppm .pgm .pbm .pnm",
    "BMP": ".bmp",
    "GIF": ".gif",
    "TIFF": ".tif .tiff",
    "WEBP": ".webp",
    "JPEG2000": ".jp2 .j2k .jpx",
    "AVIF": ".avif",
    "HEIF": ".heic .heif .hif",
}
_UNREADABLE = {
    "camera raw": ".dng .cr2 .cr3 .crw .nef .nrw .arw .sr2 .srf .orf .rw2 .raf .pef .srw .x3f .3fr .iiq .rwl .erf .kdc",
    "high dynamic range": ".exr .hdr",
    "this kind of": ".jxl .jxr .psd .xcf .tga .pcx .qoi .dds .sgi .ras .pam .dib .dpx .dcm .fits",
}
IMAGE_SUFFIXES = frozenset(" ".join(_FORMATS.values()).split())
UNREADABLE_SUFFIXES = {suffix: kind for kind, suffixes in _UNREADABLE.items() for suffix in suffixes.split()}

_ORIENTATION = 0x0112

# Pillow's own guard starts at 89 megapixels, below what phones take. `opened` enforces ours.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


class ImageFile(NamedTuple):
    """The size as stored, and `decode`, which gives the upright picture.

    That is a PIL image if it has 8 bits a sample. Otherwise it is (H, W, C): grey or RGB, then any alpha.
    """

    height: int
    width: int
    decode: Callable[[], Image.Image | Array]
    maxval: int | None = None  # of a PNM file, whose values are scaled so that this is white


@contextmanager
def opened(path: PathLike, content: bytes | None = None) -> Iterator[ImageFile]:
    """Reads only the header. With `content`, the path is for messages."""
    with explained("read", path):
        file = Path(path).open("rb") if content is None else io.BytesIO(content)  # noqa: SIM115
    with file, decoding_errors_explained(path):
        # By name, because most raw files are TIFF files that open as their thumbnail.
        if kind := UNREADABLE_SUFFIXES.get(Path(path).suffix.lower()):
            raise CaffeCompatError(f"{path}: cannot read {kind} picture files; convert it to PNG or TIFF")
        start = file.read(12)
        file.seek(0)
        stored = (start[:2] in (b"II", b"MM") and _deep_tiff(path, file)) or _by_pillow(file, start[4:8] == b"ftyp")
        if stored.height * stored.width > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield stored


@contextmanager
def decoding_errors_explained(name: PathLike) -> Iterator[None]:
    try:
        yield
    except CaffeCompatError:
        raise
    except UnidentifiedImageError as error:
        raise CaffeCompatError(f"{name}: not a picture in a known format ({', '.join(_FORMATS)})") from error
    except Image.DecompressionBombError as error:
        raise CaffeCompatError(f"{name}: the picture is over the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # the decoders answer damage with a dozen types, from SyntaxError to KeyError
        raise CaffeCompatError(f"{name}: damaged picture: {' '.join(str(error).split())}") from error


def warn_of_unreadable(folder: Path) -> None:
    """Name the pictures below `folder` that a search for IMAGE_SUFFIXES leaves out."""
    if paths := visible_files(folder, UNREADABLE_SUFFIXES, recursive=True):
        logging.getLogger(__name__).warning("left out, in a format that is not read: %s", listing(paths))


def upright(image: Image.Image) -> Image.Image | Array:
    """As `ImageFile.decode` gives it. This changes `image`."""
    image.load()
    with suppress(SyntaxError, ValueError, TypeError, KeyError, struct.error):  # viewers pass over broken EXIF too
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] not in "IF":
        return image
    return np.array(image, np.uint16 if (image.format, image.mode) == ("PPM", "I") else None)[..., None]


def _by_pillow(file: IO[bytes], may_be_heif: bool) -> ImageFile:
    if may_be_heif:
        from pillow_heif import register_heif_opener

        register_heif_opener()
    # Naming the formats keeps out those, such as EPS, for which Pillow starts another program.
    image = Image.open(file, formats=[name for name in _FORMATS if may_be_heif or name != "HEIF"])
    settings: Any = image.tile[0].args if image.tile else None  # nothing else tells the depth of the file
    maxval = settings[1] if image.format == "PPM" and image.tile[0].codec_name != "raw" and image.mode != "1" else None
    deep_color = image.mode[0] != "I" and (maxval == 65535 or (image.format == "PNG" and ";16" in settings))

    def in_full_depth() -> Array:
        orientation = image.getexif().get(_ORIENTATION)
        return _turned(_by_opencv(file), orientation)

    return ImageFile(image.height, image.width, in_full_depth if deep_color else partial(upright, image), maxval)


def _deep_tiff(path: PathLike, file: IO[bytes]) -> ImageFile | None:
    from tifffile import COMPRESSION, PHOTOMETRIC, PREDICTOR, SAMPLEFORMAT, TiffFile

    page = TiffFile(file, name="picture").pages.first
    is_plain = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
    if not is_plain or (np.max(page.bitspersample) <= 8 and page.sampleformat == SAMPLEFORMAT.UINT):
        return None
    if page.samplesperpixel > 4 or page.imagedepth > 1 or page.dtype is None or page.dtype.kind == "c":
        raise CaffeCompatError(f"{path}: this TIFF holds {page.dtype} of shape {page.shape}, not a grey or RGB picture")

    def decode() -> Array:
        # tifffile knows every layout and type, but needs a large package for other compressions.
        simple = page.compression in (COMPRESSION.NONE, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE)
        if simple and page.predictor != PREDICTOR.FLOATINGPOINT and page.bitspersample % 8 == 0:
            samples = np.moveaxis(page.asarray(), 0, -1) if page.axes[0] == "S" else np.atleast_3d(page.asarray())
            samples = _turned(samples, page.tags.valueof(_ORIENTATION))
        elif page.axes[0] == "S":  # OpenCV would mix the planes up
            raise CaffeCompatError(f"{path}: cannot read separate planes with this compression; save it uncompressed")
        else:
            samples = _by_opencv(file)  # which turns a TIFF upright
        return np.nanmax(samples) - samples if page.photometric == PHOTOMETRIC.MINISWHITE else samples

    return ImageFile(page.imagelength, page.imagewidth, decode)


def _by_opencv(file: IO[bytes]) -> Array:
    file.seek(0)
    stored = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if stored is None:
        raise ValueError("it is cut short, or its compression is not supported at this depth")
    return stored[..., [2, 1, 0, 3][: stored.shape[2]]] if stored.ndim == 3 else stored[..., None]


def _turned(samples: Array, orientation: int | None) -> Array:
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(0, 1)
    return samples[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
