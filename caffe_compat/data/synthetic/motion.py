"""How a surface moves from the first frame to the second. Points are arrays of x and y on the last axis."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from caffe_compat.media import Array

_INVERSION_STEPS = 8


def heading(angle: float) -> Array:
    return np.array([math.cos(angle), math.sin(angle)])


def about(centre: ArrayLike, shift: ArrayLike = (0, 0), turn: float = 0, zoom: ArrayLike = 1) -> Array:
    """The 3x3 matrix that zooms and turns around `centre`, then shifts."""
    matrix = np.eye(3)
    matrix[:2, :2] = np.array([heading(turn), heading(turn + math.pi / 2)]).T * np.asarray(zoom)
    matrix[:2, 2] = np.add(centre, shift) - matrix[:2, :2] @ np.asarray(centre)
    return matrix


def tilted(centre: Array, tilt: Array) -> Array:
    """The change of perspective of a plane that turns in depth around `centre`."""
    perspective = np.eye(3)
    perspective[2, :2] = tilt
    return np.asarray(about((0, 0), centre) @ perspective @ about((0, 0), -centre))


def project(matrix: Array, points: Array) -> Array:
    depth = np.maximum(points @ matrix[2, :2] + matrix[2, 2], 0.05)
    return np.asarray((points @ matrix[:2, :2].T + matrix[:2, 2]) / depth[..., None])


@dataclass(frozen=True)
class Motion:
    """A smooth bending, gentle enough to be undone, and then a homography."""

    matrix: Array = field(default_factory=lambda: np.eye(3))
    waves: Array = field(default_factory=lambda: np.zeros((0, 5)))
    """One row a wave: its frequency in x and y, its phase, and its amplitude in x and y."""
    horizon: float = 0.0
    ground: Array | None = None
    """The parallax gained with each row below the horizon."""

    def _bend(self, points: Array) -> Array:
        bend = np.sin(points @ self.waves[:, :2].T + self.waves[:, 2]) @ self.waves[:, 3:]
        if self.ground is not None:
            below = points[..., 1:] - self.horizon
            bend += (below + np.hypot(below, 16)) / 2 * self.ground
        return np.asarray(bend)

    def forwards(self, points: Array) -> Array:
        return project(self.matrix, points + self._bend(points))

    def backwards(self, points: Array) -> Array:
        bent = source = project(np.linalg.inv(self.matrix), points)
        for _ in range(_INVERSION_STEPS if len(self.waves) or self.ground is not None else 0):
            source = bent - self._bend(source)
        return source

    def after(self, matrix: Array) -> Motion:
        """This motion, for a part that also moves by `matrix` on its own."""
        return replace(self, matrix=self.matrix @ matrix)

    def rigid_at(self, point: Array) -> Motion:
        """The motion of something that stands upright on this surface at `point`."""
        return Motion(self.matrix @ about(point, self._bend(point)))

    def bent(self, rng: np.random.Generator, size: float, reach: float) -> Motion:
        """This motion with waves about as long as `size` that move points by up to about `reach`."""
        waves = []
        for _ in range(3):
            frequency = 2 * math.pi / max(size * rng.uniform(1, 4), 80)
            amplitude = min(reach * rng.uniform(0.2, 1), 0.09 / frequency)
            direction, sway = (heading(angle) for angle in rng.uniform(0, 2 * math.pi, 2))
            waves.append([*frequency * direction, rng.uniform(0, 2 * math.pi), *amplitude * sway])
        return replace(self, waves=np.array(waves))
