import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from skimage.morphology import thin as reference_thin

from caffe_compat.evaluation import Protocol, Truth, thin
from caffe_compat.evaluation.counting import count_matches
from caffe_compat.evaluation.matching import Matcher


def best_assignment(predicted, true, radius):
    """By SciPy: the most pairs there can be, and their least cost."""
    distance = cdist(np.argwhere(predicted), np.argwhere(true))
    cost = np.where(distance <= radius, np.rint(100 * distance), 1e8)
    chosen = cost[linear_sum_assignment(cost)]
    return int((chosen < 1e8).sum()), int(chosen[chosen < 1e8].sum())


@pytest.mark.parametrize("seed", range(25))
def test_matched_pixels_are_those_of_a_best_assignment_as_pixels_come_and_go(seed):
    rng = np.random.default_rng(seed)
    radius, steps = rng.uniform(0, 5), 70
    present = np.pad(rng.random((steps, 14, 17)) < rng.uniform(0.02, 0.6, (steps, 1, 1)), ((0, 0), (6, 6), (6, 6)))
    true = np.pad(rng.random((14, 17)) < rng.uniform(0.05, 0.5), 6)
    pixels = np.flatnonzero(present.any(0))
    bits = np.zeros((2, pixels.size), np.int64)
    for step in range(steps):
        bits[step // 64] |= present[step].ravel()[pixels].astype(np.int64) << (step % 64)

    matched = Matcher(pixels, bits, steps, true.shape, radius).match(np.flatnonzero(true), seed)

    for step in range(steps):
        ours = np.zeros(true.shape, bool)
        ours.ravel()[pixels] = (matched[step // 64] >> (step % 64)) & 1
        assert not (ours & ~present[step]).any()
        pairs, cost = best_assignment(present[step], true, radius)
        assert ours.sum() == pairs
        assert best_assignment(ours, true, radius) == (pairs, cost)


@pytest.mark.parametrize("thresholds", [1, 7, 64, 130])
def test_counts_equal_thinning_and_matching_afresh_at_each_threshold(thresholds):
    rng = np.random.default_rng(thresholds)
    soft = gaussian_filter(rng.random((31, 40)), 1)
    soft = (soft - soft.min()) / np.ptp(soft)
    truths = rng.random((2, 31, 40)) < 0.08
    protocol = Protocol(nms=False, thresholds=thresholds, max_dist=0.045)

    counts = count_matches(soft, truths, protocol)

    for index, level in enumerate(protocol.levels):
        lines = reference_thin(soft >= level)
        assert counts.predicted[index] == lines.sum()
        expected = [best_assignment(lines, truth, 0.045 * np.hypot(31, 40))[0] for truth in truths]
        assert counts.pairs[:, index].tolist() == expected
        assert max(expected) <= counts.correct[index] <= min(sum(expected), lines.sum())


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (2, 2), (33, 47)])
@pytest.mark.parametrize("density", [0, 0.3, 0.7, 1])
def test_thinning_equals_scikit_image(shape, density):
    mask = np.random.default_rng(0).random(shape) < density
    assert np.array_equal(thin(mask), reference_thin(mask))
    assert np.array_equal(thin(mask.T), reference_thin(np.ascontiguousarray(mask.T)))


def test_unknown_pixels_count_neither_for_nor_against():
    lines = np.zeros((2, 40, 40), bool)
    lines[0, :, 5], lines[0, :, 25], lines[1, :, 5], lines[1, :, 35] = True, True, True, True
    known = np.tile(np.arange(40) < 20, (40, 1))
    table = count_matches(lines[0], Truth(lines[1:], known), Protocol(nms=False, thresholds=1)).table
    assert table.tolist() == [[40, 40, 40, 40]]
