"""`--resolution`, `max_resolution`, `--style` and SVG files, with the other options."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from caffe_compat import Detector
from caffe_compat.errors import CaffeCompatError
from caffe_compat.media.frame_pair import FramePair
from caffe_compat.media.video import Video


@pytest.fixture
def green_with(green, prototxt):
    return lambda info: prototxt(green.read_text().replace("model_info {", f"model_info {{ {info}"))


@pytest.fixture
def ring(tmp_path, monkeypatch, save):
    monkeypatch.chdir(tmp_path)
    picture = cv2.GaussianBlur(cv2.circle(np.zeros((120, 180, 3), np.uint8), (90, 60), 40, (255,) * 3, 3), (0, 0), 1.5)
    return save(tmp_path / "in/ring.png", picture)


def seen_at(picture, *sizes):
    plane = picture[..., 1]
    small = (
        cv2.resize(plane, size, interpolation=cv2.INTER_AREA if size[1] < 40 else cv2.INTER_LINEAR) for size in sizes
    )
    back = [
        cv2.resize(each / 255, (60, 40), interpolation=cv2.INTER_AREA if len(each) > 40 else cv2.INTER_LINEAR)
        for each in small
    ]
    return np.mean(back, axis=0)


@pytest.mark.parametrize(
    ("info", "options", "sizes"),
    [
        ("", {"resolution": 10}, [(15, 10)]),
        ("", {"resolution": 100}, [(150, 100)]),
        ("", {"resolution": 20, "scales": (0.5, 1.5)}, [(15, 10), (45, 30)]),
        ("width: 8 height: 8", {"resolution": 20}, [(30, 20)]),
        ("max_resolution: 20", {}, [(30, 20)]),
        ("max_resolution: 50", {}, [(60, 40)]),
        ("max_resolution: 20", {"resolution": 30}, [(45, 30)]),
        ("max_resolution: 20", {"scales": (1, 1.5)}, [(30, 20), (45, 30)]),
    ],
)
def test_network_sees_the_shorter_side_at_the_resolution(green_with, noise, info, options, sizes):
    picture, detector = noise(0, 40, 60), Detector(green_with(info), **options)
    assert np.abs(detector(picture) - seen_at(picture, *sizes)).max() < 1e-5
    assert np.abs(detector(picture.swapaxes(0, 1)).T - seen_at(picture, *sizes)).max() < 0.01
    assert np.array_equal(pickle.loads(pickle.dumps(detector))(picture), detector(picture))


def test_fixed_size_network_has_no_other_resolution(prototxt):
    model = prototxt("""
        layer { name: "in" type: "Input" top: "data" input_param { shape { dim: [1, 3, 8, 8] } } }
        layer { name: "flat" type: "Reshape" bottom: "data" top: "flat" reshape_param { shape { dim: [0, 3, 8, 8] } } }
    """)
    with pytest.raises(CaffeCompatError, match="only at 8x8"):
        Detector(model, resolution=16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "x.png", "--resolution", "0"], "from 1 to"),
        (["-o", "x.png", "--resolution", "15000"], "cannot run at 22500x15000"),
        (["-o", "x.png", "--resolution", "60", "--size", "64x64"], "give one of them"),
        (["-o", "x.svg", "--style", "soft"], "lines or a scribble"),
        (["-o", "x.svg", "--overlay"], "lines or a scribble"),
        (["-o", "x.svg", "--input-scale", "1"], "no probability"),
    ],
)
def test_refusals(cli, green, ring, arguments, message):
    done = cli("detect", ring, "--model", green, *arguments)
    assert done.status == 1
    assert message in " ".join(done.err.split())
    assert not Path(arguments[1]).exists()


def test_unknown_style_is_refused(green):
    with pytest.raises(CaffeCompatError, match="scribble"):
        Detector(green, style="line")


@pytest.mark.parametrize(
    "options",
    [
        ["--style", "lines"],
        ["--style", "lines", "--size", "90x80"],
        ["--style", "lines", "--scales", "0.5,1,2"],
        ["--nms", "--threshold", "0.3"],
    ],
)
def test_thin_results_lie_on_the_ring(cli, green, ring, options):
    resolution = [] if "--size" in options else ["--resolution", 60]
    assert cli("detect", ring, "--model", green, "-o", "x.png", *resolution, *options).status == 0
    rows, columns = np.nonzero(np.array(Image.open("x.png")))
    assert np.abs(np.hypot(columns - 90, rows - 60) - 40).max() < 2
    assert len(rows) == pytest.approx(40 * 4 * 2**0.5, rel=0.1)


def test_svg_files_are_the_drawings_of_python(cli, green, ring):
    assert cli("detect", ring, "--model", green, "-o", "x.svg").status == 0
    assert Path("x.svg").read_text() == Detector(green).trace(ring).svg()
    assert Path("x.svg").read_text().count('Z"/>') == 1
    assert cli("detect", "in", "--model", green, "-o", "out", "--format", "svg", "--style", "scribble").status == 0
    assert Path("out/ring.svg").read_text() == Detector(green, style="scribble").trace(ring).svg()


def test_motion_lines_as_video(cli, passing, frames, tmp_path):
    options = "--model", passing("FLOW_GRADIENT", 1, "normalize: true"), "--style", "lines", "--resolution", 128
    assert cli("detect", frames, "-o", tmp_path / "x.mkv", *options).status == 0
    pictures = [frame[0] for frame in Video(tmp_path / "x.mkv")]
    assert [picture.shape for picture in pictures] == [(64, 96, 3)] * 4
    rows, columns = np.nonzero(pictures[0][..., 1] > 127)
    from_outline = np.abs(np.maximum(np.abs(columns - 35.5), np.abs(rows - 31.5)) - 16)
    assert len(rows) > 64
    assert np.median(from_outline) < 3


def test_evaluate_runs_at_the_resolution(cli, green, ring, save, tmp_path):
    save(tmp_path / "truth/ring.png", cv2.circle(np.zeros((120, 180), np.uint8), (90, 60), 40, 255))

    def score(resolution):
        done = cli("evaluate", "in", "truth", "--model", green, "--resolution", resolution, "--thresholds", 9, "--json")
        return json.loads(done.out)["ODS"]

    assert score(60) > 0.95
    assert score(4) < 0.5


def test_soft_style_does_not_load_the_tracing():
    script = "import sys, caffe_compat.inference.commands; assert not {'numba', 'scipy'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("options", "side"),
    [({"style": "scribble"}, 512), ({"style": "scribble", "resolution": 800}, 800), ({"style": "lines"}, 1024)],
)
def test_a_scribble_is_found_at_512_unless_told_otherwise(green, noise, options, side):
    assert Detector(green, **options).network.run(FramePair(noise(0, 1024, 2048))).input_size == (side, 2 * side)
