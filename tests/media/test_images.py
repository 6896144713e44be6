import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from caffe_compat import CaffeCompatError
from caffe_compat.media.images import (
    as_picture,
    read_image,
    read_labels,
    read_map,
    write_image,
    write_labels,
)

RGB = np.random.default_rng(0).integers(0, 256, (7, 9, 3), np.uint8)
GREY = RGB[..., 0]


@pytest.mark.parametrize("name", ["a.png", "A.BMP", "снимок 1.tiff", "a.ppm", "a.webp"])
def test_lossless_formats_come_back_unchanged(tmp_path, name):
    Image.fromarray(RGB).save(tmp_path / name, lossless=True)
    assert np.array_equal(read_image(tmp_path / name), RGB)
    write_image(tmp_path / name, RGB)
    assert np.array_equal(Image.open(tmp_path / name), RGB)


def test_every_colour_mode_becomes_rgb(tmp_path):
    paletted = Image.fromarray(GREY.copy())
    colors = np.random.default_rng(1).integers(0, 256, (256, 3), np.uint8)
    paletted.putpalette(colors.tobytes())
    cases = {
        "grey.png": (Image.fromarray(GREY), np.dstack([GREY] * 3)),
        "deep.png": (Image.fromarray(GREY.astype(np.uint16) * 257), np.dstack([GREY] * 3)),
        "deep.pgm": (Image.fromarray(GREY.astype(np.uint16) * 257), np.dstack([GREY] * 3)),
        "float.tif": (Image.fromarray(GREY / np.float32(255)), np.dstack([GREY] * 3)),
        "bits.png": (Image.fromarray(GREY > 99), np.dstack([255 * (GREY > 99)] * 3)),
        "palette.png": (paletted, colors[GREY]),
        "cmyk.tif": (Image.fromarray(RGB).convert("CMYK"), RGB),
        "opaque.png": (Image.fromarray(RGB).convert("RGBA"), RGB),
    }
    for name, (image, expected) in cases.items():
        image.save(tmp_path / name)
        assert np.array_equal(read_image(tmp_path / name), expected), name
        assert np.array_equal(as_picture(image), expected), name


def test_sixteen_bit_colour_is_scaled(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), RGB[..., ::-1].astype(np.uint16) * 257)
    assert np.array_equal(read_image(tmp_path / "a.png"), RGB)


def test_a_black_drawing_on_a_transparent_ground_shows():
    drawing = np.zeros((4, 4, 4), np.uint8)
    drawing[1, :, 3] = 255
    assert as_picture(drawing)[:, 0, 0].tolist() == [255, 0, 255, 255]


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_exif_rotation_is_applied_once(tmp_path, name, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(RGB).save(tmp_path / name, exif=exif, lossless=True)
    assert np.array_equal(read_image(tmp_path / name), np.rot90(RGB, turns))


def test_arrays_of_other_types_are_scaled_or_refused():
    assert np.array_equal(as_picture(RGB / 255), RGB)
    assert np.array_equal(as_picture(RGB.astype(np.uint16) * 257), RGB)
    for bad in (RGB.astype(float), RGB.transpose(2, 0, 1), RGB[:0], RGB[None], np.full((2, 2), np.nan), None):
        with pytest.raises(CaffeCompatError, match="expected a picture"):
            as_picture(bad)


def test_maps_and_labels_keep_their_depth(tmp_path):
    write_image(tmp_path / "a.png", np.array([[0, 1, 65535]], np.uint16))
    assert read_map(tmp_path / "a.png")[0] == pytest.approx([0, 1 / 65535, 1])
    for name, labels in (("a.png", [[0, 11]]), ("b.png", [[3, 300]]), ("c.npy", [[-1, 70000]])):
        write_labels(tmp_path / name, np.array(labels))
        assert read_labels(tmp_path / name).tolist() == labels
    paletted = Image.fromarray(GREY.copy())
    paletted.putpalette(bytes(range(256))[::-1] * 3)
    paletted.save(tmp_path / "p.png")
    assert np.array_equal(read_labels(tmp_path / "p.png"), GREY)


@pytest.mark.parametrize("side", [60_000, 2**31 - 1])
def test_an_absurd_header_is_refused(side):
    content = encoded("PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    with pytest.raises(CaffeCompatError, match=r"huge\.png: .* over the limit"):
        read_image("huge.png", content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "BMP"])
def test_a_cut_picture_is_an_error_not_a_grey_half(kind):
    with pytest.raises(CaffeCompatError, match=r"^cut: "):
        read_image("cut", encoded(kind)[:-40])


def encoded(kind):
    Image.fromarray(RGB).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP", "BMP", "GIF", "PPM"])
@given(data=st.data())
def test_damaged_pictures_give_a_picture_or_our_error(damage, kind, data):
    try:
        picture = read_image("damaged", damage(encoded(kind), data))
    except CaffeCompatError as error:
        assert str(error).startswith("damaged: ")
    else:
        assert picture.dtype == np.uint8 and picture.shape[2] == 3


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_broken_exif_does_not_hide_a_sound_picture(tmp_path, name):
    Image.fromarray(RGB).save(tmp_path / name, exif=b"Exif\0\0not what it should be")
    assert np.array_equal(read_image(tmp_path / name), Image.open(tmp_path / name))


def test_a_pil_image_is_turned_upright_and_left_as_it_was(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(RGB).save(tmp_path / "a.png", exif=exif)
    image = Image.open(tmp_path / "a.png")
    assert np.array_equal(as_picture(image), np.rot90(RGB, -1)) and np.array_equal(image, RGB)
