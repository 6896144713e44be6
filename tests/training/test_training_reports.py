"""What `train` and `test` report."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from torch import nn

from caffe_compat import register_layer
from caffe_compat.layers.registry import LAYER_TYPES
from caffe_compat.training.solver import Solver

DATA = """layer { name: "data" type: "DenseImageData" top: "data" top: "label"
  dense_image_data_param { source: "void.txt" batch_size: 1 } }
"""
SCORES = """
layer { name: "score" type: "Convolution" bottom: "data" top: "score"
  convolution_param { num_output: 2 kernel_size: 1 } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "score" bottom: "label" top: "loss"
  loss_param { ignore_label: 2 } }
layer { name: "accuracy" type: "Accuracy" bottom: "score" bottom: "label" top: "accuracy" top: "per_class" }
"""


@pytest.fixture
def scores(project, cli):
    """Of eight rows of labels, three are class 0, three are class 1 and two are void."""
    cv2.imwrite("void.png", np.full((8, 8, 3), 9, np.uint8))
    cv2.imwrite("void_label.png", np.uint8([0, 0, 0, 1, 1, 1, 2, 2])[:, None].repeat(8, 1))
    Path("void.txt").write_text("void.png void_label.png\n")
    Path("net.prototxt").write_text(DATA + SCORES)
    assert "accuracy = 0.375" in cli("train", "-solver", "solver.prototxt", "-iterations", 1, "--set", "display=1").err

    def outputs(layers, *options):
        Path("net.prototxt").write_text(DATA + layers)
        run = cli("test", "-model", "net.prototxt", "--random-weights", "-iterations", 2, "--json", *options)
        assert run.status == 0, run.err
        return json.loads(run.out)["outputs"]

    return outputs


def test_void_pixels_count_as_wrong_and_each_class_is_listed(scores):
    """All scores tie, and in the SegNet fork the later class then wins."""
    assert scores(SCORES) == pytest.approx({"loss": np.log(2), "accuracy": 3 / 8, "per_class[0]": 0, "per_class[1]": 1})
    assert scores(SCORES, "--set", "accuracy.accuracy_param.ignore_label=2")["accuracy"] == 3 / 6


def test_the_outputs_are_the_blobs_that_no_layer_reads(scores):
    silence = 'layer { name: "quiet" type: "Silence" bottom: "%s" }'
    assert scores(silence % "data") == {"label": 7 / 8}
    assert scores(silence % "data" + silence % "label") == {}
    assert scores('layer { name: "twice" type: "Power" bottom: "data" top: "twice" power_param { scale: 2 } }') == {
        "label": 7 / 8,
        "twice": 18,
    }


def test_work_after_the_last_iteration_is_shown_and_done_comes_last(project, cli, monkeypatch):
    monkeypatch.setattr("caffe_compat.training.progress.SECONDS_BETWEEN_LINES", 0)
    project(middle=["norm"])
    changes = "average_share: 0.5 statistics_iter: 3 test_iter: 2 test_interval: 8"
    log = cli("train", "-solver", "solver.prototxt", "--set", changes).err
    steps = ["Testing: 1 of 2", "last 4 iterations", "on 3 batches", "statistics: 2 of 3", "run.caffemodel\nDone: 8"]
    places = [log.index(words) for words in steps]
    assert places == sorted(places) and log.splitlines()[-1].startswith("Done")


def test_test_nets_use_the_trained_weights_of_torch_modules(project, monkeypatch):
    class Mix(nn.Conv2d):
        def __init__(self):
            super().__init__(6, 6, 1)

    monkeypatch.setitem(LAYER_TYPES, "Mix", LAYER_TYPES["ReLU"])  # so that it is removed afterwards
    register_layer("Mix", replace=True)(Mix)
    mix = 'layer { name: "mix" type: "Mix" bottom: "first" top: "first" }'
    solver = Solver(project("test_iter=1", "test_interval=100", middle=[mix]))
    solver.step(2)
    batch = next(solver.batches(1))
    assert solver.test_net(0).net(batch)["fused_loss"].item() == pytest.approx(solver.net(batch)["fused_loss"].item())
