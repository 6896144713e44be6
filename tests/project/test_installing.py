"""A built wheel and a git URL each work in a new environment, away from the checkout."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
SOLVER = """
net_param {
  layer { name: "data" type: "ImageLabelmapData" top: "data" top: "label" transform_param { scale: 0.004 }
    image_data_param { source: "pairs.txt" } }
  layer { name: "score" type: "Convolution" bottom: "data" top: "score"
    convolution_param { num_output: 1 kernel_size: 3 pad: 1 } }
  layer { name: "loss" type: "WeightedSigmoidCrossEntropyLoss" bottom: "score" bottom: "label" top: "loss" }
}
base_lr: 1e-6 lr_policy: "fixed" max_iter: 2 snapshot_prefix: "trained"
"""


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_installed_package_works(way, tmp_path):
    def run(*arguments):
        own_cache = os.environ | {"CAFFE_COMPAT_CACHE": str(tmp_path / "cache")}
        done = subprocess.run(arguments, cwd=tmp_path, env=own_cache, capture_output=True, text=True)
        assert done.returncode == 0, f"{arguments}\n{done.stdout}\n{done.stderr}"

    address = f"git+{ROOT.as_uri()}"
    if way == "wheel":
        run("git", "clone", "--quiet", ROOT, "clone")
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone")  # by way of the source archive
        shutil.rmtree(tmp_path / "clone")
        address = next(tmp_path.glob("dist/*.whl")).as_uri()
    run(sys.executable, "-m", "venv", "env")
    pip, command = tmp_path / "env/bin/pip", tmp_path / "env/bin/caffe-compat"
    run(pip, "install", "--no-compile", f"torch=={version('torch').partition('+')[0]}", address)
    (package,) = tmp_path.glob("env/lib/*/site-packages/caffe_compat")
    assert not any((package.parent / name).exists() for name in ("converters", "prototxt", "weights", "tests"))
    modules = {path.relative_to(ROOT).as_posix().removeprefix("caffe_compat/") for path in _sources()}
    assert [name for name in modules if not (package / name).is_file()] == []

    shutil.copy(package / "sample.jpg", tmp_path / "photo.jpg")
    run(command, "detect", "photo.jpg", "-o", "torch", "--format", "npy")
    run(pip, "install", "caffe-compat[cpu]")
    run(command, "export", "-o", "edges.onnx")
    run(command, "detect", "photo.jpg", "-o", "onnx", "--format", "npy", "--model", "edges.onnx")
    edges = np.load(tmp_path / "torch/photo.npy")
    assert edges.max() > 0.8 > 0.2 > edges.mean()
    np.testing.assert_allclose(np.load(tmp_path / "onnx/photo.npy"), edges, atol=1e-4)

    run(command, "detect", "photo.jpg", "-o", "labels", "--nms", "--threshold", "0.3")
    (tmp_path / "pairs.txt").write_text("photo.jpg labels/photo.png\n")
    (tmp_path / "solver.prototxt").write_text(SOLVER)
    run(command, "train", "-solver", "solver.prototxt")
    assert (tmp_path / "trained.caffemodel").is_file()
    shutil.rmtree(tmp_path / "env")


def _sources():
    listed = subprocess.check_output(["git", "ls-files", "caffe_compat", "converters", "prototxt", "weights"], cwd=ROOT)
    return [ROOT / name for name in listed.decode().splitlines() if (ROOT / name).is_file()]
