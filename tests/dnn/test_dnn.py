"""cv2.dnn's interface. opencv.npz is what script.py saved under OpenCV 4.14."""

import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from benchmarks.opencv import SCRIPTS, both_ways
from caffe_compat import CaffeCompatError, dnn
from caffe_compat.converters.weights.caffemodel import write_caffemodel
from caffe_compat.converters.weights.stored import Weights

HERE = Path(__file__).parent
NET = """
input: "data" input_shape { dim: [1, 3, 8, 8] }
layer { name: "first" type: "Convolution" bottom: "data" top: "features"
        convolution_param { num_output: 4 kernel_size: 4 pad: 3 } }
layer { name: "step" type: "ReLU" bottom: "features" top: "features" }
layer { name: "step" type: "Power" bottom: "features" top: "features" power_param { shift: -1 } }
layer { name: "scores" type: "Convolution" bottom: "features" top: "scores"
        convolution_param { num_output: 4 kernel_size: 1 } }
layer { name: "flat" type: "Flatten" bottom: "scores" top: "flat" }
layer { name: "squashed" type: "Sigmoid" bottom: "scores" top: "squashed" }
layer { name: "odds" type: "Flatten" bottom: "squashed" top: "odds" }
layer { name: "priors" type: "PriorBox" bottom: "features" bottom: "data" top: "priors"
        prior_box_param { min_size: 4 variance: 0.1 } }
layer { name: "boxes" type: "DetectionOutput" bottom: "flat" bottom: "odds" bottom: "priors" top: "table"
        detection_output_param { num_classes: 4 share_location: true background_label_id: 0 code_type: CENTER_SIZE
                                 keep_top_k: 200 confidence_threshold: 0.9 nms_param { nms_threshold: 0.3 } } }
layer { name: "gain" type: "Scale" bottom: "features" top: "gain" }
layer { name: "mixed" type: "Convolution" bottom: "gain" top: "mixed"
        convolution_param { num_output: 2 kernel_size: 1 } }
layer { name: "cut" type: "Crop" bottom: "mixed" bottom: "data" top: "cut" }
layer { name: "end" type: "Silence" bottom: "cut" }
"""


def write_model():
    rng = np.random.default_rng(0)
    shapes = {"first": [(4, 3, 4, 4), (4,)], "scores": [(4, 4, 1, 1), (4,)], "of another network": [(2,)]}
    blobs = {name: [rng.normal(0, 0.3, shape).astype(np.float32) for shape in each] for name, each in shapes.items()}
    write_caffemodel("net.caffemodel", Weights(blobs))
    Path("net.prototxt").write_text(NET)


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model()


@pytest.fixture
def net():
    net = dnn.readNetFromCaffe("net.prototxt", "net.caffemodel")
    net.setInput(np.ones((1, 3, 8, 8)))
    return net


def assert_as_recorded(path):
    found, expected = np.load(path), np.load(HERE / "opencv.npz")
    assert list(found) == list(expected)
    for name, values in expected.items():
        assert (found[name].shape, found[name].dtype) == (values.shape, values.dtype), name
        if values.dtype.kind == "f":
            np.testing.assert_allclose(found[name], values, atol=1e-4, err_msg=name)
        else:
            assert found[name].tolist() == values.tolist()


def test_a_script_sees_what_it_saw_in_opencv(cli):
    before = dict(vars(cv2.dnn))
    done = cli("run", HERE / "script.py", "seen.npz")
    assert done.status == 0, done.err
    assert_as_recorded("seen.npz")
    assert vars(cv2.dnn) == before


@pytest.mark.slow
def test_the_record_is_opencvs(peers_python):
    subprocess.run([peers_python, HERE / "script.py", "seen.npz"], check=True)
    assert_as_recorded("seen.npz")


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_the_well_known_scripts_give_opencvs_results(script, shared, peers_python):
    with both_ways(script, (150, 203)) as runners:
        expected, found = (runner() and runner.result() for runner in runners.values())
    assert expected.std() > 0
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.slow
def test_a_warm_start_imports_no_torch():
    Path("warm.py").write_text(
        "import sys, cv2, numpy\n"
        "net = cv2.dnn.readNetFromCaffe('net.prototxt', 'net.caffemodel')\n"
        "net.setInput(numpy.ones((1, 3, 9, int(sys.argv[1])), 'f'))\n"
        "print(net.forward('step').shape, 'torch' in sys.modules)"
    )
    command = [sys.executable, "-m", "caffe_compat", "run", "warm.py"]
    said = [subprocess.run([*command, width], capture_output=True, text=True).stdout for width in ("9", "20")]
    assert said[1] == "(1, 4, 12, 23) False\n"


def test_weights_written_after_a_pass_count_and_the_files_are_not_needed(net):
    Path("net.prototxt").unlink()
    Path("net.caffemodel").unlink()
    for value in (1, 2):
        net.setParam("features", 0, np.zeros((4, 3, 4, 4)))
        net.setParam("first", 1, np.full(4, value))
        assert np.unique(net.forward("features")).tolist() == [value]


@pytest.mark.parametrize("declared", ["", "input_shape { dim: [1, 1, 2, 2] }"])
def test_an_input_unlike_the_declared_one(declared):
    text = f'input: "x" {declared} layer {{ name: "sum" type: "InnerProduct" bottom: "x" top: "sum" '
    net = dnn.readNetFromCaffe(f"{text} inner_product_param {{ num_output: 1 }} }}".encode())
    net.getLayer(1).blobs = [np.ones((1, 6))]
    net.setInput(np.arange(6).reshape(1, 6))
    assert net.forward().tolist() == [[15]]
    net.setInput(np.ones((1, 7)))
    with pytest.raises(CaffeCompatError, match="input of 1x7: wrong shape for layer 'sum'"):
        net.forward()


def test_refusals_name_the_cause(net):
    with pytest.raises(CaffeCompatError, match="no weights for layer 'gain', 'mixed'"):
        net.forward()
    with pytest.raises(CaffeCompatError, match="no layer 'box'"):
        net.forward("box")
    with pytest.raises(CaffeCompatError, match="no input 'picture'"):
        net.setInput(np.ones((1, 3, 8, 8)), "picture")


def test_a_crop_class_that_does_something_else_is_refused(net):
    class Corner:
        def __init__(self, params, blobs):
            self.getMemoryShapes = lambda inputs: inputs[1:]

        def forward(self, inputs):
            return [inputs[0][:, :, : inputs[1].shape[2], : inputs[1].shape[3]]]

    dnn.registerLayer("Crop", Corner)
    try:
        with pytest.raises(CaffeCompatError, match="cannot run the class Corner"):
            net.forward()
    finally:
        dnn.unregisterLayer("Crop")


def test_other_frameworks_stay_with_opencv(cli):
    Path("other.py").write_text("import cv2\ncv2.dnn.readNet('gone.onnx')")
    assert "cv2.error" in cli("run", "other.py").err


def test_model_info_may_describe_the_inputs_of_other_stages(net):
    staged = """model_info { input { name: "data" role: IMAGE } input { name: "flow" role: FLOW } }
    layer { name: "flow" type: "Input" top: "flow" include { stage: "flow" }
            input_param { shape { dim: [1, 2, 8, 8] } } }
    """
    Path("staged.prototxt").write_text(NET + staged)
    other = dnn.readNetFromCaffe("staged.prototxt", "net.caffemodel")
    other.setInput(np.ones((1, 3, 8, 8)))
    np.testing.assert_array_equal(other.forward("scores"), net.forward("scores"))
