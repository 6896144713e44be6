"""Motion boundaries for one 854x480 frame against HED in OpenCV, and whole clips and folders against a plain loop."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.peers import OPENCV, hed_in_opencv, photo, scene
from benchmarks.timing import race, ratios
from caffe_compat import Detector
from caffe_compat.inference import commands
from caffe_compat.inference.jobs import Job
from caffe_compat.media.flow import DIS_METHODS, dis_flow
from caffe_compat.media.images import read_image, write_image
from caffe_compat.media.video import Video, write_video

HED = f"{OPENCV}, HED"
LOOP = "plain loop"


def one_frame(motion: Detector, size: tuple[int, int], rounds: int) -> None:
    pair = scene(*size, 0), scene(*size, 1)
    runners = {
        "motion, with its flow": partial(motion, *pair),
        "motion, with its flow, fast": partial(Detector("motion", device="cpu", precision="fast"), *pair),
        "flowmb, with its flow": partial(Detector("flowmb", device="cpu"), *pair),
        **{f"{method} alone, one way": partial(dis_flow, *pair, method) for method in DIS_METHODS},
    }
    with hed_in_opencv(pair[0]) as opencv:
        ratios(f"One frame of {size[1]}x{size[0]}", race({HED: opencv, **runners}, rounds), HED)


def clip(motion: Detector, folder: Path, size: tuple[int, int], count: int, rounds: int) -> None:
    with write_video(folder / "in.mp4") as add:
        for step in range(count):
            add(scene(*size, step))

    def loop() -> None:
        frames = [frame.image for frame in Video(folder / "in.mp4")]
        with write_video(folder / "loop.mp4") as add:
            for frame, following in zip(frames, [*frames[1:], frames[-2]], strict=True):
                add(motion.picture(motion(frame, following), over=frame))

    def detect() -> None:
        commands.detect(Job([folder / "in.mp4"], folder / "out.mp4", commands.MAP_SUFFIXES), motion, overlay=True)

    seconds = race({LOOP: loop, "detect": detect}, rounds)
    rates = {name: f"{count / taken:.1f}" for name, taken in seconds.items()}
    ratios(f"motion, overlaid on {count} frames of {size[1]}x{size[0]}", seconds, LOOP, frames_a_second=rates)


def mixed_folder(folder: Path, sizes: list[tuple[int, int]], rounds: int) -> None:
    edges = Detector("edges", device="cpu")
    for index, size in enumerate(sizes):
        write_image(folder / "photos" / f"{index}.jpg", photo(*size))

    def loop() -> None:
        for path in (folder / "photos").iterdir():
            write_image(folder / "loop" / f"{path.stem}.png", edges(read_image(path)))

    def detect() -> None:
        commands.detect(Job([folder / "photos"], folder / "out", commands.MAP_SUFFIXES), edges)

    ratios(f"edges on {len(sizes)} JPEG files of mixed sizes", race({LOOP: loop, "detect": detect}, rounds), LOOP)


def run(smoke: bool) -> None:
    size, motion = (48, 86) if smoke else (480, 854), Detector("motion", device="cpu")
    sizes = [(32, 48), (48, 32)] if smoke else [(321, 481), (481, 321), (64, 64), (480, 640), (1080, 1920)] * 4
    one_frame(motion, size, 1 if smoke else 7)
    with tempfile.TemporaryDirectory() as folder:
        clip(motion, Path(folder), size, 3 if smoke else 40, 1 if smoke else 3)
        mixed_folder(Path(folder), sizes, 1 if smoke else 3)
