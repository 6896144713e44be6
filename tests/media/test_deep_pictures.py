"""Pictures of other depths than 8 bits, and of kinds that Pillow alone does not read."""

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image

from caffe_compat import CaffeCompatError
from caffe_compat.media.images import as_picture, image_size, read_image, read_labels, read_map
from caffe_compat.pycaffe.io import load_image

RGB = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
RGB[0, :4], RGB[1, :4] = 0, 255
BOTH = pytest.mark.parametrize("picture", [RGB[..., 0], RGB], ids=["grey", "colour"])


def stored(picture, dtype, black, white):
    values = black + picture / 255 * (white - black)
    return (values if np.dtype(dtype).kind == "f" else np.rint(values)).astype(dtype)


def by_opencv(path, values):
    assert cv2.imwrite(str(path), values[..., ::-1] if values.ndim == 3 else values)


def by_tifffile(path, values, **options):
    tifffile.imwrite(path, values, photometric="rgb" if values.ndim == 3 else "minisblack", **options)


def assert_shows(path, picture):
    assert image_size(path) == RGB.shape[:2]
    np.testing.assert_array_equal(read_image(path), np.broadcast_to(np.atleast_3d(picture), (*picture.shape[:2], 3)))


@BOTH
@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        *[(dtype, 0, white) for dtype in ("f2", "f4", ">f4", "f8") for white in (1, 255)],
        *[("f4", 0, white) for white in (0.001, 5, 1023, 65535, 1e9)],
        *[(dtype, 0, white) for dtype in ("u2", ">u2", "i2", "i4", "u4", "i8") for white in (255, 4095)],
        *[("f4", -1, 1), ("i1", -128, 127), ("i2", -1000, 3000), ("i2", 0, 2**15 - 1), ("i4", 0, 65535)],
        *[("i4", 0, 2**31 - 1), ("u4", 0, 2**32 - 1)],
    ],
)
def test_a_tiff_of_any_type_and_range(tmp_path, picture, dtype, black, white):
    by_tifffile(tmp_path / "a.tif", stored(picture, dtype, black, white))
    assert_shows(tmp_path / "a.tif", picture)


@BOTH
@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pnm"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_fewer_bits_in_sixteen(tmp_path, picture, name, bits):
    by_opencv(tmp_path / name, values := stored(picture, "u2", 0, 2**bits - 1))
    assert_shows(tmp_path / name, picture)
    np.testing.assert_array_equal(as_picture(values), read_image(tmp_path / name))


@pytest.mark.parametrize(
    ("dtype", "white", "stray", "shown"),
    [("f4", 1, stray, 255) for stray in (1.001, 300, np.inf)]
    + [("f4", 255, stray, 0) for stray in (np.nan, -9999, -3.4e38)]
    + [("u2", 1023, 65535, 255)],
)
def test_one_stray_pixel_leaves_the_rest_alone(tmp_path, dtype, white, stray, shown):
    values, expected = stored(RGB[..., 0], dtype, 0, white), RGB[..., 0].copy()
    values[5, 5], expected[5, 5] = stray, shown
    Image.fromarray(values).save(tmp_path / "a.tif")
    assert_shows(tmp_path / "a.tif", expected)


def test_separate_planes_and_alpha(tmp_path):
    by_tifffile(tmp_path / "a.tif", np.moveaxis(RGB / 255, 2, 0), planarconfig="separate", compression="zlib")
    assert_shows(tmp_path / "a.tif", RGB)
    alpha = np.full(RGB.shape[:2], 65535, np.uint16)
    alpha[:5] = 0
    cv2.imwrite(str(tmp_path / "a.png"), np.dstack([stored(RGB[..., ::-1], "u2", 0, 1023), alpha]))
    assert_shows(tmp_path / "a.png", np.where(alpha[..., None], RGB, 255))


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_pictures_turn_like_plain_ones(tmp_path, orientation, compression):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(RGB[..., 0]).save(tmp_path / "a.png", exif=exif)
    Image.fromarray(stored(RGB[..., 0], "f4", 0, 1)).save(tmp_path / "a.tif", exif=exif, compression=compression)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), read_image(tmp_path / "a.png"))


def test_a_phones_heic_is_read_upright(tmp_path):
    picture = np.kron(RGB[2:4, :3], np.ones((32, 32, 1), np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    pillow_heif.from_pillow(Image.fromarray(picture)).save(
        tmp_path / "a.HEIC", quality=-1, chroma=444, exif=exif.tobytes()
    )
    np.testing.assert_allclose(read_image(tmp_path / "a.HEIC"), np.rot90(picture, -1), atol=3)


def test_a_raw_file_is_not_taken_for_its_thumbnail(tmp_path):
    by_tifffile(tmp_path / "a.dng", RGB)
    with pytest.raises(CaffeCompatError, match="camera raw"):
        read_image(tmp_path / "a.dng")


def test_maps_and_labels_keep_their_values(tmp_path):
    grey = RGB[..., 0]
    for values in (grey / 255, grey.astype(np.int32), np.dstack([grey / 255] * 3)):
        by_tifffile(tmp_path / "a.tif", values)
        np.testing.assert_allclose(read_map(tmp_path / "a.tif"), grey / 255, atol=1e-6)
    by_opencv(tmp_path / "a.png", np.dstack([grey.astype(np.uint16)] * 3))
    np.testing.assert_array_equal(read_labels(tmp_path / "a.png"), grey)
    for content in (b"P5 3 1 11 \0\5\13", b"P2 3 1 11 0 5 11 ", b"P5 3 1 300 \0\0\0\5\0\13"):
        (tmp_path / "a.pgm").write_bytes(content)
        assert read_labels(tmp_path / "a.pgm").tolist() == [[0, 5, 11]]


def test_pycaffe_keeps_the_depth_and_drops_alpha(tmp_path):
    Image.fromarray(np.dstack([RGB, RGB[..., 0]])).save(tmp_path / "a.png")
    np.testing.assert_allclose(load_image(tmp_path / "a.png"), RGB / 255, atol=1e-6)
    by_opencv(tmp_path / "a.png", RGB[..., 0].astype(np.uint16))
    np.testing.assert_allclose(load_image(tmp_path / "a.png", color=False), RGB[..., :1] / 65535, atol=1e-7)
