"""The recipes of `motion`, `moving-objects` and `two-stream`, for two iterations on a few small scenes."""

import os
import subprocess
import sys

import pytest

import caffe_compat
from caffe_compat.converters.weights.formats import read_weights, write_weights
from caffe_compat.converters.weights.stored import Weights
from caffe_compat.data.synthetic.scenes import Synthesizer, write_scenes
from caffe_compat.models import PROTOTXT, WEIGHTS
from caffe_compat.prototxt.motion import plain, videos
from caffe_compat.prototxt.two_stream.networks import DYNAMIC
from caffe_compat.prototxt.two_stream.shipped import BUILD
from caffe_compat.prototxt.two_stream.start import flow_differences

pytestmark = pytest.mark.slow
TOY = ["-iterations", "2", "--workers", "0", "--device", "cpu", "--set", "scenes.scene_data_param.batch_size=2"]
TOY += ["--set", "statistics_iter: 1"]


def run_recipe(name, *arguments):
    command = ["sh", PROTOTXT / name / "recipe.sh", *arguments, *TOY]
    done = subprocess.run(command, env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def data(shared, tmp_path):
    folder = tmp_path / "data"
    source = shared / "data/DAVIS-train"
    (tmp_path / "videos").mkdir()
    (tmp_path / "Annotations").symlink_to(source / "Annotations")
    for name in ("rollerblade.mp4", "mallard-water.mp4"):
        (tmp_path / "videos" / name).symlink_to(source / "videos" / name)
    videos.main(tmp_path, folder / "DAVIS", height=64)
    (folder / "DAVIS320").symlink_to("DAVIS")
    list(write_scenes(Synthesizer(size=(64, 96)), folder / "scenes", 3, jobs=1))
    (folder / "subject_scenes").symlink_to("scenes")
    return folder


def test_motion(data, tmp_path):
    plain.main(data / "scenes", data / "plain_scenes", count=2)
    run_recipe("motion", data, tmp_path, WEIGHTS / "motion.caffemodel", "--set", "curriculum=")
    trained, shipped = (read_weights(folder / "motion.caffemodel").blobs for folder in (tmp_path, WEIGHTS))
    assert 0 < abs(trained["logits_whole"][0] - shipped["logits_whole"][0]).max() < 0.01


def test_moving_objects(data, tmp_path):
    trunk = {
        name: blobs for name, blobs in read_weights(WEIGHTS / "edges.caffemodel").blobs.items() if "blocks" in name
    }
    write_weights(tmp_path / "trunk.caffemodel", Weights(trunk))
    run_recipe("moving_objects", data, tmp_path, tmp_path / "trunk.caffemodel")
    segmenter = caffe_compat.Segmenter(
        PROTOTXT / "moving_objects/deploy.prototxt", tmp_path / "moving-objects.caffemodel"
    )
    assert segmenter(*sorted(data.glob("DAVIS/JPEGImages/480p/rollerblade/*"))[:2]).shape == (64, 114)


def test_two_stream(data, tmp_path):
    write_weights(tmp_path / "start.caffemodel", flow_differences(BUILD).prefixed(DYNAMIC))
    run_recipe(
        "two_stream", data / "scenes", data / "DAVIS", tmp_path / "start.caffemodel", tmp_path, "--set", "curriculum="
    )
    detector = caffe_compat.Detector(PROTOTXT / "two_stream/deploy.prototxt", tmp_path / "two-stream.caffemodel")
    assert detector(*sorted(data.glob("DAVIS/JPEGImages/480p/rollerblade/*"))[:2]).shape == (64, 114)
