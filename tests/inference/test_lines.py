"""Line drawings, from maps of known shapes and from photos."""

import re
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
from matplotlib.cbook import get_sample_data
from scipy import ndimage
from scipy.spatial import KDTree

import caffe_compat
from caffe_compat.evaluation import thin
from caffe_compat.inference.lines.drawing import Drawing
from caffe_compat.inference.lines.pen_order import in_pen_order
from caffe_compat.inference.lines.skeleton import Skeleton
from caffe_compat.inference.lines.tracing import trace_lines, trace_scribble

SIZE = (80, 100)
Y, X = np.indices(SIZE)
RING = np.hypot(X - 50.3, Y - 39.6) - 25
PHOTOS = [Path(caffe_compat.__file__).with_name("sample.jpg"), get_sample_data("grace_hopper.jpg", asfileobj=False)]


def ridge(distance, spread=1.5):
    return np.exp(-(distance**2) / (2 * spread**2)).astype(np.float32)


def piece_sizes(lines):
    return np.bincount(ndimage.label(lines, np.ones((3, 3)))[0].ravel())[1:]


def svg_curves(text):
    """For each path, points along its Bézier curves, and whether it is closed."""
    for element in ElementTree.fromstring(text).iter("{http://www.w3.org/2000/svg}path"):
        points = np.array(re.findall(r"-?[\d.]+", element.get("d")), float).reshape(-1, 2)
        t = np.linspace(0, 1, 200)[:, None]
        weights = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])
        curves = [weights @ points[start : start + 4] for start in range(0, len(points) - 1, 3)]
        yield np.vstack(curves), element.get("d").endswith("Z")


@pytest.mark.parametrize(("spread", "peak"), [(0.8, 0.35), (1.2, 1), (2.5, 0.9)])
def test_ring_is_one_round_loop_whatever_the_width_and_brightness(spread, peak):
    drawing = trace_lines(peak * ridge(RING, spread), (800, 1000))
    (path,) = drawing.paths
    assert (path[0] == path[-1]).all()
    rows, columns = np.nonzero(drawing.pixels())
    assert np.abs(np.hypot(columns - 507.5, rows - 400.5) - 250).max() < 3  # a staircase strays by 5 to 7
    assert len(rows) == pytest.approx(250 * 4 * 2**0.5, rel=0.02)  # the pixels of a thin circle
    assert len(piece_sizes(drawing.pixels())) == 1

    ((points, is_closed),) = svg_curves(drawing.svg())
    assert is_closed
    assert np.abs(np.hypot(*(points - (508, 401)).T) - 250).max() < 5
    assert drawing.svg().count("C") <= 8


def test_nearly_level_line_has_no_steps():
    (path,) = trace_lines(ridge(Y - 30 - X / 25), SIZE).paths
    assert np.abs(path[5:-5, 1] - 30 - path[5:-5, 0] / 25).max() < 0.1


@pytest.mark.parametrize(("gap", "level", "pieces"), [(4, 0, 1), (8, 0.25, 1), (8, 0, 2), (20, 0.25, 2)])
def test_small_gaps_are_joined(gap, level, pieces):
    soft = ridge(Y - 40)
    soft[:, 45 : 45 + gap] *= level
    assert len(trace_lines(soft, SIZE).paths) == pieces


def test_specks_go_and_the_threshold_chooses_among_the_rest():
    soft = ridge(Y - 20) + 0.3 * ridge(Y - 60) + ridge(np.hypot(X - 50, Y - 40))

    def rows(threshold):
        return np.flatnonzero(trace_lines(soft, SIZE, threshold).pixels()[:, 10:90].any(axis=1)).tolist()

    assert (rows(None), rows(0.5), rows(0.2), rows(0)) == ([20], [20], [20, 60], [20, 60])


def test_stroke_goes_straight_through_a_junction_and_the_branch_meets_it():
    soft = np.maximum(ridge(Y - 20), ridge(X - 50) * (Y > 20))
    stem, bar = sorted(trace_lines(soft, SIZE).paths, key=len)
    assert np.ptp(bar[:, 0]) > 90
    assert KDTree(bar).query(stem[[0, -1]])[0].min() == 0


@pytest.mark.parametrize("seed", range(10))
def test_strokes_cover_each_link_once(seed):
    mask = thin(np.random.default_rng(seed).random((20, 1 + 3 * seed)) < 0.55)
    skeleton = Skeleton(mask)
    pixels = set(map(tuple, np.argwhere(mask.T)))
    expected = [
        sorted([(x, y), (x + dx, y + dy)])
        for x, y in pixels
        for dx, dy in ((1, 0), (0, 1), (1, 1), (-1, 1))
        if (x + dx, y + dy) in pixels and not (dx and dy and pixels & {(x + dx, y), (x, y + dy)})
    ]
    row, stops, _ = skeleton.strokes()
    drawn = [sorted(link) for path in np.split(skeleton.points[row], stops) for link in pairwise(map(tuple, path))]
    assert sorted(drawn) == sorted(expected)


@pytest.mark.parametrize("trace", [trace_lines, trace_scribble])
@pytest.mark.parametrize("size", [(1, 1), (1, 40), (40, 2), (30, 30)])
def test_blank_and_faint_maps_give_blank_drawings(trace, size):
    for level in (0, 0.05):
        drawing = trace(level * np.random.default_rng(0).random(size, np.float32), size)
        assert drawing.pixels().shape == size
        assert not drawing.pixels().any()
        assert not list(svg_curves(drawing.svg()))


@pytest.mark.parametrize("side", [256, 512, 1536])
@pytest.mark.parametrize("spread", [1, 2.5])
def test_scribble_is_as_bold_as_controlnets(side, spread):
    """ControlNet blurs a line one pixel wide by 3 pixels, at a side of 512, and keeps what exceeds 4 of 255."""
    rows = np.indices((512, 512))[0]
    width = (cv2.GaussianBlur(np.uint8(rows == 200) * 255, (0, 0), 3) > 4)[:, 256].sum()
    column = trace_scribble(ridge(rows - 200, spread), (side, side)).pixels()[:, side // 2]
    assert column.sum() == pytest.approx(width * side / 512, rel=0.3)
    assert np.flatnonzero(column).mean() + 0.5 == pytest.approx(200.5 * side / 512, abs=1)


def test_pen_always_moves_to_the_nearest_free_end():
    paths = list(np.random.default_rng(0).random((300, 2, 2)))
    left, pen = {path.tobytes(): path for path in paths}, np.zeros(2)
    for path in in_pen_order(paths):
        assert np.linalg.norm(path[0] - pen) == pytest.approx(np.linalg.norm([*left.values()] - pen, axis=2).min())
        del left[path.tobytes() if path.tobytes() in left else path[::-1].tobytes()]
        pen = path[-1]
    assert not left


def test_svg_keeps_corners():
    side = np.arange(100, dtype=np.float32)
    corner = np.vstack([np.column_stack([side, 0 * side]), np.column_stack([0 * side + 100, side])])
    ((points, is_closed),) = svg_curves(Drawing([corner], (120, 120), detail=1).svg())
    assert not is_closed
    assert KDTree(points - 0.5).query(corner)[0].max() < 0.5
    assert np.minimum(np.abs(points[:, 1] - 0.5), np.abs(points[:, 0] - 100.5)).max() < 0.5


@pytest.mark.parametrize("resolution", [None, 160, 640])
def test_lines_of_photos_are_thin_and_whole(resolution):
    detector = caffe_compat.Detector(style="lines", resolution=resolution)
    for photo in PHOTOS:
        lines = detector(photo)
        assert set(np.unique(lines)) == {0, 1}
        assert lines.sum() > 1000
        assert thin(lines).sum() > 0.98 * lines.sum()
        assert (piece_sizes(lines) < 10).mean() < 0.05
