from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import caffe_compat
from caffe_compat.inference.scoring import score_model
from caffe_compat.media.images import read_image
from caffe_compat.media.video import Video


@pytest.fixture(scope="module", params=["motion", "two-stream"])
def detector(request):
    return caffe_compat.Detector(request.param)


@pytest.fixture(scope="module")
def photo():
    return read_image(Path(caffe_compat.__file__).with_name("sample.jpg"))


def test_identical_frames_give_an_empty_map(detector, photo):
    assert detector(photo, photo).max() < 0.1


def two_squares(photo, pan):
    """Two frames in which one of two equal squares moves, and that one's mask."""
    frames, patch = [], photo[::-1, ::-1][60:120, 100:160]
    for step in (0, 1):
        frame = photo[:181, :300].copy()
        frame[60:120, 40:100] = frame[60 + 5 * step :, 170 + 4 * step :][:60, :60] = patch
        frames.append(frame[:, pan * step :][:, :277])
    square = np.zeros(frames[0].shape[:2], bool)
    square[60:120, 170:230] = True
    return frames, square


@pytest.mark.parametrize("pan", [0, 3])
def test_of_two_equal_squares_only_the_moving_one_is_outlined(detector, photo, pan):
    frames, square = two_squares(photo, pan)
    found = detector(*frames)
    outline = square ^ ndimage.binary_erosion(square)
    assert np.median(ndimage.maximum_filter(found, 5)[outline]) > 0.4
    # two-stream sees no second frame, so it believes the wrong flow where a pan carries pixels out of view.
    leaving = 0 if "next_image" in detector.network.needs else 4 * pan
    assert found[:, leaving:][ndimage.distance_transform_edt(~outline)[:, leaving:] > 20].max() < 0.2


def test_only_the_spatial_stream_sees_the_square_that_stands_still(photo):
    frames, _ = two_squares(photo, 0)
    spatial, dynamic = (caffe_compat.Detector("two-stream", blob=blob)(*frames) for blob in ("spatial", "dynamic"))
    still_side, moving_side = np.s_[70:110, 37:43], np.s_[70:110, 167:173]
    assert spatial[still_side].mean() > 0.5 * spatial[moving_side].mean() > np.median(spatial)
    assert dynamic[still_side].mean() < 0.1 * dynamic[moving_side].mean()


def test_a_plain_compressed_road_is_fainter_than_the_car(shared):
    """In these frames the exposure drifts, and DIS finds 20 pixels of flow on the road to the right of the car."""
    frames = [frame.image for frame in islice(Video(shared / "data/clips/car-detection.mp4"), 80, 82)]
    found = caffe_compat.Detector("motion")(*frames)
    assert np.mean(found[:, 470:740] > 0.1) < 0.005
    assert found[60:345, 270:450].max() > 0.5


@pytest.mark.slow
def test_two_stream_exports_with_both_inputs(photo, tmp_path):
    frames, _ = two_squares(photo, 3)
    report = caffe_compat.export_onnx(caffe_compat.load("two-stream"), tmp_path / "net.onnx")
    assert list(report.inputs) == ["data", "flow"]
    found, expected = (caffe_compat.Detector(model)(*frames) for model in (tmp_path / "net.onnx", "two-stream"))
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "data", "split", "ap"),
    [
        ("motion", "MPI-Sintel", "", 0.628),
        ("motion", "DAVIS", "val", 0.550),
        ("two-stream", "MPI-Sintel", "", 0.609),
        ("two-stream", "DAVIS", "val", 0.466),
    ],
)
def test_the_scores_on_its_card(shared, model, data, split, ap):
    assert score_model(caffe_compat.Detector(model), shared / "data" / data, split=split).ap == pytest.approx(
        ap, abs=0.004
    )
