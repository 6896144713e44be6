"""Choosing a back end, precision, tiles and devices."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.peers import photo
from caffe_compat import CaffeCompatError, Detector, register_layer
from caffe_compat.backends import devices
from caffe_compat.backends.native.suitability import machine_obstacle
from caffe_compat.backends.tiling import plan
from caffe_compat.backends.torch_engine import TorchEngine
from caffe_compat.calibration import Deviation
from caffe_compat.converters.onnx.export import export_onnx
from caffe_compat.converters.onnx.metadata import Metadata
from caffe_compat.inference.engine import open_engine
from caffe_compat.inference.network import calibration
from caffe_compat.layers.registry import LAYER_TYPES
from caffe_compat.lowering import analyse
from caffe_compat.media.images import read_image
from caffe_compat.models import ModelSource
from tests.networks import (
    CLASSIFIER,
    PICTURE,
    RESIDUAL,
    SIDES,
    UNPOOLING,
    assert_same,
    built,
    conv,
    data,
    deconv,
    layer,
    layer_by_layer,
    noise,
    pool,
    relu,
    seeded,
)

needs_kernels = pytest.mark.skipif(machine_obstacle() is not None, reason="needs Linux, x86-64 and AVX2")
BACKENDS = pytest.mark.parametrize("backend", [pytest.param("native", marks=needs_kernels), "onnxruntime", "torch"])
MAPS = pytest.mark.parametrize("text", [SIDES, RESIDUAL], ids=["sides", "residual"])


def limit_to(engine, pixels):
    """Gives the list to which the shape of each tile will be added."""
    engine.memory_budget = int(pixels * 4 * engine.locality.values_per_pixel) + 4
    seen, whole = [], engine.run_whole
    engine.run_whole = lambda blobs: seen.append(blobs["data"].shape) or whole(blobs)
    return seen


@BACKENDS
@MAPS
def test_any_size_from_several_threads_and_in_tiles(tmp_path, backend, text):
    net, source = seeded(tmp_path, text)
    engine = open_engine(source, device="cpu", backend=backend)
    assert engine.description == f"{backend}, fp32"
    seen = limit_to(engine, 120 * 120)
    shapes = [(1, 3, 1, 1), (2, 3, 33, 21), (1, 3, 201, 263), (5, 3, 70, 70), (1, 3, 3, 6001)]
    inputs = [{"data": noise(*shape)} for shape in shapes]
    with ThreadPoolExecutor(3) as callers:
        for blobs, found in zip(inputs, callers.map(engine, inputs), strict=True):
            assert_same(found, layer_by_layer(net, blobs), 1e-5)
    assert len(seen) > 12
    assert max(n * h * w for n, _, h, w in seen) <= 120 * 120


STEPS = st.tuples(st.sampled_from(["conv", "deconv", "pool"]), st.integers(1, 4), st.integers(1, 3), st.integers(0, 3))


@given(st.lists(STEPS, min_size=1, max_size=3), st.integers(150, 160))
def test_tiles_equal_the_whole_for_any_chain(steps, width):
    text = data(1, 1, 150, 150, name="data") + layer("AbsVal", "b0", "data")
    for index, (kind, kernel, stride, pad) in enumerate(steps):
        names = f"b{index + 1}", f"b{index}"
        text += {
            "conv": conv(*names, 1, kernel, pad, f"stride: {stride} dilation: {1 + pad % 2}"),
            "deconv": deconv(*names, 1, kernel, min(stride, 2), pad),
            "pool": pool(*names, kernel, min(stride, kernel), f"pool: AVE pad: {min(pad, kernel - 1)}"),
        }[kind]
    net = built(text)
    analysis = analyse(net, ["b1", f"b{len(steps)}"])
    engine = TorchEngine(analysis.graph, Metadata(analysis.signature, analysis.locality))
    limit_to(engine, 50 * 50)
    blobs = {"data": noise(1, 1, 157, width)}
    assert_same(engine(blobs), layer_by_layer(net, blobs, list(analysis.graph.outputs)), 1e-5)


def test_unpooling_is_tiled_but_its_mask_is_not(tmp_path):
    net, source = seeded(tmp_path, UNPOOLING)
    engine, blobs = open_engine(source, device="cpu", backend="torch"), {"data": noise(1, 3, 101, 123)}
    seen = limit_to(engine, 50 * 50)
    assert_same(engine(blobs), layer_by_layer(net, blobs), 1e-5)
    assert len(seen) > 4
    assert analyse(net, ["mask"]).locality is None


@pytest.mark.parametrize(
    "text",
    [
        layer("MVN", "y", "data"),
        layer("Softmax", "y", "data", settings="softmax_param { axis: 2 }"),
        layer("BatchNorm", "y", "data", settings="batch_norm_param { use_global_stats: false }"),
        layer("Pooling", "y", "data", settings="pooling_param { global_pooling: true }"),
    ],
)
def test_a_network_that_sees_the_whole_picture_is_not_tiled(text):
    assert analyse(built(PICTURE + text), ["y"]).locality is None


def test_the_work_of_tiling_grows_with_the_pixels():
    locality = analyse(built(SIDES), ["edges"]).locality
    for size in ((4000, 6000), (30000, 30001), (100, 200000)):
        rows, columns = ([piece.stop - piece.start for piece in each] for each in plan(locality, size, 10**6))
        assert max(rows) * max(columns) <= 10**6
        assert sum(rows) * sum(columns) < 1.1 * size[0] * size[1]


@BACKENDS
def test_fast_reports_its_error_and_does_not_depend_on_the_first_picture(tmp_path, backend, caplog, monkeypatch):
    monkeypatch.setenv("CAFFE_COMPAT_BACKEND", backend)
    # After a ReLU, `b` would skip zeros in fp32.
    wide = conv("a", "data", 64) + conv("b", "a", 64, 1) + relu("b") + conv("logit", "b", 1)
    source, picture = seeded(tmp_path, PICTURE + wide + layer("Sigmoid", "edges", "logit"))[1], photo(96, 128)
    with caplog.at_level(logging.INFO):
        first, second = (Detector(source, device="cpu", precision="fast") for _ in range(2))
    first(np.zeros((32, 32, 3), np.uint8))
    assert np.array_equal(first(picture), second(picture))
    assert len([each for each in caplog.messages if each.startswith("fast: ")]) == 2
    error = np.abs(first(picture) - Detector(source, device="cpu")(picture))
    assert error.mean() < 0.02
    assert error.any() == (first.network.engine.numbers != "fp32")
    assert first.network.engine.numbers == "int16" or backend != "native"


@pytest.mark.slow
@BACKENDS
@pytest.mark.parametrize("model", ["edges", "motion", "hed"])
def test_fast_is_within_two_percent_on_other_photos(shared, backend, model, monkeypatch):
    monkeypatch.setenv("CAFFE_COMPAT_BACKEND", backend)
    weights = shared / "hed/hed_standin.caffemodel" if model == "hed" else None
    exact, fast = (Detector(model, weights, device="cpu", precision=precision) for precision in ("exact", "fast"))
    for path in sorted((shared / "data/BSDS500/data/images/val").glob("*.jpg"))[::10]:
        frame = read_image(path)[:160, :200]
        frames = (frame, np.vstack([np.roll(frame[:60], 3, 1), frame[60:]]))[: 1 + (model == "motion")]
        assert np.linalg.norm(fast(*frames) - exact(*frames)) < 0.02 * np.linalg.norm(exact(*frames)), path.name


@pytest.mark.parametrize("backend", [pytest.param("native", marks=needs_kernels), "onnxruntime"])
def test_fast_gives_way_to_exact_when_it_is_too_far_off(tmp_path, backend, caplog, monkeypatch):
    monkeypatch.setattr(Deviation, "tolerable", False)
    net, source = seeded(tmp_path, RESIDUAL + "# not yet cached")
    engine, blobs = (
        open_engine(source, None, "cpu", "fast", calibration(source), backend),
        {"data": noise(1, 3, 20, 20)},
    )
    assert "too much; running in exact" in caplog.text
    assert_same(engine(blobs), layer_by_layer(net, blobs), 1e-5)


def test_deviation():
    truth = np.float32([3, 4, 0, 0])
    near = Deviation.between([truth + np.float32([0, 0, 0.02, 0])], [truth])
    assert (near.largest, near.mean, near.relative) == pytest.approx((0.02, 0.005, 0.004))
    assert near.tolerable
    assert not Deviation.between([truth, truth * 1.02], [truth, truth]).tolerable
    assert not Deviation.between([truth * np.nan], [truth]).tolerable


@needs_kernels
def test_fast_serves_a_detector_whose_near_ties_swap_its_rows(tmp_path):
    def head(name, outputs):
        order = layer("Permute", f"{name}_last", name, settings="permute_param { order: [0, 2, 3, 1] }")
        return conv(name, "b", outputs, 1) + order + layer("Flatten", f"{name}_flat", f"{name}_last")

    rules = "detection_output_param { num_classes: 2 keep_top_k: 900 nms_param { top_k: 900 } }"
    text = (
        PICTURE + conv("a", "data", 64, more="stride: 2") + relu("a") + conv("b", "a", 64, 1)
        + head("offsets", 4) + head("scores", 2)
        + layer("PriorBox", "priors", "b", "data", settings="prior_box_param { min_size: 2 }")
        + layer("DetectionOutput", "rows", "offsets_flat", "scores_flat", "priors", settings=rules)
    )  # fmt: skip
    net, source = seeded(tmp_path, text)
    engine, blobs = (
        open_engine(source, None, "cpu", "fast", calibration(source), "native"),
        {"data": noise(1, 3, 40, 56)},
    )
    assert engine.numbers == "int16"
    np.testing.assert_allclose(engine(blobs)["rows"][0, 0, 0], layer_by_layer(net, blobs)["rows"][0, 0, 0], atol=0.01)


def test_fast_samples_have_a_size_that_the_network_takes(tmp_path):
    source = seeded(tmp_path, CLASSIFIER)[1]
    engine = open_engine(source, None, "cpu", "fast", calibration(source), "torch")
    assert engine({"data": noise(1, 3, 12, 12)})["prob"].shape == (1, 5)


@pytest.mark.parametrize(
    ("text", "missing", "expected"),
    [
        pytest.param(SIDES, None, "native", marks=needs_kernels),
        pytest.param(SIDES + layer("TanH", "y", "edges"), None, "native", marks=needs_kernels),
        pytest.param(PICTURE + layer("MVN", "y", "data"), None, "native", marks=needs_kernels),
        (SIDES + "# on another processor", "kernels", "onnxruntime"),
        (PICTURE + layer("MVN", "y", "data") + "# on another processor", "kernels", "torch"),
        (SIDES + "# with neither", "both", "torch"),
    ],
    ids=["3x3", "tanh", "a rare layer", "no kernels", "a rare layer and no kernels", "no runtime either"],
)
def test_the_choice_of_back_end(tmp_path, monkeypatch, text, missing, expected):
    monkeypatch.delenv("CAFFE_COMPAT_BACKEND", raising=False)
    if missing == "both":
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    if missing:
        monkeypatch.setattr("platform.machine", lambda: "aarch64")
    net, source = seeded(tmp_path, text)
    for _ in ("cold", "warm"):
        engine, blobs = open_engine(source, device="cpu"), {"data": noise(1, 3, 9, 9)}
        assert engine.backend == expected
        assert_same(engine(blobs), layer_by_layer(net, blobs))


def test_a_users_layer_runs_on_torch_and_is_never_stale(tmp_path, monkeypatch):
    monkeypatch.setattr("caffe_compat.layers.registry.LAYER_TYPES", dict(LAYER_TYPES))
    blobs = {"data": noise(1, 3, 4, 4)}
    for factor in (2, 3):

        @register_layer("Times", replace=True)
        class Times(torch.nn.Module):
            def forward(self, x, factor=factor):
                return x.view(-1).mul(factor).view(x.shape)

        source = seeded(tmp_path, PICTURE + layer("Times", "y", "data"))[1]
        assert_same(open_engine(source, device="cpu")(blobs), {"y": blobs["data"] * factor})


@BACKENDS
def test_wrong_inputs_are_refused(tmp_path, backend):
    engine = open_engine(seeded(tmp_path, CLASSIFIER)[1], device="cpu", backend=backend)
    for blobs, message in (
        ({"picture": noise(1, 3, 12, 12)}, "the inputs are 'data', not 'picture'"),
        ({"data": noise(1, 4, 12, 12)}, r"must be \(any, 3, any, any\)"),
        ({"data": noise(0, 3, 12, 12)}, "must be"),
        ({"data": noise(1, 3, 30, 30)}, "fc"),
    ):
        with pytest.raises(CaffeCompatError, match=message):
            engine(blobs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "cpu, cuda or cuda:N"),
        ({"device": "cuda:63"}, "no device 'cuda:63'"),
        ({"device": "cuda", "backend": "native"}, "CPU only"),
        ({"precision": "half"}, "exact or fast"),
        ({"precision": "fast"}, "needs a calibration"),
        ({"backend": "caffe"}, "one of native"),
        ({"outputs": ["edge"]}, "Did you mean 'edges'"),
    ],
)
def test_wrong_options_are_refused(tmp_path, options, message):
    with pytest.raises(CaffeCompatError, match=message):
        open_engine(seeded(tmp_path, UNPOOLING + relu("edges"))[1], **options)


def test_the_native_back_end_is_refused_on_another_processor(tmp_path, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    with pytest.raises(CaffeCompatError, match=r"native back end cannot run .* x86-64"):
        open_engine(seeded(tmp_path, SIDES + "# refused")[1], device="cpu", backend="native")


@pytest.mark.parametrize("backend", [pytest.param("native", marks=needs_kernels), "onnxruntime", "torch", "file"])
@pytest.mark.parametrize("method", ["AVE", "MAX"])
def test_a_blob_smaller_than_a_window_is_an_error_and_no_crash(tmp_path, backend, method):
    text = data(1, 16, 14, 14) + conv("a", "data", 16, 1) + pool("y", "a", 7, 1, f"pool: {method}")
    net, source = seeded(tmp_path, text)
    if backend == "file":
        export_onnx(net, tmp_path / "net.onnx")
        source, backend = ModelSource(tmp_path / "net.onnx"), None
    for _ in ("cold", "warm"):
        engine = open_engine(source, device="cpu", backend=backend)
        assert engine({"data": noise(1, 16, 9, 7)})["y"].shape == (1, 16, 3, 1)
        for size in ((6, 6), (20, 6), (1, 30)):
            with pytest.raises(CaffeCompatError, match=r"does not fit|too small"):
                engine({"data": noise(1, 16, *size)})


@pytest.mark.parametrize(
    ("capability", "architectures", "usable"),
    [
        ((6, 1), ["sm_75", "sm_90", "compute_120"], False),
        ((7, 0), ["sm_75", "sm_80"], False),
        ((8, 9), ["sm_75", "sm_86", "sm_90a"], True),
        ((12, 0), ["sm_80", "sm_90"], False),
        ((12, 0), ["sm_80", "compute_90"], True),
        ((11, 0), ["gfx1100"], True),
    ],
)
def test_a_gpu_that_torch_has_no_kernels_for_is_not_chosen(monkeypatch, caplog, capability, architectures, usable):
    monkeypatch.setattr(devices, "_gpu_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Old Card")
    assert devices.torch_device(None) == ("cuda:0" if usable else "cpu")
    assert ("Using the CPU" in caplog.text and "Old Card" in caplog.text) != usable
    if not usable:
        with pytest.raises(CaffeCompatError, match="no kernels for the Old Card"):
            devices.torch_device("cuda")


def test_torchrun_shares_gpus_and_cores(monkeypatch):
    monkeypatch.setattr(devices, "_why_no_kernels", lambda index: None)
    monkeypatch.setattr(devices, "_gpu_count", lambda: 2)
    monkeypatch.setattr(devices, "core_count", lambda: 16)
    monkeypatch.delenv("CAFFE_COMPAT_THREADS", raising=False)
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert [devices.torch_device(asked) for asked in (None, "cuda", "CUDA:0")] == ["cuda:1", "cuda:1", "cuda:0"]
    assert devices.thread_count() == 4


@pytest.mark.slow
@BACKENDS
def test_all_six_outputs_of_stock_hed_match_the_fork(shared, backend):
    prototxt = shared / "caffe/wild/s9xie+hed/examples/hed/deploy.prototxt"
    source = ModelSource.find(prototxt, shared / "hed/hed_standin.caffemodel")
    engines = {}
    for path in sorted((shared / "hed/expected").glob("*.npz")):
        expected, picture = dict(np.load(path)), read_image(path.with_suffix(".png"))
        blob = (picture[:, :, ::-1] - np.float32([104.00699, 116.66877, 122.67892])).transpose(2, 0, 1)[None]
        # Alone, the fused output takes another route.
        for names in (tuple(sorted(expected)), ("sigmoid-fuse",)):
            engines[names] = engines.get(names) or open_engine(source, names, "cpu", backend=backend)
            assert_same(
                engines[names]({"data": blob}), {name: expected[name].reshape(1, 1, *blob.shape[2:]) for name in names}
            )
    assert engines
