"""Networks without weights, whose results a line of numpy can work out, and frames to run them on."""

import cv2
import numpy as np
import pytest
from PIL import Image

# The green channel's brightness, from 0 to 1.
GREEN = """
model_info { input { name: "data" scale: 0.00392156863 } }
layer { name: "in" type: "Input" top: "data" input_param { shape { dim: [1, 3, 8, 8] } } }
layer { name: "split" type: "Slice" bottom: "data" top: ["first", "second", "third"] }
layer { name: "green" type: "Power" bottom: "second" top: "green" }
"""


@pytest.fixture(scope="session")
def prototxt(tmp_path_factory):
    def write(text):
        path = tmp_path_factory.mktemp("model") / "deploy.prototxt"
        path.write_text(text)
        return path

    return write


@pytest.fixture(scope="session")
def green(prototxt):
    return prototxt(GREEN)


@pytest.fixture(scope="session")
def passing(prototxt):
    """A network that gives back its one input, which has this role."""

    def write(role, channels, settings=""):
        return prototxt(f"""
            model_info {{ input {{ name: "x" role: {role} {settings} }} }}
            layer {{ name: "in" type: "Input" top: "x" input_param {{ shape {{ dim: [1, {channels}, 8, 8] }} }} }}
            layer {{ name: "y" type: "Power" bottom: "x" top: "y" }}
        """)

    return write


@pytest.fixture(scope="session")
def noise():
    return lambda seed=0, height=12, width=17: np.random.default_rng(seed).integers(
        0, 256, (height, width, 3), np.uint8
    )


@pytest.fixture(scope="session")
def save():
    def write(path, picture):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(path, "PNG")  # lossless, whatever the suffix says
        return path

    return write


@pytest.fixture(scope="session")
def scene(noise):
    """A textured square with its left side at `x`, on a still ground."""
    ground = cv2.resize(noise(1, 16, 24), (96, 64), interpolation=cv2.INTER_CUBIC)
    square = cv2.resize(noise(2, 8, 8), (32, 32), interpolation=cv2.INTER_CUBIC)

    def draw(x):
        frame = ground.copy()
        frame[16:48, x : x + 32] = square
        return frame

    return draw


@pytest.fixture
def frames(tmp_path, scene, save):
    """A folder in which the square moves right by 2 pixels a frame, named so that only natural order is right."""
    for index, number in enumerate((1, 2, 10, 11)):
        save(tmp_path / "frames" / f"frame{number}.png", scene(20 + 2 * index))
    return tmp_path / "frames"


@pytest.fixture(scope="session")
def written():
    return lambda folder: sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
