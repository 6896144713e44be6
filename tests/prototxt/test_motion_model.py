from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import caffe_compat
from caffe_compat.inference.scoring import score_model
from caffe_compat.media.images import read_image


@pytest.fixture(scope="module")
def detector():
    return caffe_compat.Detector("motion")


@pytest.fixture(scope="module")
def photo():
    return read_image(Path(caffe_compat.__file__).with_name("sample.jpg"))


def test_identical_frames_give_an_empty_map(detector, photo):
    assert detector(photo, photo).max() < 0.1


@pytest.mark.parametrize("pan", [0, 3])
def test_of_two_equal_squares_only_the_moving_one_is_outlined(detector, photo, pan):
    frames, patch = [], photo[::-1, ::-1][60:120, 100:160]
    for step in (0, 1):
        frame = photo[:181, :300].copy()
        frame[60:120, 40:100] = frame[60 + 5 * step :, 170 + 4 * step :][:60, :60] = patch
        frames.append(frame[:, pan * step :][:, :277])
    found = detector(*frames)
    square = np.zeros(found.shape, bool)
    square[60:120, 170:230] = True
    outline = square ^ ndimage.binary_erosion(square)
    assert np.median(ndimage.maximum_filter(found, 5)[outline]) > 0.4
    assert found[ndimage.distance_transform_edt(~outline) > 20].max() < 0.2


@pytest.mark.slow
@pytest.mark.parametrize(("data", "split", "ap"), [("MPI-Sintel", "", 0.647), ("DAVIS", "val", 0.482)])
def test_the_scores_on_its_card(detector, shared, data, split, ap):
    assert score_model(detector, shared / "data" / data, split=split).ap == pytest.approx(ap, abs=0.004)
