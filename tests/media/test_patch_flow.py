import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from caffe_compat.data.layouts import read_scenes
from caffe_compat.media.flow import dis_flow
from caffe_compat.media.flow_files import read_flow
from caffe_compat.media.images import read_image
from caffe_compat.media.patch_flow.refinement import refined
from tests.project.manual import SAMPLE

PHOTO = cv2.cvtColor(read_image(SAMPLE), cv2.COLOR_RGB2GRAY)


def newton_flow(first, second):
    return dis_flow(first, second, "dis-newton")


def errors(flow, truth):
    return np.linalg.norm(flow - truth, axis=2)


def pulled_back(picture, flow):
    """The frame from which `flow` leads to `picture`."""
    return ndimage.map_coordinates(picture, np.indices(picture.shape) + flow.T[::-1].swapaxes(1, 2), mode="nearest")


@pytest.mark.parametrize("shift", [(0.3, -0.2), (25, 11)])
@pytest.mark.parametrize("brighter", [0, 20])
def test_a_turn_and_a_shift_are_found_whatever_the_exposure(shift, brighter):
    y, x = np.indices(PHOTO.shape) - np.divide(PHOTO.shape, 2)[:, None, None]
    truth = np.dstack([0.01 * x - 0.02 * y + shift[0], 0.02 * x + 0.01 * y + shift[1]])
    first = cv2.add(pulled_back(PHOTO.astype(float), truth).round().clip(0, 255).astype(np.uint8), brighter)
    assert np.median(errors(newton_flow(first, PHOTO), truth)[20:-20, 40:-40]) < 0.15


def test_a_moving_square_keeps_its_outline():
    first, second = PHOTO.copy(), PHOTO.copy()
    first[60:140, 100:180] = second[66:146, 92:172] = PHOTO[::-1, ::-1][60:140, 100:180]
    truth = np.zeros((*PHOTO.shape, 2))
    truth[60:140, 100:180] = -8, 6
    wrong = errors(newton_flow(first, second), truth) > 2
    assert not wrong[68:132, 108:172].any()
    assert wrong.sum() <= (errors(dis_flow(first, second), truth) > 2).sum()


def test_refinement_brings_a_wrong_flow_back_up_to_the_borders():
    second, truth = PHOTO[40:115, 90:193].astype(np.float32), np.full((75, 103, 2), (0.5, -0.25), np.float32)
    wrong = truth + np.float32([0.2, 0.2])
    before, after = (errors(each, truth) for each in (wrong, refined(pulled_back(second, truth), second, wrong)))
    for part in (np.s_[:], np.s_[0], np.s_[-1], np.s_[:, 0], np.s_[:, -1]):
        assert after[part].mean() < before[part].mean() / 2


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 140), st.integers(1, 140), st.sampled_from([2, 256]))
def test_unrelated_noise_of_any_size_gives_the_same_finite_flow_each_time(height, width, levels):
    frames = np.random.default_rng(height).integers(0, levels, (2, height, width), np.uint8) * (255 // (levels - 1))
    flow = newton_flow(*frames)
    assert flow.shape == (height, width, 2) and np.isfinite(flow).all()
    assert np.array_equal(flow, newton_flow(*frames))


@pytest.mark.parametrize("data", ["Middlebury", "FlyingChairs", "MPI-Sintel"])
def test_its_error_on_public_pairs_is_level_with_opencvs(shared, data):
    totals = np.zeros(2)
    for scene in read_scenes(shared / "data" / data, ""):
        frames, truth = [read_image(scene.image), read_image(scene.next_image)], read_flow(scene.flow)
        totals += [np.nanmean(errors(estimate(*frames), truth)) for estimate in (newton_flow, dis_flow)]
    assert 0 < totals[0] < 1.1 * totals[1]
