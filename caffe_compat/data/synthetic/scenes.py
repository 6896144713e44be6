"""Makes synthetic scenes and writes them as a data set."""

import multiprocessing
import signal
from collections.abc import Generator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from caffe_compat.data.scene_lists import LIST_NAME
from caffe_compat.data.scenes import Scene
from caffe_compat.data.synthetic import camera
from caffe_compat.data.synthetic.builder import Difficulty, SceneBuilder
from caffe_compat.data.synthetic.render import Rendering, render
from caffe_compat.data.synthetic.subjects import SubjectSceneBuilder
from caffe_compat.errors import CaffeCompatError
from caffe_compat.evaluation.truth import truth_from_flow, truth_from_mask
from caffe_compat.files import explained, write_text
from caffe_compat.media import Array
from caffe_compat.media.flow_files import write_flow
from caffe_compat.media.images import write_image
from caffe_compat.threads import core_count

SMALLEST_SIDE, LONGEST_SIDE = 32, 2048
MAX_SCENES = 1_000_000
_BATCH = 8
# In pixels against the backdrop. A thing that is slower stands still, for all that two frames show.
_SLOWEST = 0.25


@dataclass(frozen=True)
class Synthesizer:
    """Scene number `index` depends on these settings alone."""

    library: Sequence[Sequence[Scene]] = ()
    """Sets of photographs, from `find_photos`. Without any, textures are made up."""
    size: tuple[int, int] = (384, 512)
    difficulty: Difficulty = "non-rigid"
    effects: bool = True
    """Blur, noise, shadows, haze and compression."""
    seed: int = 0
    previous: bool = False
    """Also render the frame before the first."""
    subjects: bool = False
    """As in real footage, little else moves than the camera and a few outlined subjects of the photographs."""

    def __post_init__(self) -> None:
        if min(self.size) < SMALLEST_SIDE or max(self.size) > LONGEST_SIDE:
            raise CaffeCompatError(f"a scene's width and height must be from {SMALLEST_SIDE} to {LONGEST_SIDE}")

    def scene(self, index: int) -> Rendering:
        rng = np.random.default_rng([self.seed, index])
        kind = SubjectSceneBuilder if self.subjects else SceneBuilder
        built = kind(rng, self.size, self.library, self.difficulty, self.effects)
        scene = render(built.layers, self.size, camera.shutter(rng) if self.effects else 0, self.previous)
        frames = camera.film(rng, scene.frames) if self.effects else scene.frames
        return replace(scene, frames=frames, moving=moving_mask(scene, built))


def moving_mask(scene: Rendering, built: SceneBuilder) -> Array:
    points = np.stack(np.meshgrid(*(np.arange(0, side, 4) for side in scene.objects.shape[::-1])), -1)
    own_speed = np.linalg.norm(points + scene.flow[::4, ::4] - built.camera.forwards(points), axis=-1)
    owners = scene.objects[::4, ::4]
    seen = [owner for owner in built.moving if own_speed[owners == owner].max(initial=0) > _SLOWEST]
    return np.isin(scene.objects, seen)


@dataclass(frozen=True)
class _Job:
    synthesizer: Synthesizer
    folder: Path
    frame_suffix: str

    @property
    def suffixes(self) -> dict[str, str]:
        """By the list's columns, which are also the subfolders."""
        frames = ("image", "next_image", "previous_image")[: 2 + self.synthesizer.previous]
        truths = {"flow": ".flo", "motion_boundaries": ".png", "object_boundaries": ".png", "classes": ".png"}
        return dict.fromkeys(frames, self.frame_suffix) | truths

    def files(self, index: int) -> list[str]:
        return [f"{column}/{index:06}{suffix}" for column, suffix in self.suffixes.items()]

    def write(self, index: int) -> None:
        scene = self.synthesizer.scene(index)
        *frames, flow, motion, objects, classes = (self.folder / name for name in self.files(index))
        for path, frame in zip(frames, scene.frames, strict=True):
            write_image(path, frame)
        write_flow(flow, scene.flow)
        write_image(motion, truth_from_flow(scene.flow, levels=[1]).annotators[0])
        write_image(objects, truth_from_mask(scene.objects).annotators[0])
        write_image(classes, np.asarray(scene.moving, np.uint8))


_worker_job: list[_Job] = []


def _start_worker(job: _Job) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops us between scenes
    cv2.setNumThreads(1)
    _worker_job.append(job)


def _write_in_worker(index: int) -> None:
    _worker_job[0].write(index)


def write_scenes(
    synthesizer: Synthesizer, folder: Path, count: int, frame_suffix: str = ".png", jobs: int | None = None
) -> Generator[None]:
    """Fill a new or empty folder, yielding after each scene. Its list names the scenes that were finished."""
    if not 1 <= count <= MAX_SCENES:
        raise CaffeCompatError(f"the number of scenes must be from 1 to {MAX_SCENES:,}, not {count:,}")
    with explained("write", folder):
        if folder.exists() and any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise CaffeCompatError(f"{folder}: this folder is not empty; choose a new one")
    job, done = _Job(synthesizer, folder, frame_suffix), 0
    workers = min(jobs or core_count(), count // (4 * _BATCH))
    # Forking is unsafe once OpenCV has started its threads.
    pool = ProcessPoolExecutor(max(workers, 1), multiprocessing.get_context("spawn"), _start_worker, (job,))
    try:
        indices = range(count)
        for _ in pool.map(_write_in_worker, indices, chunksize=_BATCH) if workers > 1 else map(job.write, indices):
            done += 1
            yield
    finally:
        pool.shutdown(cancel_futures=True)
        if done:
            rows = (job.suffixes, *map(job.files, range(done)))
            write_text(folder / LIST_NAME, "".join("\t".join(row) + "\n" for row in rows))
