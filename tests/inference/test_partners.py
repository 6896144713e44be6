"""Cuts, repeated frames and gaps in clips."""

from itertools import islice, pairwise

import cv2
import numpy as np
import pytest

from caffe_compat import CaffeCompatError, Detector
from caffe_compat.inference.clips import Frame
from caffe_compat.inference.partners import is_cut, partners
from caffe_compat.inference.shots import shots
from caffe_compat.media.images import read_image, resize
from caffe_compat.media.video import Video, write_video
from caffe_compat.models import WEIGHTS

PHOTO = resize(read_image(WEIGHTS.parent / "caffe_compat/sample.jpg"), 400, 600)
SCENES = {"a": PHOTO[:144, :256], "b": PHOTO[200:344, 300:556][::-1]}


def frame(name):
    """For "a3", the scene `a` with its object moved three steps."""
    picture, left = SCENES[name[0]].copy(), 20 + 5 * int(name[1:])
    picture[50:100, left : left + 50] = 255 - PHOTO[150:200, 250:300]
    return picture


def chosen(names, gap=1):
    frames = [Frame(name, name, frame(name)) for name in names.split()]
    pairs = [partners(shot, gap) for shot in shots(frames, reach=gap + 3)]
    return " ".join((following or previous).name for previous, following in pairs)


@pytest.mark.parametrize(
    ("names", "gap", "expected"),
    [
        ("a0 a1 a2", 1, "a1 a2 a1"),
        ("a0 a1 b2 b3", 1, "a1 a0 b3 b2"),
        ("a0 b1", 1, "b1 a0"),
        ("a0 a1 a1 a2", 1, "a1 a2 a2 a1"),
        ("a0 a0 a1 a1 a1 a1 a2 a2", 1, "a1 a1 a2 a2 a2 a2 a1 a1"),
        ("a0 a1 a1 b0 b1", 1, "a1 a0 a0 b1 b0"),
        ("a0 a1 a1 a1 a1 a1 a2", 1, "a1 a1 a1 a1 a1 a2 a1"),
        ("a0 a0", 1, "a0 a0"),
        ("a0 a1 a2 a3 a4 a5 b0 b1", 3, "a3 a4 a5 a0 a1 a2 b1 b0"),
    ],
)
def test_partners(names, gap, expected):
    assert chosen(names, gap) == expected


def test_a_cut_is_told_from_a_pan_a_flash_and_noise():
    def thumbnail(picture):
        return resize(cv2.copyMakeBorder(picture, 20, 20, 0, 0, cv2.BORDER_CONSTANT), 64, 112)

    start = thumbnail(SCENES["a"])
    assert is_cut(start, thumbnail(SCENES["b"]))
    assert not is_cut(start, thumbnail(PHOTO[6:150, 20:276]))
    assert not is_cut(start, thumbnail(cv2.add(SCENES["a"], (60, 60, 60, 0))))
    assert not is_cut(*np.random.default_rng(0).integers(120, 130, (2, 64, 112, 3), np.uint8))


def test_a_compressed_clip_with_a_repeat_and_a_cut_is_steady(cli, tmp_path):
    with write_video(tmp_path / "clip.mp4") as add:
        for name in ("a0", "a1", "a2", "a2", "a3", "a4", "b5", "b6", "b7"):
            add(frame(name))
    assert cli("detect", tmp_path / "clip.mp4", "-o", tmp_path / "maps", "--model", "motion").status == 0
    areas = np.array([(read_image(path) > 127).mean() for path in sorted(tmp_path.glob("maps/*.png"))])
    assert len(areas) == 9
    assert 0.6 < areas.min() / np.median(areas) <= areas.max() / np.median(areas) < 1.6


def test_a_gap_reaches_the_network(passing):
    frames = [frame(f"a{step}") for step in range(4)]
    model = passing("NEXT_IMAGE", 3)
    first = next(Detector(model, channel=1, gap=2).stream(frames))
    np.testing.assert_array_equal(first, frames[2][..., 1])
    for options in ({"model": model, "gap": 0}, {"model": "edges", "gap": 2}):
        with pytest.raises(CaffeCompatError, match="gap"):
            Detector(**options)


@pytest.mark.slow
def test_real_videos_have_cuts_only_between_them(shared):
    paths = sorted(shared.glob("data/DAVIS-train/videos/*.mp4"))
    clips = [[resize(each.image, 64, 112) for each in islice(Video(path), 45, 55)] for path in paths]
    clips = [clip for clip in clips if clip]
    assert not any(is_cut(*clip[index : index + 2]) for clip in clips for index in range(len(clip) - 1))
    assert all(is_cut(one[0], other[0]) for one in clips for other in clips if one is not other)
    boxed = [cv2.copyMakeBorder(clip[0][8:-8], 8, 8, 0, 0, cv2.BORDER_CONSTANT) for clip in clips]
    assert all(is_cut(*pair) for pair in pairwise(boxed))
