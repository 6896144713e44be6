"""FlowNet's layers as plain loops over one picture, (C, H, W), written from the fork's definitions."""

import itertools
import math

import numpy as np


def pixels(height, width):
    return itertools.product(range(height), range(width))


def correlation(a, b, pad, kernel, reach, stride_1, stride_2, subtract):
    a, b = (np.pad(x, ((0, 0), (pad, pad), (pad, pad))) for x in (a, b))
    size = [math.ceil((length - 2 * reach - kernel + 1) / stride_1) for length in a.shape[1:]]
    steps = range(-(reach // stride_2), reach // stride_2 + 1)
    out = np.zeros((len(steps) ** 2, *size))
    for (channel, (down, right)), (y, x) in itertools.product(
        enumerate(itertools.product(steps, steps)), pixels(*size)
    ):
        top, left = y * stride_1 + reach, x * stride_1 + reach
        here = a[:, top:, left:][:, :kernel, :kernel]
        there = b[:, top + down * stride_2 :, left + right * stride_2 :][:, :kernel, :kernel]
        out[channel, y, x] = np.mean(abs(here - there) if subtract else here * there)
    return out


def bilinear(picture, y, x):
    top, left = int(y), int(x)
    bottom, right = min(top + 1, picture.shape[1] - 1), min(left + 1, picture.shape[2] - 1)
    upper, lower = (
        picture[:, row, left] * (1 - x + left) + picture[:, row, right] * (x - left) for row in (top, bottom)
    )
    return upper * (1 - y + top) + lower * (y - top)


def warp(picture, flow, outside):
    out = np.full(picture.shape, outside, float)
    for y, x in pixels(*picture.shape[1:]):
        to_x, to_y = x + flow[0, y, x], y + flow[1, y, x]
        if 0 <= to_x < picture.shape[2] and 0 <= to_y < picture.shape[1]:
            out[:, y, x] = bilinear(picture, to_y, to_x)
    return out


def enlarge(picture, height, width):
    out = np.zeros((len(picture), height, width))
    for y, x in pixels(height, width):
        out[:, y, x] = bilinear(
            picture, y / (height - 1) * (picture.shape[1] - 1), x / (width - 1) * (picture.shape[2] - 1)
        )
    return out


def triangle(t):
    return max(0, 1 - abs(t))


def cubic(t):
    t = abs(t)
    return 1.5 * t**3 - 2.5 * t**2 + 1 if t <= 1 else -0.5 * t**3 + 2.5 * t**2 - 4 * t + 2 if t < 2 else 0


def resample(picture, height, width, method, antialias):
    step_y, step_x = picture.shape[1] / height, picture.shape[2] / width
    wide_y, wide_x = (step_y, step_x) if antialias and max(step_y, step_x) > 1 else (1, 1)
    kernel = cubic if method == "CUBIC" else triangle
    out = np.zeros((len(picture), height, width))
    for y, x in pixels(height, width):
        from_y, from_x = y * step_y + step_x / 2 - 0.5, x * step_x + step_y / 2 - 0.5
        if method == "NEAREST":
            out[:, y, x] = picture[:, math.floor(from_y + 0.5), math.floor(from_x + 0.5)]
            continue
        weights = np.zeros(picture.shape[1:])
        for row, column in pixels(*weights.shape):
            weights[row, column] = kernel((from_y - row) / wide_y) * kernel((from_x - column) / wide_x)
        if weights.sum():
            out[:, y, x] = (picture * weights).sum((1, 2)) / weights.sum()
    return out


def downsample(picture, height, width):
    step_y, step_x = (picture.shape[1] - 1) / (height - 1), (picture.shape[2] - 1) / (width - 1)
    out = np.zeros((len(picture), height, width))
    for channel, (y, x) in itertools.product(range(len(picture)), pixels(height, width)):
        total = known = unknown = 0
        for row, column in pixels(*picture.shape[1:]):
            weight = triangle(row / step_y - y) * triangle(column / step_x - x)
            if math.isnan(picture[channel, row, column]):
                unknown += weight
            else:
                total, known = total + weight * picture[channel, row, column], known + weight
        out[channel, y, x] = math.nan if unknown > known / 2 else total / known
    return out


def l1_loss(errors, per_location=False, prescale=False, per_entry=False, epsilon=0.01, plateau=0):
    """`errors` is a whole batch."""
    total = 0
    for item, (y, x) in itertools.product(errors, pixels(*errors.shape[2:])):
        known = [value for value in item[:, y, x] if not math.isnan(value)]
        squares = sum(value**2 for value in known) / (len(item) if prescale else 1)
        if per_location:
            total += math.sqrt(epsilon + (squares if squares >= plateau**2 else 0))
        else:
            total += sum(abs(value) for value in known if abs(value) >= plateau)
    return total / (np.isfinite(errors).sum() / errors.shape[1] if per_entry else len(errors))
