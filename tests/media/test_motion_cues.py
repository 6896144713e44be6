import numpy as np
import pytest

from caffe_compat.media.inputs import ROLES
from caffe_compat.media.motion_cues import CUES, motion_cues


def squashed(value):
    return 40 * value / (np.abs(value) + 0.1) ** 0.75


def named(*arguments):
    return dict(zip(CUES, motion_cues(*arguments), strict=True))


@pytest.fixture
def frame():
    return np.random.default_rng(0).integers(0, 256, (21, 35, 3), np.uint8)


def test_a_shift_that_the_flow_explains_leaves_no_error(frame):
    flow = np.broadcast_to(np.float32([3, 0]), (21, 35, 2))
    cues = named(frame, np.roll(frame, 3, 1), flow, -flow)
    moving = {name for name, cue in cues.items() if cue[:, :-3].any()}
    assert moving == {"speed", "frame difference", "image gradient"}
    assert "warping error" in {name for name, cue in named(frame, frame, flow, -flow).items() if cue.any()}


def test_derivatives_and_round_trip_against_numpy(frame):
    flow = np.random.default_rng(1).normal(0, 3, (21, 35, 2)).astype(np.float32)
    cues = named(frame, frame, flow, np.zeros_like(flow))
    for name, component, axis in (("du/dx", 0, 1), ("du/dy", 0, 0), ("dv/dx", 1, 1), ("dv/dy", 1, 0)):
        expected = squashed(2 * np.gradient(flow[..., component], axis=axis))
        assert np.abs(cues[name] - expected)[1:-1, 1:-1].max() <= 1
    assert np.abs(cues["round trip error in y"] - squashed(flow[..., 1] / 2)).max() <= 1


def test_one_pixel_and_huge_flow(frame):
    flow = np.full((1, 1, 2), 1e8, np.float32)
    cues = motion_cues(frame[:1, :1], frame[:1, :1], flow, flow)
    assert cues.shape == (ROLES["MOTION_CUES"].channels, 1, 1)
    assert cues[CUES.index("speed")] == 127
