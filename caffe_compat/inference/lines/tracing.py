"""Following the ridges of a soft map. Lengths are in the map's pixels."""

from dataclasses import replace

import cv2
import numpy as np
from scipy.ndimage import map_coordinates

from caffe_compat.evaluation.suppression import suppress
from caffe_compat.evaluation.thinning import thin
from caffe_compat.inference.lines import SCRIBBLE_SIDE
from caffe_compat.inference.lines.drawing import Drawing
from caffe_compat.inference.lines.skeleton import Indices, Skeleton
from caffe_compat.inference.output_maps import Size
from caffe_compat.jit import compiled
from caffe_compat.media import Array, Map
from caffe_compat.media.blur import triangle_blur
from caffe_compat.media.images import resize

_SHARE_OF_STRONG = 0.6  # the default threshold, as a share of the map's strong ridges
_LEAST_THRESHOLD = 0.15
_FADING = 0.6  # a line goes on down to this share of the threshold
_BLANK_GAP = 4
_FAINT_GAP = 9  # where the map shows a trace of a line
_LARGEST_HOLE = 12
_LONGEST_SPUR = 6
_SHORTEST_FRAGMENT = 4  # before gaps are joined
_SHORTEST_PIECE = 12

# ControlNet's scribbles, at SCRIBBLE_SIDE.
_SCRIBBLE_BLUR, _SCRIBBLE_PEN = 3, 12


def trace_lines(soft: Map, size: Size, threshold: float | None = None) -> Drawing:
    """The lines of a map, for a picture of `size` that it covers. Each piece reaches `threshold` somewhere."""
    zoom = np.divide(size, soft.shape)[::-1]
    shortest = _SHORTEST_PIECE / min(1, *zoom)  # a speck in neither the map nor the picture
    skeleton = Skeleton(_centre_lines(soft, threshold, shortest))
    row, stops, between = skeleton.strokes()
    points = (_smoothed(skeleton.points, between, soft) + 0.5) * zoom - 0.5
    points = points.clip(0, np.subtract(size, 1)[::-1]).astype(np.float32)
    return Drawing(np.split(points[row], stops)[:-1], size, float(zoom.max()))


def trace_scribble(soft: Map, size: Size, threshold: float | None = None) -> Drawing:
    """The main lines of a map, for a pen that is as bold at any size as in ControlNet's scribbles."""
    unit = min(size) / SCRIBBLE_SIDE
    zoom = max(unit, min(np.divide(size, soft.shape)))
    soft = resize(soft, *(max(1, round(side / zoom)) for side in size))
    blurred = np.asarray(cv2.GaussianBlur(soft, (0, 0), _SCRIBBLE_BLUR * unit / zoom), np.float32)
    blurred *= soft.max() / (blurred.max() or 1)  # or thin lines would fade more than thick ones
    return replace(trace_lines(blurred, size, threshold), pen=max(_SCRIBBLE_PEN * unit, 2))


def _centre_lines(soft: Map, threshold: float | None, shortest: float) -> Array:
    ridges = _ridges(soft)
    threshold = _default_threshold(soft[ridges]) if threshold is None else threshold
    floor = max(_FADING * threshold, 0.01)
    lines = thin(ridges & (soft >= floor))
    _remove_pieces(lines, soft, _SHORTEST_FRAGMENT, (floor + threshold) / 2)
    _join_gaps(lines, soft, floor / 2)
    _fill_holes(lines)
    lines = thin(lines)
    _remove_spurs(lines)
    _remove_pieces(lines, soft, shortest, threshold)
    return lines


def _ridges(soft: Map) -> Array:
    """Suppression also keeps ledges on the side of a strong line, and slopes that the border cuts off."""
    ridges: Array = (suppress(soft) > 0) & (soft >= triangle_blur(soft, 5) - 1e-3)
    ridges[[0, -1]] = ridges[:, [0, -1]] = False
    return ridges


def _default_threshold(ridges: Array) -> float:
    """Models differ in how bright they draw a sure boundary, so the map's own strong ridges set the scale."""
    ridges = ridges[ridges > _LEAST_THRESHOLD]
    return max(_SHARE_OF_STRONG * float(np.quantile(ridges, 0.95)) if ridges.size else 0, _LEAST_THRESHOLD)


def _remove_pieces(lines: Array, soft: Map, shortest: float, threshold: float) -> None:
    count, labels = cv2.connectedComponents(lines.view(np.uint8))
    pixels = np.flatnonzero(lines)
    pieces = np.asarray(labels, np.int32).ravel()[pixels]
    is_strong = np.bincount(pieces[soft.ravel()[pixels] >= threshold], minlength=count) > 0
    is_kept = is_strong & (np.bincount(pieces, minlength=count) >= shortest)
    lines.flat[pixels[~is_kept[pieces]]] = False


def _fill_holes(lines: Array) -> None:
    _, labels, statistics, _ = cv2.connectedComponentsWithStats((~lines).view(np.uint8), connectivity=4)
    lines |= (statistics[:, cv2.CC_STAT_AREA] <= _LARGEST_HOLE)[np.asarray(labels, np.int32)]


def _remove_spurs(lines: Array) -> None:
    skeleton = Skeleton(lines)
    x, y = skeleton.points[skeleton.spurs(_LONGEST_SPUR)].T
    lines[y, x] = False


def _join_gaps(lines: Array, soft: Map, faint: float) -> None:
    skeleton = Skeleton(lines)
    ends, headings = skeleton.ends()
    kinds = lines.astype(np.uint8)
    kinds[skeleton.points[ends, 1], skeleton.points[ends, 0]] = 2
    _bridge(lines, kinds, soft, skeleton.points[ends], headings, faint)


@compiled
def _bridge(lines: Array, kinds: Array, soft: Map, ends: Indices, headings: Array, faint: float) -> None:
    """Draw from each end to the nearest line ahead, by preference to its end. `kinds` is 1 on lines and 2 on ends."""
    for number in range(len(ends)):
        x, y = ends[number, 0], ends[number, 1]
        if kinds[y, x] != 2:  # another end has come to this one
            continue
        least, best_x, best_y = np.inf, 0, 0
        for dy in range(max(-_FAINT_GAP, -y), min(_FAINT_GAP + 1, soft.shape[0] - y)):
            for dx in range(max(-_FAINT_GAP, -x), min(_FAINT_GAP + 1, soft.shape[1] - x)):
                steps = max(abs(dx), abs(dy))
                if not kinds[y + dy, x + dx] or steps < 2:
                    continue
                distance = np.hypot(dx, dy)
                cosine = (dx * headings[number, 0] + dy * headings[number, 1]) / distance
                cost = distance * (3 - 2 * cosine) / kinds[y + dy, x + dx]
                if cosine < 0.75 or distance > _FAINT_GAP or cost >= least:
                    continue
                weakest = 1.0
                for step in range(1, steps):
                    weakest = min(weakest, soft[y + round(dy * step / steps), x + round(dx * step / steps)])
                if weakest >= faint or (steps <= _BLANK_GAP + 1 and kinds[y + dy, x + dx] == 2):
                    least, best_x, best_y = cost, dx, dy
        steps = max(abs(best_x), abs(best_y))
        for step in range(1, steps):
            lines[y + round(best_y * step / steps), x + round(best_x * step / steps)] = True
        if steps:
            kinds[y, x] = kinds[y + best_y, x + best_x] = 1


def _smoothed(pixels: Indices, between: Indices, soft: Map) -> Array:
    """Smoothing alone would leave a wave for each step of a nearly level line, so points also move onto the crest."""
    before, after = np.ascontiguousarray(between.T)
    points = np.ascontiguousarray(pixels, np.float32).view(np.complex64).ravel()  # x + iy

    def relax(points: Array, times: int) -> Array:
        for _ in range(times):
            points = (points[before] + points + points[after]) / 3
        return points

    points = relax(points, 2)
    normals = 1j * (points[after] - points[before])
    normals /= np.maximum(np.abs(normals), 1e-6)
    left, middle, right = (
        map_coordinates(soft, (each.imag, each.real), order=1, mode="nearest")
        for each in (points - normals, points, points + normals)
    )
    crest = (right - left) / np.maximum(2 * (2 * middle - left - right), 0.02)  # of the parabola through the three
    points = relax(points + normals * crest.clip(-0.7, 0.7), 3)
    return np.column_stack([points.real, points.imag])
