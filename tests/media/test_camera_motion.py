import numpy as np
import pytest

from caffe_compat.media.camera_motion import camera_flow, relative_flow


@pytest.fixture
def camera():
    y, x = np.mgrid[:90, :160]
    return np.dstack([12 + 0.03 * x - 0.02 * y, -5 + 0.02 * x + 0.03 * y]).astype(np.float32)


@pytest.mark.parametrize("box", [np.s_[40:55, 70:90], np.s_[15:80, 30:130], np.s_[30:, :50]])
def test_a_subject_does_not_sway_the_cameras_flow(camera, box):
    flow = camera.copy()
    flow[box] += (6, -8)
    assert np.abs(camera_flow(flow) - camera).max() < 0.1


def test_the_subject_is_about_fifty_and_the_rest_nothing(camera):
    camera[20:60, 40:100] += (6, -8)
    relative = relative_flow(camera)
    np.testing.assert_allclose(relative[30, 50], np.array([6, -8, 10]) * 50 / 10.5, atol=1.5)
    assert not relative[70:].any()


def test_noise_is_not_scaled_up():
    noise = np.random.default_rng(0).normal(0, 0.02, (40, 50, 2)).astype(np.float32)
    assert np.abs(relative_flow(noise)).max() < 10
    assert relative_flow(np.zeros((1, 1, 2), np.float32)).tolist() == [[[0, 0, 0]]]
