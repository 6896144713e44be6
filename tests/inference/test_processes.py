"""Models in forked and spawned workers."""

import os
import pickle
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from caffe_compat import CaffeCompatError, Detector, Segmenter
from caffe_compat.backends.native.suitability import machine_obstacle
from caffe_compat.inference.preprocessing import Preprocessing


def run_workers(folder, method, backends):
    command = [sys.executable, Path(__file__).with_name("forking.py"), folder, method, *backends]
    threads = dict.fromkeys(("OMP_NUM_THREADS", "CAFFE_COMPAT_THREADS"), "2")
    done = subprocess.run(command, env=os.environ | threads, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr


def all_backends():
    return ["native"] * (not machine_obstacle()) + ["onnxruntime"] * bool(find_spec("onnxruntime")) + ["torch"]


@pytest.mark.skipif(sys.platform != "linux", reason="forking is safe on Linux only")
def test_a_forked_worker_can_use_and_drop_what_its_parent_is_using(tmp_path):
    run_workers(tmp_path, "fork", all_backends())


@pytest.mark.slow
def test_a_spawned_worker_can_be_sent_a_model(tmp_path):
    run_workers(tmp_path, "spawn", all_backends())


def test_a_pickled_model_keeps_its_settings_in_another_folder(green, noise, monkeypatch, tmp_path):
    monkeypatch.chdir(green.parent)
    detector = Detector(green.name, preprocessing=Preprocessing(mean=[51]))
    detector.threshold = 0.401
    pickled = pickle.dumps([detector, Segmenter(green.name)])
    monkeypatch.chdir(tmp_path)
    detector, segmenter = pickle.loads(pickled)
    assert np.array_equal(detector(noise()), noise()[..., 1] > 153)
    assert np.array_equal(segmenter(noise()), noise()[..., 1] > 127)


def test_the_models_that_feed_a_model_are_pickled_with_it(passing, green, scene, cli, frames, tmp_path):
    assert cli("flow", frames, "-o", tmp_path / "flow").status == 0
    assert cli("detect", frames, "-o", tmp_path / "maps", "--model", green).status == 0
    for detector in (
        Detector(passing("THREE_EDGES", 3), channel=2, boundaries=green),
        Detector(passing("THREE_EDGES", 3), channel=2, boundaries=tmp_path / "maps"),
        Detector("flowmb", flow="dis-fast"),
        Detector("flowmb", flow=tmp_path / "flow"),
    ):
        expected = list(detector.stream(frames))
        assert np.array_equal(list(pickle.loads(pickle.dumps(detector)).stream(frames)), expected)


def test_a_pickled_model_refuses_files_that_have_changed(green, prototxt, noise):
    model = prototxt(green.read_text())
    pickled = pickle.dumps(Detector(model))
    model.write_text(green.read_text().replace('bottom: "second"', 'bottom: "first"'))
    copy = pickle.loads(pickled)  # an error here would hang a pool
    with pytest.raises(CaffeCompatError, match="changed or gone since it was loaded"):
        copy(noise())
