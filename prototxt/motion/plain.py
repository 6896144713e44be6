"""`python -m caffe_compat.prototxt.motion.plain SUBJECTS FOLDER` writes scenes on which DIS fails.

A fixed camera looks at nearly plain ground while its exposure drifts, and the video is compressed. DIS then finds
tens of pixels of flow where nothing moves.
"""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import typer

from caffe_compat.data.augment import add_noise, log_uniform
from caffe_compat.data.synthetic import camera
from caffe_compat.data.synthetic.photos import find_photos
from caffe_compat.data.synthetic.render import Rendering, render
from caffe_compat.data.synthetic.scenes import Synthesizer, moving_mask, write_scenes
from caffe_compat.data.synthetic.subjects import SubjectSceneBuilder
from caffe_compat.media import Array


class _Builder(SubjectSceneBuilder):
    speeds = (0.005, 0.06)
    still_camera = 0.8

    def _add_backdrop(self, in_pieces: float = 0) -> None:
        faded = cv2.convertScaleAbs(self._any_texture(self.size), alpha=log_uniform(self.rng, 0.05, 0.5))
        ground, rng = self._as_road(faded), self.rng
        for spot in (self.extent * rng.random((int(log_uniform(rng, 3, 120)), 2))).astype(int):  # grit and litter
            shade = ground[spot[1], spot[0]] + rng.normal(15, 25)
            cv2.circle(ground, spot.tolist(), int(rng.integers(3)), shade.tolist(), cv2.FILLED, cv2.LINE_AA)
        self._add(ground, np.full(self.size, 255, np.uint8), np.zeros(2, int), self.camera)


def _in_blocks(rng: np.random.Generator, frame: Array, strength: float) -> Array:
    """As a coder without a deblocking filter leaves it: some blocks are a few levels off."""
    height, width = frame.shape[:2]
    errors = np.zeros(frame.shape)
    for side in (8, 16):
        grid = (height // side + 1, width // side + 1)
        steps = (rng.normal(size=(*grid, 1)) + rng.normal(0, 0.3, (*grid, 3))) * (rng.random((*grid, 1)) < side / 30)
        errors += steps.repeat(side, 0).repeat(side, 1)[:height, :width]
    return np.rint(frame + strength * errors).clip(0, 255).astype(np.uint8)


class _Synthesizer(Synthesizer):
    def scene(self, index: int) -> Rendering:
        rng = np.random.default_rng([self.seed, index])
        built = _Builder(rng, self.size, self.library, self.difficulty, self.effects)
        scene = render(built.layers, self.size, camera.shutter(rng), False)
        gain, noise = log_uniform(rng, 0.4, 1), log_uniform(rng, 0.4, 3)
        exposed = (cv2.convertScaleAbs(frame, alpha=gain * np.exp(rng.normal(0, 0.025))) for frame in scene.frames)
        frames = camera.encoded(rng, [add_noise(frame, noise, int(rng.integers(1 << 30))) for frame in exposed])
        strength = log_uniform(rng, 0.3, 2.5)
        frames = [_in_blocks(rng, frame, strength) for frame in frames]
        return replace(scene, frames=frames, moving=moving_mask(scene, built))


def main(subjects: Path, folder: Path, count: int = 400) -> None:
    list(write_scenes(_Synthesizer([find_photos(subjects)], seed=3), folder, count, jobs=1))


if __name__ == "__main__":
    typer.run(main)
