"""ONNX files as the model of `detect`."""

import cv2
import numpy as np
import pytest

from caffe_compat import CaffeCompatError, Detector
from caffe_compat.inference.preprocessing import Preprocessing

pytest.importorskip("onnxruntime")


def foreign(path, shape):
    """Another tool's file: the mean of the colours."""
    from onnx import TensorProto, helper, save

    graph = helper.make_graph(
        [helper.make_node("ReduceMean", ["x"], ["y"], axes=[1])],
        "mean",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [shape[0], 1, *shape[2:]])],
    )
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path)
    return path


@pytest.mark.parametrize("options", [[], ["--preprocess"]])
def test_an_export_brings_its_preprocessing(cli, green, noise, tmp_path, options):
    assert cli("export", "--model", green, "--blob", "green", "-o", tmp_path / "m.onnx", *options).status == 0
    np.testing.assert_allclose(Detector(tmp_path / "m.onnx")(noise()), noise()[..., 1] / 255, atol=1e-6)


def test_an_exported_motion_model_knows_its_roles(cli, scene, tmp_path):
    assert cli("export", "--model", "flowmb", "-o", tmp_path / "m.onnx").status == 0
    pair = scene(20), scene(23)
    np.testing.assert_allclose(Detector(tmp_path / "m.onnx")(*pair), Detector("flowmb")(*pair), atol=1e-6)


def test_another_tools_file_gets_plain_bgr(noise, tmp_path):
    detector = Detector(foreign(tmp_path / "m.onnx", ["n", 3, "h", "w"]))
    np.testing.assert_allclose(detector(noise()), noise().mean(2), atol=1e-4)


def test_a_fixed_size_and_batch_are_met(noise, tmp_path):
    model, picture = foreign(tmp_path / "m.onnx", [4, 3, 6, 8]), noise(0, 12, 16)
    expected = cv2.resize(cv2.resize(picture, (8, 6), interpolation=cv2.INTER_AREA).mean(2), (16, 12))
    np.testing.assert_allclose(Detector(model)(picture), expected, atol=1e-4)
    with pytest.raises(CaffeCompatError, match="only at 8x6"):
        Detector(model, preprocessing=Preprocessing(size=(9, 9)))
    with pytest.raises(CaffeCompatError, match="no other scales"):
        Detector(model, scales=[1, 2])
