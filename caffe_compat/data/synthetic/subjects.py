"""Scenes like real footage: a few subjects of photographs move, and the rest stands still in depth."""

from caffe_compat.data.augment import log_uniform
from caffe_compat.data.synthetic.builder import SceneBuilder
from caffe_compat.data.synthetic.motion import Motion
from caffe_compat.media import Array


class SubjectSceneBuilder(SceneBuilder):
    speeds = (0.0025, 0.07)
    still_camera = 0.3
    followed = 0.45
    _adds_scenery = False

    def _add_things(self) -> None:
        rng = self.rng
        self._add_backdrop(in_pieces=0.7)
        cutouts = rng.choice((0, 0, 0, 1) if self.owners else (0, 1, 1, 1, 1, 2, 3))
        scenery = rng.choice((0, 0, 0, 1, 2))
        for self._adds_scenery in rng.permutation([False] * cutouts + [True] * scenery):
            self.owners += 1
            if self._adds_scenery:
                add = self._add_thin_parts if self.chance(0.6) else self._add_solid
                add(self.extent * rng.uniform(0, 1, 2), self.unit * log_uniform(rng, 0.04, 0.3))
            else:
                centre = self.extent * rng.normal(0.5, 0.22, 2).clip(0, 1)
                self._add_cutout(centre, self.unit * log_uniform(rng, 0.045, 0.3), own_look=1)

    def _motion(self, centre: Array, radius: float, still: float = 0.22) -> Motion:
        return super()._motion(centre, radius, 1 if self._adds_scenery else 0.12)
