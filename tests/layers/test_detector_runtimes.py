"""The layers that detectors add, in the three runtimes and beside OpenCV 4.14."""

from pathlib import Path

import numpy as np
import pytest
import torch

from caffe_compat import load
from caffe_compat.backends.native.engine import NativeEngine
from caffe_compat.backends.native.suitability import machine_obstacle
from caffe_compat.backends.torch_engine import TorchEngine
from caffe_compat.converters.onnx.metadata import Metadata
from caffe_compat.graph.passes import optimised
from caffe_compat.lowering import analyse
from tests.converters.onnx.runtimes import assert_same_in_every_runtime
from tests.layers.detector_samples import SAMPLES, built
from tests.layers.golden_cases import assert_close
from tests.layers.peers import opencv_outputs
from tests.layers.small_nets import build, inputs_text, layer, noise
from tests.layers.test_detector_layers import FORMULAS
from tests.layers.test_survey import seed_weights

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", SAMPLES)
def test_export(name, tmp_path, peers_python):
    text, cases = SAMPLES[name]
    assert_same_in_every_runtime(built(text, cases), tmp_path, peers_python, cases)


@pytest.mark.parametrize("name", SAMPLES)
def test_our_own_back_ends(name):
    text, cases = SAMPLES[name]
    net = built(text, cases)
    lowered = analyse(net, net.outputs)
    graph = optimised(lowered.graph, portable=False)
    for kind in (TorchEngine,) if machine_obstacle() else (TorchEngine, NativeEngine):
        engine = kind(graph, Metadata(lowered.signature, lowered.locality))
        for inputs in cases:
            found = engine({blob: inputs[blob].numpy() for blob in graph.inputs})
            for blob, top in net(inputs).items():
                assert_close(found[blob], top.detach(), blob)


@pytest.mark.parametrize(
    ("file", "shape"),
    [
        ("rbgirshick+py-faster-rcnn/models/pascal_voc/VGG_CNN_M_1024/faster_rcnn_end2end/test.prototxt", (131, 197)),
        ("tianzhi0549+CTPN/models/deploy.prototxt", (67, 99)),
    ],
    ids=["Faster R-CNN", "CTPN"],
)
def test_public_networks_with_proposals(file, shape, shared, tmp_path, peers_python):
    text = (shared / "caffe/survey" / file).read_text().replace("num_output: 4096", "num_output: 64")
    net = build(text)
    seed_weights(net)
    cases = [{"data": noise(1, 3, *size), "im_info": torch.tensor([[*size, 1.0]])} for size in (shape, shape[::-1])]
    assert len(net.run(cases[0], ["rois"])["rois"]) > 20
    assert_same_in_every_runtime(net, tmp_path, peers_python, cases)


def test_a_whole_detector_exports_at_free_sizes(tmp_path, peers_python):
    net = load(Path(__file__).parent / "recorded/opencv5_priorbox/net.prototxt")
    cases = [{"data": noise(*shape)} for shape in ((1, 3, 16, 16), (2, 3, 41, 27))]
    assert_same_in_every_runtime(net, tmp_path, peers_python, cases)


def test_formulas(tmp_path, peers_python):
    text, x = "".join(layer(kind, "z" if kind == "Acosh" else "x", kind) for kind in FORMULAS), noise(1, 2, 3, 5)
    inputs = {"x": x.sigmoid(), "z": x.abs() + 1}
    net = build(text, x=x.shape, z=x.shape)
    assert_same_in_every_runtime(net, tmp_path, peers_python, [inputs])
    text = inputs_text(net.inputs) + text
    theirs = opencv_outputs(
        peers_python, tmp_path, text, net, {name: blob.numpy() for name, blob in inputs.items()}, FORMULAS
    )
    for name, top in net(inputs).items():
        assert_close(top, theirs[name], name)


@pytest.mark.parametrize(
    "name",
    ["roi", "psroi", "proposal", "reorg", "shuffle", "spread", "priors_listed", "detect_unshared", "detect_pixels"],
)
def test_against_opencv_4(name, tmp_path, peers_python):
    text, cases = SAMPLES[name]
    if name.startswith("detect"):  # OpenCV needs both
        text = text.replace("num_classes", "keep_top_k: 200 background_label_id: 0 num_classes")
        text = text.replace("top_k: 100", "top_k: 100 nms_threshold: 0.3")
        text = text if "share_location" in text else text.replace("num_classes", "share_location: true num_classes")
    for number, inputs in enumerate(cases[:2]):
        net, arrays = built(text, [inputs]), {blob: x.numpy() for blob, x in inputs.items()}
        top = net.steps[-1].layer.spec.name
        theirs = opencv_outputs(
            peers_python, tmp_path / str(number), inputs_text(net.inputs) + text, net, arrays, [top]
        )[top]
        with torch.no_grad():
            ours = net(inputs)["y"]
        if name.startswith("detect"):
            # It goes by score alone, and fills up with zeros.
            rows = sorted((row for row in theirs[0, 0] if row[2]), key=lambda row: (row[0], row[1], -row[2]))
            theirs = np.array(rows)[None, None]
        assert_close(ours, theirs, name)
