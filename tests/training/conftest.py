from dataclasses import replace

import cv2
import numpy as np
import pytest

NET = """
layer { name: "data" type: "ImageLabelmapData" top: "data" top: "label"
  transform_param { mean_value: 128 scale: 0.02 mirror: true crop_size: 16 }
  image_data_param { source: "pairs.txt" batch_size: 2 shuffle: true } }
layer { name: "first" type: "Convolution" bottom: "data" top: "first"
  convolution_param { num_output: 6 kernel_size: 3 pad: 1 weight_filler { type: "msra" } } }
MIDDLE
layer { name: "relu" type: "ReLU" bottom: "first" top: "first" }
layer { name: "side" type: "Convolution" bottom: "first" top: "side"
  convolution_param { num_output: 1 kernel_size: 1 weight_filler { type: "xavier" } } }
layer { name: "side_loss" type: "SigmoidCrossEntropyLoss" bottom: "side" bottom: "label" top: "side_loss" }
layer { name: "score" type: "Convolution" bottom: "first" top: "score"
  param { lr_mult: 1 } param { lr_mult: 2 decay_mult: 0 }
  convolution_param { num_output: 1 kernel_size: 3 pad: 1 weight_filler { type: "xavier" } } }
layer { name: "loss" type: "SigmoidCrossEntropyLoss" bottom: "score" bottom: "label" top: "fused_loss" }
"""
MIDDLES = {
    "norm": 'layer { name: "norm" type: "BatchNorm" bottom: "first" top: "first" }\n'
    'layer { name: "scale" type: "Scale" bottom: "first" top: "first" scale_param { bias_term: true } }',
    "drop": 'layer { name: "drop" type: "Dropout" bottom: "first" top: "first" dropout_param { dropout_ratio: 0.2 } }',
}
CLASSIFIER = """
layer { name: "in" type: "Input" top: "x" top: "label" input_param { shape { dim: [4, 4] } shape { dim: 4 } } }
layer { name: "fc" type: "InnerProduct" bottom: "x" top: "fc" inner_product_param { num_output: 3 } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }
"""
SOLVER = """net: "net.prototxt" base_lr: 0.002 momentum: 0.9 weight_decay: 0.01 max_iter: 8
snapshot_prefix: "out/run" workers: 0 solver_mode: CPU
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Makes the working folder a small training project: bright boxes, whose outlines are the labels."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for number in range(7):
        picture, label = rng.integers(40, 70, (20, 24, 3), np.uint8), np.zeros((20, 24), np.uint8)
        corners = rng.integers(4, 9, 2).tolist(), rng.integers(12, 17, 2).tolist()
        cv2.imwrite(f"{number}.png", cv2.rectangle(picture, *corners, (200, 180, 220), -1))
        cv2.imwrite(f"{number}_label.png", cv2.rectangle(label, *corners, 255))
    (tmp_path / "pairs.txt").write_text("".join(f"{number}.png {number}_label.png\n" for number in range(7)))
    (tmp_path / "solver.prototxt").write_text(SOLVER)

    def settings(*changes, middle=()):
        from caffe_compat.training.settings import read_settings

        (tmp_path / "net.prototxt").write_text(NET.replace("MIDDLE", "\n".join(MIDDLES.get(m, m) for m in middle)))
        return read_settings("solver.prototxt", changes)

    settings()
    return settings


@pytest.fixture
def classifier(project, tmp_path):
    """Makes a solver for three classes, whose `inputs` hold one batch."""

    def solver(*changes, device="cpu"):
        import torch

        from caffe_compat.training.solver import Solver

        settings = project(*changes)
        (tmp_path / "net.prototxt").write_text(CLASSIFIER)
        made = Solver(replace(settings, device=device))
        made.inputs = {"x": torch.eye(4), "label": torch.tensor([0.0, 1, 2, 1])}
        return made

    return solver


@pytest.fixture
def difference():
    """The largest difference between two sets of weights, each a file or a solver."""
    from caffe_compat.converters.weights.fitting import weights_of
    from caffe_compat.converters.weights.formats import read_weights

    def largest(*pair):
        one, other = ((weights_of(each.net) if hasattr(each, "net") else read_weights(each)).blobs for each in pair)
        assert one.keys() == other.keys()
        return max(np.abs(a - b).max() for key in one for a, b in zip(one[key], other[key], strict=True))

    return largest
