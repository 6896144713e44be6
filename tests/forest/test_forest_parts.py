import cv2
import numpy as np
import pytest
from scipy.ndimage import label as connected_regions

from caffe_compat import CaffeCompatError
from caffe_compat.evaluation import truth_from_mask
from caffe_compat.forest.channels import appearance_channels, flow_channels
from caffe_compat.forest.patches import PatchPool, cut_into_segments
from caffe_compat.forest.predicting import predict
from caffe_compat.forest.trees import Forest


def texture(seed, shape=(48, 64)):
    return cv2.GaussianBlur(np.random.default_rng(seed).uniform(0, 255, (*shape, 3)).astype(np.float32), (0, 0), 1)


def segments_of(boundaries):
    segments = np.empty(256, np.uint8)
    cut_into_segments(boundaries, segments, np.empty(256, np.int64))
    return segments.reshape(16, 16)


def packed(segments):
    digits = np.append(segments.ravel(), [0] * 8).reshape(22, 12)
    return digits @ 4 ** np.arange(12)


def stump(first, second, threshold, segments):
    """One tree of one test: no boundary below the threshold, and `segments` from there up."""
    nodes = np.float32([[[first, second, threshold, 1], [0, 0, 0, 0], [0, 0, 0, -1]]])
    return Forest(nodes, np.float32([[np.zeros(23), [*packed(segments), 1]]]))


HALVES = np.tile(np.arange(16) >= 8, (16, 1)).astype(int)


@pytest.mark.parametrize(("turn", "orientation"), [(lambda a: a, 0), (lambda a: a.transpose(1, 0, 2), 2)])
def test_a_step_shows_in_the_gradient_of_its_own_direction_at_both_scales(turn, orientation):
    image = np.zeros((33, 33, 3), np.float32)
    image[:, 16:] = 200
    channels = appearance_channels(turn(image))
    assert channels.shape == (17, 17, 13)
    for start in (3, 8):
        length, by_direction = channels[..., start], channels[..., start + 1 : start + 5]
        assert np.flatnonzero(turn(length[..., None]).max(axis=(0, 2)) > 1e-3).tolist() == [7, 8]
        np.testing.assert_allclose(by_direction[..., orientation], length, atol=1e-3)


def test_flow_channels_ignore_a_pan_and_show_a_wrong_flow():
    image, still = texture(0), np.zeros((48, 64, 2), np.float32)
    moved, inner = np.roll(image, 4, axis=1), np.s_[:, :-4]
    at_rest = flow_channels(image, image, still)
    np.testing.assert_allclose(at_rest, np.broadcast_to([0.5] * 2 + [0] * 7, at_rest.shape), atol=1e-3)
    np.testing.assert_allclose(
        flow_channels(image, moved, still + np.float32([4, 0]))[inner], at_rest[inner], atol=2e-3
    )
    assert (flow_channels(image, moved, still)[..., 7:].mean(axis=(0, 1)) > 0.3).all()


def test_an_outline_cuts_a_patch_into_the_regions_that_it_came_from():
    assert np.array_equal(segments_of(truth_from_mask(HALVES).annotators[0]), 1 - HALVES)
    open_curve = np.zeros((16, 16), bool)
    open_curve[:9, 7] = True
    assert not segments_of(open_curve).any()


@pytest.mark.parametrize("density", [0.2, 0.4, 0.6, 0.9, 1])
def test_segments_are_scipys_largest_regions(density):
    boundaries = np.random.default_rng(0).random((16, 16)) < density
    regions, count = connected_regions(~boundaries)
    segments = segments_of(boundaries)
    largest = np.argsort(-np.bincount(regions.ravel())[1:], kind="stable")[:4] + 1
    assert segments.max() == max(min(count, 4) - 1, 0)
    for rank, region in enumerate(largest):
        assert (segments[regions == region] == rank).all()


def test_a_pool_leaves_out_patches_that_touch_unknown_labels():
    label = np.zeros((40, 80), np.float32)
    label[:, [20, 60]], label[:, 50:] = 1, 255
    pool = PatchPool([(np.zeros((20, 40, 1), np.float32), label)])
    patches = pool.draw(10**6, 0.5, np.random.default_rng(0))
    centres = 2 * (patches.starts.astype(int) // 3 % pool.sheet.shape[1])
    assert centres.min() >= 8 and centres.max() + 8 <= 50
    assert np.array_equal(patches.rows > 0, (centres - 8 <= 20) & (centres + 8 > 20))
    assert (patches.rows > 0).mean() == 0.5


@pytest.mark.parametrize(
    ("sharpen", "step", "columns"), [(0, 22, [19, 20]), (1, 22, [20, 21]), (2, 22, [21, 22]), (2, 18, [17, 18])]
)
def test_a_leafs_boundary_lands_on_its_patch_and_moves_to_the_pictures_step(sharpen, step, columns):
    channels = np.zeros((24, 24, 1), np.float32)
    channels[:, 10] = 1  # blurred to a half, so that only the patches around column 20 pass
    image = np.tile(255 * (np.arange(47) >= step).astype(np.float32)[:, None], (48, 1, 3))
    found = predict(stump((8 * 16 + 8) * 3, 2, 100, HALVES), image, channels, 1, sharpen)
    assert found.shape == (48, 47)
    assert sorted(found[24].argsort()[-2:]) == columns


@pytest.mark.parametrize(
    ("column", "value"), [(0, 1e6), (1, -1), (0, np.nan), (3, 2), (3, 0.5), (3, -2), (3, np.nan), (3, -1e30)]
)
def test_damaged_nodes_are_refused(column, value):
    forest = stump(0, 2, 100, HALVES)
    forest.nodes[0, 0, column] = value
    with pytest.raises(CaffeCompatError, match="damaged"):
        predict(forest, texture(0), np.zeros((24, 32, 1), np.float32), 1, 2)
