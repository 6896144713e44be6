"""One data set as the SceneData layer uses it: which of its scenes serve, and their flow and maps."""

import logging
import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path, PurePosixPath

import cv2
import numpy as np

from caffe_compat.data.augment import Augmenter
from caffe_compat.data.layouts import read_scenes
from caffe_compat.data.samples import spread
from caffe_compat.data.scenes import Scene
from caffe_compat.data.truth import read_true_flow
from caffe_compat.disk_cache import cached_array
from caffe_compat.errors import CaffeCompatError, listing, suggest
from caffe_compat.evaluation.labels import LARGEST_LABEL, WHITE
from caffe_compat.evaluation.reading import read_regions, require_size, sample_of
from caffe_compat.media import Array, Flow, Picture
from caffe_compat.media.flow import DIS_METHODS, dis_flow
from caffe_compat.media.flow_files import FLOW_SUFFIXES, read_flow
from caffe_compat.media.images import IMAGE_SUFFIXES, image_size, read_image
from caffe_compat.schema.messages import Message

log = logging.getLogger(__name__)
Frame = tuple[Path, Callable[[], Picture]]
"""A frame's file, and a function that reads it. Flow from the cache needs no picture."""
_SIZES_CHECKED = 500
_VIEW = re.compile(r"^(clean|final|frames_\w+)/|/(left|right)$")


class SceneSource:
    """`settings` is a SceneSource message with the layer's defaults filled in."""

    def __init__(self, settings: Message, needs: Collection[str], estimator: str) -> None:
        self.settings, self.origin = settings, os.path.expandvars(settings.source)
        self.augmenter = Augmenter(settings.augment_param)
        self.flow = os.path.expandvars(settings.flow) or estimator
        self.estimator = self.flow if self.flow in DIS_METHODS else estimator
        if "flow" in needs and self.flow not in (methods := ("true", *DIS_METHODS)) and not Path(self.flow).is_dir():
            raise CaffeCompatError(
                f"flow {self.flow!r} is neither a folder nor one of {listing(methods)}.{suggest(self.flow, methods)}"
            )
        self.all_scenes = read_scenes(self.origin, settings.split, os.path.expandvars(settings.labels))
        self.scenes = self._chosen()

    def _chosen(self) -> list[Scene]:
        only, skip = self.settings.only, self.settings.skip
        for pattern in (*only, *skip):
            if not any(fnmatchcase(scene.name, pattern) for scene in self.all_scenes):
                names = listing((scene.name for scene in self.all_scenes), 2)
                raise CaffeCompatError(f"{self.origin}: {pattern!r} matches no scene; their names are {names}")
        return [
            scene
            for scene in self.all_scenes
            if any(fnmatchcase(scene.name, pattern) for pattern in only or "*")
            and not any(fnmatchcase(scene.name, pattern) for pattern in skip)
        ]

    def hold_out(self, share: float, for_test: bool) -> None:
        """Keep one side of a split into whole videos, which is the same whatever the pass or the camera."""
        videos = [_VIEW.sub("", scene.name.rpartition("/")[0]) or scene.name for scene in self.scenes]
        names = list(dict.fromkeys(videos))
        if len(names) < 2:
            raise CaffeCompatError(f"{self.origin}: hold_out needs at least two videos or pictures")
        held = set(names[:: -round(1 / share)])
        self.scenes = [scene for scene, video in zip(self.scenes, videos, strict=True) if (video in held) == for_test]

    def keep_usable(self, labels: Collection[str], needs: Collection[str]) -> None:
        """Keep the scenes that have what these labels and inputs are made from."""
        if ("MAPS" in labels or "maps" in needs) and not self.settings.map_folder:
            raise CaffeCompatError("needs a map_folder, such as the output of `caffe-compat detect`")
        if self.settings.still:
            return
        scenes = self.scenes
        uses_true_flow = "FLOW" in labels or ("flow" in needs and self.flow == "true")
        demands: list[tuple[bool, str, Callable[[Scene], object]]] = [
            (uses_true_flow, "true flow", lambda scene: scene.flow),
            ("MOTION_BOUNDARIES" in labels, "motion boundaries or true flow", lambda scene: scene.motion or scene.flow),
            ("OBJECT_BOUNDARIES" in labels, "object boundaries", lambda scene: scene.objects),
            ("CLASSES" in labels, "a class map", lambda scene: scene.classes),
            (self.needs_neighbour(needs), "a next frame", lambda scene: scene.next_image),
        ]
        if self.settings.both_directions:
            if uses_true_flow or self.flow not in DIS_METHODS:
                raise CaffeCompatError("both_directions needs built-in flow, as flow files go one way only")
            turned = (scene for scene in scenes if scene.previous_image and (scene.motion or not scene.flow))
            scenes = scenes + [
                replace(scene, next_image=scene.previous_image, previous_image=scene.next_image, flow=None)
                for scene in turned
            ]
        for what, has in ((what, has) for wanted, what, has in demands if wanted):
            kept = [scene for scene in scenes if has(scene)]
            if not kept:
                raise CaffeCompatError(f"{self.origin}: none of its {len(scenes)} scenes has {what}")
            if len(kept) < len(scenes):
                log.info("%s: %d of %d scenes have %s", self.origin, len(kept), len(scenes), what)
            scenes = kept
        self.scenes = scenes

    def check_files(self, needs: Collection[str]) -> None:
        """Every flow file is there, and a scene's pictures agree in size. Large sets are sampled for the sizes."""
        if "flow" in needs and self.flow not in ("true", *DIS_METHODS):
            for scene in self.scenes:
                self._flow_file(scene)
        for scene in (self.scenes[index] for index in spread(len(self.scenes), _SIZES_CHECKED)):
            others = [scene.next_image, scene.classes, *(each.path for each in (*scene.motion, *scene.objects))]
            size = sorted(image_size(scene.image))  # as stored, which may be sideways
            for path in (path for path in others if path and path.suffix.lower() in IMAGE_SUFFIXES):
                if sorted(image_size(path)) != size:
                    require_size(read_image(path), path, read_image(scene.image), scene.image)

    def read_classes(self, path: Path) -> Array:
        """A class map. As in scoring, a set that holds only black and white has the classes 0 and 1."""
        classes = read_regions(path)
        if classes.max() > LARGEST_LABEL:
            raise CaffeCompatError(f"{path} is a colour picture; a class map holds class numbers as grey values")
        return np.where(classes == WHITE, 1, classes) if self._has_white_masks else classes

    @cached_property
    def _has_white_masks(self) -> bool:
        paths = sample_of([scene.classes for scene in self.all_scenes if scene.classes])
        return all(np.isin(read_regions(path), (0, WHITE)).all() for path in paths)

    def _flow_file(self, scene: Scene) -> Path:
        return self.file_for(scene, scene.image, Path(self.flow), sorted(FLOW_SUFFIXES))

    def needs_neighbour(self, needs: Collection[str]) -> bool:
        """Flow from files needs no second frame; every other kind of motion input does."""
        return bool(set(needs) - {"maps"} - (set() if self.flow in DIS_METHODS else {"flow"}))

    def forward_flow(self, scene: Scene, frame: Frame, next_frame: Frame | None) -> Flow:
        if self.flow == "true":
            return read_true_flow(scene)
        if self.flow in DIS_METHODS and next_frame:
            return self.estimated_flow(frame, next_frame)
        return read_flow(self._flow_file(scene))

    def estimated_flow(self, start: Frame, end: Frame) -> Flow:
        recipe = (DIS_METHODS.get(self.estimator), cv2.__version__)
        return cached_array("flow", recipe, (start[0], end[0]), lambda: dis_flow(start[1](), end[1](), self.estimator))

    @cached_property
    def _image_folder(self) -> str:
        return os.path.commonpath({os.path.normpath(scene.image.absolute().parent) for scene in self.all_scenes})

    def file_for(self, scene: Scene, image: Path, folder: Path, suffixes: Sequence[str]) -> Path:
        """The file in `folder` for one of a scene's frames, by the scene's name or as `detect` would name it."""
        name = PurePosixPath(scene.name)
        below = Path(os.path.relpath(image.absolute(), self._image_folder)).with_suffix("")
        for stem in (name if image == scene.image else name.with_name(image.stem), below):
            for suffix in suffixes:
                if (path := folder / f"{stem}{suffix}").is_file():
                    return path
        raise CaffeCompatError(f"{folder}: there is no {below}{suffixes[0]} for {image}")
