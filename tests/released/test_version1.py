"""Files that the first release wrote still open whole, and give what it gave. Never write them again.

version1/ holds three trainings of net.prototxt, each with its snapshot at iteration 6 and its result at iteration 8;
three exports of adamw.caffemodel; and in results.npz that release's `Detector` results for 0.png.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

from caffe_compat import Detector
from caffe_compat.converters.weights.formats import read_weights
from caffe_compat.training.run import train

STORED = Path(__file__).with_name("version1")


def assert_as_released(detector, name, tolerance=1e-5):
    with np.load(STORED / "results.npz") as results:
        np.testing.assert_allclose(detector(STORED / "0.png"), results[name], rtol=0, atol=tolerance)


@pytest.mark.parametrize("state", ["sgd_iter_6.solverstate", "adamw_iter_6.solverstate", "hdf5_iter_6.solverstate.h5"])
def test_snapshots_resume_to_the_same_weights(state, tmp_path, monkeypatch):
    """The AdamW runs are in the middle of their averaging."""
    name = state.partition("_")[0]
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "run", ignore=shutil.ignore_patterns(f"{name}.caffemodel")))
    found, expected = read_weights(train(f"{name}.prototxt", state)), read_weights(STORED / f"{name}.caffemodel")
    assert list(found.blobs) == list(expected.blobs) == ["conv1", "norm", "scale", "conv2", "score", "up"]
    for layer, blobs in expected.blobs.items():
        for ours, released in zip(found.blobs[layer], blobs, strict=True):
            np.testing.assert_allclose(ours, released, rtol=1e-4, atol=1e-5, err_msg=layer)


@pytest.mark.parametrize("weights", ["sgd.caffemodel", "adamw.caffemodel", "hdf5_iter_6.caffemodel.h5"])
def test_weights_give_the_same_results(weights):
    assert_as_released(Detector(STORED / "net.prototxt", STORED / weights, "cpu"), weights)


# In int8, processors round a few values to the neighbouring step.
@pytest.mark.parametrize(("name", "tolerance"), [("plain", 1e-5), ("preprocess", 1e-5), ("int8", 5e-3)])
def test_exports_give_the_same_results(name, tolerance):
    assert_as_released(Detector(STORED / f"{name}.onnx", device="cpu"), name, tolerance)
