"""Writing ONNX files, and running them."""

from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper

from benchmarks.peers import hed_blob, photo
from caffe_compat import CaffeCompatError, Detector, load, register_layer
from caffe_compat.calibration import Deviation
from caffe_compat.converters.onnx.export import export_onnx
from caffe_compat.inference.engine import open_engine
from caffe_compat.inference.network import calibration
from caffe_compat.layers.registry import LAYER_TYPES
from caffe_compat.media.images import read_image
from caffe_compat.models import ModelSource
from tests.converters.onnx.runtimes import assert_same_in_every_runtime
from tests.networks import (
    CLASSIFIER,
    PICTURE,
    RESIDUAL,
    SIDES,
    UNPOOLING,
    assert_same,
    bilinear,
    built,
    conv,
    data,
    layer,
    layer_by_layer,
    noise,
    pool,
    relu,
    seeded,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ünï code.onnx"


@pytest.fixture
def own_layers(monkeypatch):
    monkeypatch.setattr("caffe_compat.layers.registry.LAYER_TYPES", dict(LAYER_TYPES))


@pytest.fixture
def lenient(monkeypatch):
    """So that these small random networks are written in int8."""
    monkeypatch.setattr("caffe_compat.calibration._MOST_DEVIATION", 0.1)


def in_runtime(path, blobs):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, blobs), strict=True))


def in_opencv(path, blob, names):
    net = cv2.dnn.readNetFromONNX(str(path))
    net.setInput(blob)
    return dict(zip(names, net.forward(list(names)), strict=True))


ODD_TENT = (
    PICTURE
    + conv("a", "data", 4, more="stride: 2")
    + bilinear("up", "a", 4, 2, kernel=3)
    + layer("AutoCrop", "y", "up", "data")
)


@pytest.mark.parametrize("opset", [None, 13])
@pytest.mark.parametrize("text", [SIDES, RESIDUAL, ODD_TENT], ids=["sides", "residual", "odd tent"])
def test_one_file_runs_at_any_size_in_onnx_runtime_and_opencv(path, text, opset):
    net = built(text)
    export = export_onnx(net, path, opset=opset)
    assert export.inputs == {"data": ["N", 3, "H", "W"]}
    assert [axes[2:] for axes in export.outputs.values()] == [["H", "W"]]
    assert len(export.checked) == 2
    assert list(path.parent.iterdir()) == [path]
    onnx.checker.check_model(path, full_check=True)
    for shape in ((1, 3, 1, 1), (3, 3, 22, 41)):
        blobs = {"data": noise(*shape)}
        assert_same(in_runtime(path, blobs), expected := layer_by_layer(net, blobs), 1e-5)
    if int(cv2.__version__.split(".")[0]) >= 5:
        assert_same(in_opencv(path, blobs["data"], expected), expected, 1e-5)


TWO_INPUTS = (
    data(1, 3, 8, 8) + data(1, 2, 4, 4, name="flow") + pool("half", "data") + layer("Concat", "y", "half", "flow")
)


@pytest.mark.parametrize(
    ("text", "fixed", "inputs", "outputs"),
    [
        (SIDES, ["data"], {"data": [1, 3, 40, 56]}, {"edges": [1, 1, 40, 56]}),
        (CLASSIFIER, [], {"data": ["N", 3, "H", "W"]}, {"prob": ["N", 5]}),
        (CLASSIFIER.replace("stride: 2", "stride: 1"), [], {"data": ["N", 3, 12, 12]}, {"prob": ["N", 5]}),
        (data(2, 5) + relu("data"), [], {"data": ["N", "D1"]}, {"data_out": ["N", "D1"]}),
        (data(1, 3, 8, 8) + pool("a/b", "data"), [], {"data": list("NCHW")}, {"a/b": ["N", "C", "a/b_H", "a/b_W"]}),
        (TWO_INPUTS, ["flow"], None, {"y": [1, "y_C", 4, 4]}),
    ],
    ids=["fixed", "a range", "dense", "in place", "pooled", "two inputs"],
)
def test_axes_are_free_where_the_network_lets_them(path, text, fixed, inputs, outputs):
    export = export_onnx(built(text), path, fixed=fixed)
    assert export.outputs == outputs
    assert inputs in (None, export.inputs)
    assert [name.removesuffix("_out") for name in outputs] == list(
        open_engine(ModelSource(path), device="cpu").signature.outputs
    )


def test_inputs_that_must_grow_together(path):
    net, blobs = built(TWO_INPUTS), {"data": noise(2, 3, 30, 14), "flow": noise(2, 2, 15, 7)}
    export_onnx(net, path)
    assert_same(in_runtime(path, blobs), layer_by_layer(net, blobs))


@pytest.mark.parametrize(
    ("options", "numbers", "error"),
    [
        ({}, "fp32", 1e-5),
        ({"preprocess": True}, "fp32", 1e-5),
        ({"dtype": "fp16"}, "fp16", 2e-3),
        ({"precision": "fast", "preprocess": True}, "int8", 2e-2),
    ],
)
@pytest.mark.usefixtures("lenient")
def test_a_file_is_all_that_detection_needs(tmp_path, path, options, numbers, error):
    net, source = seeded(tmp_path, RESIDUAL)
    export_onnx(net, path, calibration=calibration(source), **options)
    detector, picture = Detector(path, device="cpu"), photo(150, 170)
    engine = detector.network.engine
    assert engine.numbers == numbers
    engine.memory_budget = int(120 * 120 * 4 * engine.locality.values_per_pixel)
    blob = ((picture[:, :, ::-1] - np.float32([104, 117, 123])) * 0.02).transpose(2, 0, 1)[None]
    expected = layer_by_layer(net, {"data": blob})["edges"][0, 0]
    assert np.abs(detector(picture) - expected).mean() < error
    if options.get("preprocess"):
        assert np.abs(in_runtime(path, {"data": picture[None]})["edges"] - expected).mean() < error


def test_preprocessing_ends_in_a_probability(path):
    text = 'model_info { input { name: "data" channels: GREY scale: 0.01 } output: "y" logits: true }'
    net, picture = built(text + data(1, 1, 8, 8) + conv("y", "data", 1)), np.full((1, 5, 6, 3), [200, 100, 0], np.uint8)
    export_onnx(net, path, preprocess=True)
    logits = layer_by_layer(net, {"data": np.full((1, 1, 5, 6), 1.185, np.float32)})["y"]
    assert_same(in_runtime(path, {"data": picture}), {"y": 1 / (1 + np.exp(-logits))})
    np.testing.assert_allclose(Detector(path, device="cpu")(picture[0]), 1 / (1 + np.exp(-logits[0, 0])), atol=1e-5)


@pytest.mark.usefixtures("lenient")
def test_int8_weights_cannot_saturate_a_processor_without_vnni(tmp_path, path):
    net, source = seeded(tmp_path, SIDES)
    assert "int8 differs by" in str(export_onnx(net, path, precision="fast", calibration=calibration(source)))
    constants = [onnx.numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer]
    weights = [each for each in constants if each.dtype == np.int8 and each.ndim == 4]
    assert len(weights) == 4
    # Such a processor adds two products of a weight and an activation of up to 255 in 16 bits.
    assert max(np.abs(each.astype(int)).max() for each in weights) * 255 * 2 < 2**15


def test_int8_spares_early_layers_before_it_gives_up(tmp_path, path, monkeypatch, caplog):
    net, source = seeded(tmp_path, RESIDUAL)
    counts, verdicts = [], iter([True, True, False, True, True])
    monkeypatch.setattr(Deviation, "tolerable", property(lambda self: next(verdicts, False)))
    for _ in range(2):
        export_onnx(net, path, precision="fast", calibration=calibration(source))
        constants = onnx.load(path).graph.initializer
        counts.append(sum(each.data_type == TensorProto.INT8 and len(each.dims) == 4 for each in constants))
    assert counts == [6, 4]
    assert export_onnx(net, path, precision="fast", calibration=calibration(source)).numbers == "fp32"
    assert "too much; writing fp32" in caplog.text


def test_fp16_is_refused_where_it_would_overflow(path):
    net = built(SIDES)
    net.steps[1].layer.blobs[0].detach().mul_(3e4)
    with pytest.raises(CaffeCompatError, match=r"Convolution a1.*fp16 cannot hold"):
        export_onnx(net, path, dtype="fp16")
    assert not path.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"opset": 9}, "from 13"), ({"dtype": "int4"}, "fp32 or fp16"), ({"precision": "fast"}, "sample inputs")],
)
def test_wrong_options(path, options, message):
    with pytest.raises(CaffeCompatError, match=message):
        export_onnx(built(SIDES), path, **options)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_other_layers_are_traced(path, own_layers, dtype):
    @register_layer("Share")
    class Share(torch.nn.Module):
        def forward(self, x):
            return x.relu() / (x.relu().sum(1, keepdim=True) + 1e-12)

    net = built(UNPOOLING + layer("Share", "share", "logit"))
    export_onnx(net, path, ["edges", "mask"] + ["share"] * (dtype == "fp32"), dtype=dtype)
    blobs = {"data": noise(2, 3, 99, 120)}
    found = in_runtime(path, blobs)
    expected = layer_by_layer(net, blobs, list(found))
    assert all(np.mean(np.abs(found[name] - expected[name]) < 0.01) > 0.98 for name in found)
    assert b"site-packages" not in path.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: x * 2 if x.is_meta or x.sum() > 0 else x, r"'Odd y' \(Odd\) cannot be exported"),
        (lambda self, x: x + torch.compiler.is_exporting(), "'y' differs by 1"),
    ],
)
def test_an_export_that_fails_leaves_the_old_file(path, own_layers, forward, message):
    register_layer("Odd")(type("Odd", (torch.nn.Module,), {"forward": forward}))
    path.write_text("old")
    with pytest.raises(CaffeCompatError, match=message):
        export_onnx(built(PICTURE + layer("TanH", "a", "data") + layer("Odd", "y", "a")), path)
    assert path.read_text() == "old"


@pytest.mark.slow
def test_stock_hed_matches_the_fork_in_onnx_runtime_and_opencv(shared, path):
    export_onnx(
        load(shared / "caffe/wild/s9xie+hed/examples/hed/deploy.prototxt", shared / "hed/hed_standin.caffemodel"), path
    )
    for case in sorted((shared / "hed/expected").glob("*.npz")):
        blob = hed_blob(read_image(case.with_suffix(".png")))
        expected = {name: values.reshape(1, 1, *blob.shape[2:]) for name, values in sorted(np.load(case).items())}
        assert_same(in_runtime(path, {"data": blob}), expected)
        assert_same(in_opencv(path, blob, expected), expected)


def write_foreign(path, element=TensorProto.FLOAT):
    ends = [[helper.make_tensor_value_info(name, element, ["n", 3, None, "w"])] for name in "xy"]
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "foreign", *ends)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8), path)


@pytest.mark.parametrize("element", [TensorProto.FLOAT, TensorProto.FLOAT16])
def test_another_tools_file(path, element):
    write_foreign(path, element)
    engine, blob = open_engine(ModelSource(path), device="cpu"), noise(2, 3, 4, 5)
    assert engine.signature.free_axes == {"x": (0, 2, 3)}
    assert_same(engine({"x": blob}), {"y": -blob}, 1e-3)


def test_faults_in_files_and_options(path):
    source = ModelSource(path)
    export_onnx(built(SIDES), path)
    for arguments, message in (((source, ["k1"]), "no output 'k1'"), ((replace(source, dialect="hed"),), "takes no")):
        with pytest.raises(CaffeCompatError, match=message):
            open_engine(*arguments)
    sound = path.read_bytes()
    for content, message in (
        (sound[:500], "not an ONNX"),
        (b"", "not an ONNX"),
        (sound.replace(b'"free_axes"', b'"free_axe!"'), "damaged"),
    ):
        path.write_bytes(content)
        with pytest.raises(CaffeCompatError, match=message):
            open_engine(source)


@pytest.fixture
def cuda(monkeypatch):
    """A stand-in for onnxruntime-gpu, which runs on the CPU and notes what it is asked."""
    state, real = (
        SimpleNamespace(starts=True, has_driver=True, has_every_node=True, providers=None, bound=[]),
        onnxruntime.InferenceSession,
    )

    class Session(real):
        def __init__(self, model, options, providers, **others):
            self.asked = providers[0] != "CPUExecutionProvider"
            if self.asked and len(providers) == 1 and not state.has_every_node:
                raise RuntimeError("fallback to the CPU is disabled")
            state.providers = providers
            super().__init__(model, providers=["CPUExecutionProvider"], **others)

        def get_providers(self):
            return ["CUDAExecutionProvider"] * (self.asked and state.starts) + ["CPUExecutionProvider"]

        def io_binding(self):
            binding = super().io_binding()
            bind = binding.bind_output
            binding.bind_output = lambda name, *device: state.bound.append(device) or bind(name)
            return binding

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr("caffe_compat.backends.onnx_engine.has_gpu_driver", lambda: state.has_driver)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    return state


@pytest.mark.parametrize("has_every_node", [True, False])
def test_the_cuda_provider_is_set_up_and_bound(path, cuda, caplog, has_every_node):
    write_foreign(path)
    cuda.has_every_node = has_every_node
    with caplog.at_level("INFO"):
        engine, blob = open_engine(ModelSource(path), device="cuda:1"), noise(1, 3, 2, 2)
    assert_same(engine({"x": blob}), {"y": -blob})
    assert cuda.providers[0][1] == {"device_id": 1, "cudnn_conv_algo_search": "HEURISTIC", "use_tf32": 0}
    assert cuda.bound == [("cuda", 1)]
    assert ("on the CPU" in caplog.text) != has_every_node


def test_without_a_driver_the_cuda_provider_is_not_started(path, cuda):
    write_foreign(path)
    cuda.has_driver = False
    assert open_engine(ModelSource(path)).device == "cpu"
    with pytest.raises(CaffeCompatError, match="no NVIDIA driver"):
        open_engine(ModelSource(path), device="cuda")


def test_no_average_counts_a_pad_that_only_the_far_end_has(path, tmp_path):
    """onnxruntime-gpu long dropped the far pads, also those that its own optimiser had fused in."""
    windows = [(kernel, stride, pad) for kernel in (2, 3, 5) for stride in (1, 2) for pad in range(kernel)]
    pools = (pool(f"y{n}", "data", k, s, f"pool: AVE pad: {p}") for n, (k, s, p) in enumerate(windows))
    export_onnx(built(data(1, 3, 9, 9) + "".join(pools)), path)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    averages = [node for node in onnx.load(tmp_path / "optimised.onnx").graph.node if node.op_type == "AveragePool"]
    assert len(averages) == len(windows)
    for settings in ({each.name: helper.get_attribute_value(each) for each in node.attribute} for node in averages):
        assert not settings["count_include_pad"] or settings["pads"][:2] == settings["pads"][2:]


def test_cuda_never_silently_becomes_the_cpu(path, cuda, monkeypatch):
    write_foreign(path)
    cuda.starts = False
    assert open_engine(ModelSource(path)).device == "cpu"
    with pytest.raises(CaffeCompatError, match="could not start its CUDA provider"):
        open_engine(ModelSource(path), device="cuda")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(CaffeCompatError, match="onnxruntime-gpu"):
        open_engine(ModelSource(path), device="cuda")


@pytest.mark.slow
def test_unpooling_finds_its_places_among_more_values_than_floats_can_count(tmp_path, peers_python):
    unpooled = layer("Upsample", "big", "small", "mask", settings="upsample_param { scale: 2 }")
    net = built(data(1, 64, 8, 8) + pool("small mask", "data") + unpooled)
    assert_same_in_every_runtime(net, tmp_path, peers_python, [{"data": noise(2, 64, 420, 420)}])


@pytest.mark.parametrize(("text", "warns"), [(UNPOOLING, True), (RESIDUAL, False)], ids=["unpooling", "residual"])
def test_an_export_that_unpools_says_what_openvino_needs(path, caplog, text, warns):
    export_onnx(built(text), path)
    assert ("INFERENCE_PRECISION_HINT to f32" in caplog.text) == warns
