"""What a wheel holds and asks for, and that it works in a new environment, away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from setuptools.config.setupcfg import read_configuration

from caffe_compat.errors import CaffeCompatError

ROOT = Path(__file__).parents[2]
# uv links torch's gigabytes from its cache, where pip would unpack them again.
UV_INSTALL = (sys.executable, "-m", "uv", "pip", "install", "--python", "env")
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


def required(extra=None):
    options = read_configuration(ROOT / "setup.cfg")["options"]
    return [Requirement(line) for line in (options["extras_require"][extra] if extra else options["install_requires"])]


@pytest.mark.parametrize("extra", [None, "onnxruntime", "hdf5", "lmdb", "raft", "tensorboard", "recipes", "dev"])
def test_installing_leaves_the_users_opencv_alone(extra):
    assert [each.name for each in required(extra) if "opencv" in each.name] == []


@pytest.mark.parametrize("extra", ["opencv", "cpu", "gpu"])
def test_a_new_environment_gets_opencv(extra):
    assert "opencv-python-headless" in [each.name for each in required(extra)]


def test_every_requirement_has_a_lower_bound_and_no_upper_one():
    assert [each.name for each in required() if [spec.operator for spec in each.specifier] != [">="]] == []


def test_a_missing_opencv_is_named_with_its_cure(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(CaffeCompatError, match=r"^OpenCV .* pip install '\.\[opencv\]'$"):
        from caffe_compat import Detector  # noqa: F401


def test_a_command_without_opencv_prints_one_line(cli, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "cv2", None)
    done = cli("detect", ROOT / "caffe_compat/sample.jpg", "-o", tmp_path)
    assert done.status == 1 and re.fullmatch(r"error: OpenCV .* pip install '\.\[opencv\]'\n", done.err)


def test_a_missing_onnx_runtime_is_cured_without_touching_opencv(cli, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert cli("export", "-o", tmp_path / "edges.onnx").err.endswith("pip install '.[onnxruntime]'\n")


@pytest.fixture
def run(tmp_path):
    """Runs a command in `tmp_path` with its new environment, `env`, first on the path."""

    def run(*arguments):
        own = {"CAFFE_COMPAT_CACHE": str(tmp_path / "cache"), "PATH": f"{tmp_path}/env/bin:{os.environ['PATH']}"}
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | own
        done = subprocess.run(arguments, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, f"{arguments}\n{done.stdout}\n{done.stderr}"

    run(sys.executable, "-m", "venv", "env")
    yield run
    shutil.rmtree(tmp_path / "env")


@pytest.mark.slow
def test_the_manuals_way_into_an_environment_keeps_its_opencv(run):
    run(*UV_INSTALL, "opencv-contrib-python-headless==4.14.*", "torch")
    run("git", "clone", "--quiet", ROOT, "clone")
    (line,) = re.findall(r"^pip install \.$", (ROOT / "docs/installing.md").read_text(encoding="utf-8"), re.MULTILINE)
    run("bash", "-c", f"cd clone && {line}")
    run(
        "python",
        "-c",
        "import cv2; assert cv2.__version__.startswith('4.14.'); cv2.dnn.readNetFromCaffe, cv2.ximgproc.thinning",
    )
    run("caffe-compat", "detect", "clone/caffe_compat/sample.jpg", "-o", "out")


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_installed_package_works(way, run, tmp_path):
    address = f"git+{ROOT.as_uri()}"
    if way == "wheel":
        run("git", "clone", "--quiet", ROOT, "clone")
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone")  # by way of the source archive
        shutil.rmtree(tmp_path / "clone")
        address = next(tmp_path.glob("dist/*.whl")).as_uri()
    command = tmp_path / "env/bin/caffe-compat"
    run(*UV_INSTALL, f"caffe-compat[opencv] @ {address}")
    (package,) = tmp_path.glob("env/lib/*/site-packages/caffe_compat")
    assert not any((package.parent / name).exists() for name in ("converters", "prototxt", "weights", "tests"))
    modules = {path.relative_to(ROOT).as_posix().removeprefix("caffe_compat/") for path in _sources()}
    assert [name for name in modules if not (package / name).is_file()] == []

    shutil.copy(package / "sample.jpg", tmp_path / "photo.jpg")
    run(command, "detect", "photo.jpg", "-o", "torch", "--format", "npy")
    run(*UV_INSTALL, f"caffe-compat[onnxruntime] @ {address}")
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

    for folder, file in (("pictures", "photo.jpg"), ("lines", "labels/photo.png")):
        (tmp_path / folder).mkdir()
        for name in "ab":
            shutil.copy(tmp_path / file, tmp_path / folder / f"{name}{Path(file).suffix}")
    run(command, "finetune", "pictures", "lines", "-o", "mine.caffemodel", "--iterations", "1")
    assert (tmp_path / "mine_examples.png").is_file()


def _sources():
    listed = subprocess.check_output(["git", "ls-files", "caffe_compat", "converters", "prototxt", "weights"], cwd=ROOT)
    return [ROOT / name for name in listed.decode().splitlines() if (ROOT / name).is_file()]
