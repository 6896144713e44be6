"""Online augmentation: one random draw that is applied to frames, flow and labels, each in its own way."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import cv2
import numpy as np

from caffe_compat.errors import CaffeCompatError
from caffe_compat.jit import compiled
from caffe_compat.media import Array

MAX_CROP = 8192
_GEOMETRIC = ("flip", "flip_vertical", "quarter_turns", "rotate", "scale", "stretch", "translate")
_PHOTOMETRIC = ("noise", "brightness", "contrast", "gamma", "color", "saturation")
_LIMITS = {
    **dict.fromkeys(("scale", "stretch", "gamma", "color"), (0.01, 100.0)),
    "noise": (0.0, 1.0),
    "contrast": (-1.0, 100.0),
    "saturation": (0.0, 100.0),
    "brightness": (0.0, 1.0),
    "rotate": (0.0, 360.0),
    "translate": (0.0, 1.0),
    "photometric_share": (0.0, 1.0),
    **dict.fromkeys(("crop_size", "crop_height", "crop_width"), (1.0, MAX_CROP)),
}
_NOISE_UNIT = 32
_NOISE_STARTS = 1 << 18


@lru_cache(maxsize=4)
def _noise_bank(length: int) -> Array:
    normal = np.random.default_rng(0).standard_normal(length + _NOISE_STARTS, np.float32)
    return np.asarray(np.rint(normal * _NOISE_UNIT).clip(-127, 127), np.int8)


def add_noise(picture: Array, deviation: float, seed: int) -> Array:
    """Add Gaussian noise, in grey levels, to uint8. A slice of ready-made noise costs a tenth of drawing it."""
    bank = _noise_bank(1 << picture.size.bit_length())
    noise = bank[seed % _NOISE_STARTS :][: picture.size].reshape(picture.shape)
    noisy = cv2.addWeighted(picture, 1, noise, deviation / _NOISE_UNIT, 0, dtype=cv2.CV_8U)
    return noisy.reshape(picture.shape)


@compiled
def _redraw_lines(lines: Array, matrix: Array, out: Array) -> None:
    """Map each marked pixel forwards, and join it to where its marked neighbours land."""
    height, width = lines.shape
    for y in range(height):
        for x in range(width):
            if lines[y, x] == 0:
                continue
            u = math.floor(matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2] + 0.5)
            v = math.floor(matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2] + 0.5)
            for dx, dy in ((0, 0), (1, 0), (-1, 1), (0, 1), (1, 1)):
                if not (0 <= x + dx < width and y + dy < height) or lines[y + dy, x + dx] == 0:
                    continue
                value = min(lines[y, x], lines[y + dy, x + dx])
                du = math.floor(matrix[0, 0] * (x + dx) + matrix[0, 1] * (y + dy) + matrix[0, 2] + 0.5) - u
                dv = math.floor(matrix[1, 0] * (x + dx) + matrix[1, 1] * (y + dy) + matrix[1, 2] + 0.5) - v
                steps = max(abs(du), abs(dv), 1)
                for step in range(steps):
                    column, row = u + round(du * step / steps), v + round(dv * step / steps)
                    if 0 <= row < out.shape[0] and 0 <= column < out.shape[1]:
                        out[row, column] = max(out[row, column], value)


@dataclass(frozen=True)
class Draw:
    """One sample's changes. Arrays are (H, W) or (H, W, C)."""

    matrix: Array
    """2x3, from a position in the source to its place in the result."""
    size: tuple[int, int]
    tones: Array | None = None
    """(256, 1, 3): each channel's new value for each old one."""
    saturation: float = 1.0
    noise: float = 0.0
    seed: int = 0

    def _warp(self, array: Array, interpolation: int, border: int, outside: float = 0) -> Array:
        warped = self._cut(array)
        if warped is None:
            warped = cv2.warpAffine(array, self.matrix, self.size[::-1], None, interpolation, border, (outside,) * 4)
        return warped.reshape(*self.size, *array.shape[2:])

    def _cut(self, array: Array) -> Array | None:
        """The result by plain copying, if this draw only flips and crops within the picture."""
        (across, skew, x), (shear, down, y) = self.matrix.tolist()
        if skew or shear or abs(across) != 1 or abs(down) != 1 or x % 1 or y % 1:
            return None
        height, width = self.size
        top, left = int(-y if down > 0 else y - height + 1), int(-x if across > 0 else x - width + 1)
        if min(top, left) < 0 or top + height > array.shape[0] or left + width > array.shape[1]:
            return None
        window = array[top : top + height, left : left + width]
        return window.copy() if across == down == 1 else cv2.flip(window, -1 if across == down else int(across < 0))

    def picture(self, picture: Array, frame: int = 0) -> Array:
        """A uint8 picture. Each `frame` of a sample gets the same tones and its own noise."""
        zoom = math.sqrt(abs(np.linalg.det(self.matrix[:, :2])))
        if zoom < 0.6:  # or fine texture turns into false patterns
            picture = cv2.GaussianBlur(picture, (0, 0), 0.4 / zoom).reshape(picture.shape)
        picture = self._warp(picture, cv2.INTER_LINEAR, cv2.BORDER_REFLECT_101)
        in_color = picture.shape[2:] == (3,)
        if self.saturation != 1 and in_color:
            picture = cv2.addWeighted(picture, self.saturation, _grey(picture), 1 - self.saturation, 0)
        if self.tones is not None:
            picture = cv2.LUT(picture, self.tones if in_color else self.tones[:, 0, 1].copy()).reshape(picture.shape)
        return add_noise(picture, self.noise, self.seed + 100_003 * frame) if self.noise else picture

    def flow(self, flow: Array, outside: float | None = None) -> Array:
        """Flow, whose vectors turn, scale and flip too. With `outside` it is truth, and is never blended."""
        if outside is None:
            flow = self._warp(flow, cv2.INTER_LINEAR, cv2.BORDER_REPLICATE)
        else:
            flow = self._warp(flow, cv2.INTER_NEAREST, cv2.BORDER_CONSTANT, outside)
        linear = self.matrix[:, :2]
        return flow if np.array_equal(linear, np.eye(2)) else cv2.transform(flow, linear)

    def classes(self, labels: Array, outside: float) -> Array:
        """A map of class numbers, with `outside` where the source does not reach."""
        return self._warp(labels, cv2.INTER_NEAREST, cv2.BORDER_CONSTANT, outside)

    def soft(self, values: Array) -> Array:
        """A map of smooth values."""
        return self._warp(values, cv2.INTER_LINEAR, cv2.BORDER_REFLECT_101)

    def lines(self, lines: Array) -> Array:
        """An (H, W) map of boundaries. Thin lines stay thin and unbroken, and filled areas stay filled."""
        out = self.classes(cv2.erode(lines, np.ones((3, 3), np.uint8)), 0)
        _redraw_lines(lines, self.matrix, out)
        return out


class Augmenter:
    """Makes the draws that an `augment_param` describes. An empty one changes nothing."""

    def __init__(self, param: Any) -> None:
        self.param = param
        given = {field.name: value for field, value in param.ListFields()}
        for name in given.keys() & _LIMITS.keys():
            value, (least, most) = given[name], _LIMITS[name]
            is_range = hasattr(value, "min")
            low, high = (value.min, value.max) if is_range else (value, value)
            if not least <= round(low, 6) <= round(high, 6) <= most:
                found = f"min {low:g} and max {high:g}" if is_range else f"{value:g}"
                order = ", in rising order" if is_range else ""
                raise CaffeCompatError(f"augment_param: {name} must be from {least:g} to {most:g}{order}, not {found}")
        self.geometric = [name for name in _GEOMETRIC if given.get(name)]
        self.photometric = [name for name in _PHOTOMETRIC if given.get(name)]

    def size(self, source: tuple[int, ...]) -> tuple[int, int]:
        """The height and width of the result, for a picture of the shape `source`."""
        param = self.param
        return param.crop_height or param.crop_size or source[0], param.crop_width or param.crop_size or source[1]

    def draw(self, rng: np.random.Generator, source: tuple[int, ...]) -> Draw:
        matrix, size = self._matrix(rng, source), self.size(source)
        if not self.photometric or rng.random() >= self.param.photometric_share:
            return Draw(matrix, size)

        def value(name: str, neutral: float) -> float:
            bounds = getattr(self.param, name)
            return float(rng.uniform(bounds.min, bounds.max)) if name in self.photometric else neutral

        gains = [
            log_uniform(rng, self.param.color.min, self.param.color.max) if "color" in self.photometric else 1
            for _ in range(3)
        ]
        tones = (np.linspace(0, 1, 256).reshape(256, 1, 1) * gains).clip(0, 1) ** value("gamma", 1)
        tones = 0.5 + (tones + rng.normal(0, self.param.brightness) - 0.5) * (1 + value("contrast", 0))
        table = np.rint(255 * tones.clip(0, 1)).astype(np.uint8)
        return Draw(matrix, size, table, value("saturation", 1), 255 * value("noise", 0), int(rng.integers(1 << 30)))

    def _matrix(self, rng: np.random.Generator, source: tuple[int, ...]) -> Array:
        param, chosen = self.param, self.geometric
        if param.one_geometric and chosen:
            chosen = [chosen[rng.integers(len(chosen))]]
        zoom = log_uniform(rng, param.scale.min, param.scale.max) if "scale" in chosen else 1.0
        stretch = math.sqrt(log_uniform(rng, param.stretch.min, param.stretch.max)) if "stretch" in chosen else 1.0
        signs = [-1 if name in chosen and rng.random() < 0.5 else 1 for name in ("flip", "flip_vertical")]
        linear = np.diag(np.multiply(signs, (zoom * stretch, zoom / stretch)))
        if "quarter_turns" in chosen:
            linear = np.linalg.matrix_power([[0, -1], [1, 0]], int(rng.integers(4))) @ linear

        # The window lies within the picture, or the picture within the window. Only turned corners stick out.
        extent, window = np.array(source[1::-1]), np.array(self.size(source)[::-1])
        slack = np.abs(extent - np.abs(np.linalg.inv(linear)) @ window) / 2
        centre = (extent - 1) / 2 + rng.uniform(-1, 1, 2) * np.where(slack > 0.25, slack + 0.499, 0)
        if "translate" in chosen:
            centre += rng.uniform(-param.translate, param.translate, 2) * extent
        if "rotate" in chosen:
            linear = cv2.getRotationMatrix2D((0, 0), rng.uniform(-param.rotate, param.rotate), 1)[:, :2] @ linear
        # A whole shift keeps plain crops and flips free of blur.
        return np.column_stack([linear, np.rint((window - 1) / 2 - linear @ centre)])


def _grey(picture: Array) -> Array:
    return cv2.cvtColor(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))
