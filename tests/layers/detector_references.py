"""The detectors' layers in plain loops."""

import math
from itertools import product

import numpy as np

F = np.float32


def c_round(value):
    return int(math.copysign(math.floor(abs(value) + 0.5), value))


def sigmoid(value):
    return 1 / (1 + np.exp(-value))


def softmax(values):
    return np.exp(values) / np.exp(values).sum()


def roi_pooling(x, regions, rows, columns, scale):
    y = np.zeros((len(regions), x.shape[1], rows, columns), F)
    for n, i, j in np.ndindex(len(regions), rows, columns):
        left, top, right, bottom = (c_round(value * F(scale)) for value in regions[n, 1:])
        cuts = []
        for first, last, index, bins in ((top, bottom, i, rows), (left, right, j, columns)):
            size = F(max(last - first + 1, 1)) / F(bins)
            ends = math.floor(F(index) * size), math.ceil(F(index + 1) * size)
            cuts.append(slice(*(max(first + end, 0) for end in ends)))
        if (cell := x[int(regions[n, 0]), :, *cuts]).size:
            y[n, :, i, j] = cell.max((1, 2))
    return y


def psroi_pooling(x, regions, bins, scale):
    y = np.zeros((len(regions), x.shape[1] // bins**2, bins, bins), F)
    for n, channel, i, j in np.ndindex(y.shape):
        left, top, right, bottom = map(c_round, regions[n, 1:])
        cuts = []
        for first, last, index in ((top, bottom, i), (left, right, j)):
            start, stop = F(first) * F(scale), F(last + 1) * F(scale)
            size = max(stop - start, F(0.1)) / F(bins)
            ends = math.floor(F(index) * size + start), math.ceil(F(index + 1) * size + start)
            cuts.append(slice(*(max(end, 0) for end in ends)))
        if (cell := x[int(regions[n, 0]), (channel * bins + i) * bins + j, *cuts]).size:
            y[n, channel, i, j] = cell.mean()
    return y


def survivors(rows, limit, pixel=0):
    """Greedy suppression of rows that start with a score and a box."""

    def area(left, top, right, bottom):
        return max(right - left + pixel, 0) * max(bottom - top + pixel, 0)

    def overlap(a, b):
        common = area(*np.maximum(a[:2], b[:2]), *np.minimum(a[2:], b[2:]))
        return common / (area(*a) + area(*b) - common)

    kept = []
    for row in sorted(rows, key=lambda row: -row[0]):
        if all(overlap(row[1:5], other[1:5]) <= limit for other in kept):
            kept.append(row)
    return kept


def moved(x, y, width, height, offsets):
    x, y = x + offsets[0] * width, y + offsets[1] * height
    width, height = width * math.exp(offsets[2]), height * math.exp(offsets[3])
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def proposals(scores, offsets, picture, stride, scales, least):
    """Rows of a score and a box."""
    sizes = [(w * scale, h * scale) for w, h in ((23, 12), (16, 16), (11, 22)) for scale in scales]
    rows = []
    for (i, j), (n, size) in product(np.ndindex(scores.shape[2:]), enumerate(sizes)):
        box = moved(j * stride + 8, i * stride + 8, *size, offsets[0, 4 * n : 4 * n + 4, i, j])
        box = np.clip(box, 0, picture[0, [1, 0, 1, 0]] - 1)
        if min(box[2:] - box[:2] + 1) >= least * picture[0, 2]:
            rows.append([scores[0, len(sizes) + n, i, j], *box])
    return np.array(survivors(rows, 0.7, pixel=1))


def yolo(maps, anchors, chances, threshold, limit):
    """`anchors` has each map's sizes, in its pixels. Every class of every box is a candidate."""
    table = []
    for image in range(len(maps[0])):
        rows = []
        for x, sizes in zip(maps, anchors, strict=True):
            height, width = x.shape[2:]
            for i, j, n in np.ndindex(height, width, len(sizes)):
                values = x[image, :, i, j].reshape(len(sizes), -1)[n]
                centre = (j + sigmoid(values[0])) / width, (i + sigmoid(values[1])) / height
                box = moved(*centre, sizes[n][0] / width, sizes[n][1] / height, (0, 0, *values[2:4]))
                scores = chances(values[5:]) * sigmoid(values[4])
                rows += [[score, *box, label + 1] for label, score in enumerate(scores) if score > threshold]
        table += [[image, row[5], *row[:5]] for row in survivors(rows, limit)]
    return np.array(table)[None, None]


def reorg(x, stride, reverse):
    batch, channels, height, width = x.shape
    fewer, y = channels // stride**2, np.zeros(x.size, F)
    for place, (n, c, i, j) in enumerate(np.ndindex(x.shape)):
        row, column = i * stride + c // fewer // stride, j * stride + c // fewer % stride
        other = ((n * fewer + c % fewer) * height * stride + row) * width * stride + column
        y[other if reverse else place] = x.flat[place if reverse else other]
    if reverse:
        return y.reshape(batch, fewer, height * stride, width * stride)
    return y.reshape(batch, -1, height // stride, width // stride)
