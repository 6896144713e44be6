import re

import numpy as np
import pytest

import caffe_compat
from caffe_compat.inference.scoring import score_model
from caffe_compat.media.flow import dis_flow
from caffe_compat.media.images import read_image
from caffe_compat.media.video import Video
from caffe_compat.models import WEIGHTS
from tests.project.manual import SAMPLE
from tests.prototxt.test_motion_model import two_squares

# Read off the clip's frames: the stretches without a car, and (frame, x, y) where each car is first and last whole.
EMPTY_ROAD = [*range(53), *range(110, 179), *range(240, 313), *range(349, 376)]
CARS = [
    ((76, 361, 259), (86, 348, 131)),
    ((202, 178, 140), (208, 170, 246)),
    ((208, 390, 259), (216, 382, 148)),
    ((330, 225, 161), (334, 216, 259)),
]


@pytest.fixture(scope="module")
def segmenter():
    return caffe_compat.Segmenter("moving-objects")


def test_identical_frames_have_no_mask(segmenter):
    assert not segmenter(SAMPLE, SAMPLE).any()


@pytest.mark.parametrize("pan", [0, 3])
def test_of_two_equal_squares_only_the_moving_one_is_found(segmenter, pan):
    frames, square = two_squares(read_image(SAMPLE), pan)
    mask = segmenter(*frames) > 0
    assert (mask & square).sum() / (mask | square).sum() > 0.8
    (found,) = segmenter.objects(mask.astype(np.int32))
    assert found["box"] == pytest.approx([170, 60, 230, 120], abs=6)


@pytest.mark.parametrize("resolution", [None, 96])
def test_it_shares_its_two_flows_with_motion(resolution):
    sizes, (frames, _) = [], two_squares(read_image(SAMPLE), 0)

    def flow(first, second):
        sizes.append(len(first))
        return dis_flow(first, second)

    caffe_compat.Segmenter("moving-objects", flow=flow, resolution=resolution)(*frames)
    assert sizes == [resolution or 181] * 2


@pytest.mark.slow
def test_cars_have_masks_and_the_empty_road_has_none(segmenter, shared):
    frames = [frame.image for frame in Video(shared / "data/clips/car-detection.mp4")]
    assert [number for number in EMPTY_ROAD[::3] if segmenter(*frames[number : number + 2]).any()] == []
    for first, last in CARS:
        track = np.linspace(first, last, last[0] - first[0] + 1).round().astype(int)
        covered = [segmenter(*frames[at : at + 2])[y - 70 : y + 70, x - 35 : x + 35].mean() for at, x, y in track]
        assert np.mean(np.greater(covered, 0.8)) >= 0.9


@pytest.mark.slow
def test_the_score_on_its_card(segmenter, shared):
    (stated,) = re.findall(r"\| These \| ([\d.]+) ", (WEIGHTS / "moving-objects.md").read_text(encoding="utf-8"))
    assert score_model(segmenter, shared / "data/DAVIS").summary()["J"] == pytest.approx(float(stated), abs=0.004)
