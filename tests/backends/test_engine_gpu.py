from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from caffe_compat import CaffeCompatError, Detector
from caffe_compat.inference.engine import open_engine
from caffe_compat.inference.network import calibration
from caffe_compat.loading import build_net
from caffe_compat.models import ModelSource
from tests.networks import CLASSIFIER, RESIDUAL, SIDES, UNPOOLING, assert_same, layer_by_layer, noise, seeded

pytestmark = pytest.mark.gpu
MAPS = pytest.mark.parametrize("text", [SIDES, RESIDUAL], ids=["sides", "residual"])


@pytest.mark.parametrize("text", [SIDES, RESIDUAL, UNPOOLING, CLASSIFIER], ids=["sides", "residual", "mask", "fc"])
def test_exact_holds_before_and_after_recording(tmp_path, text):
    net, source = seeded(tmp_path, text)
    engine = open_engine(source)
    assert engine.device == "cuda:0"
    inputs = [{"data": noise(*net.inputs["data"], seed=seed)} for seed in range(6)]
    for blobs, found in zip(inputs, [engine(blobs) for blobs in inputs], strict=True):
        assert_same(found, layer_by_layer(net, blobs))
    assert text is UNPOOLING or len(engine.replayer.recordings) == 1


def test_hed_logits_are_free_of_tf32_and_the_process_keeps_its_settings():
    source = ModelSource.find("hed", random_weights=True)
    blobs, before = {"data": 60 * noise(1, 3, 97, 130)}, torch.backends.cudnn.allow_tf32
    expected = layer_by_layer(build_net(source)[0], blobs, ["conv5_3", "upscore-fuse"])
    engine = open_engine(source, list(expected), "cuda")
    for _ in range(4):
        assert_same(engine(blobs), expected, 2e-5)  # TF32 would be near 1e-3
    assert torch.backends.cudnn.allow_tf32 == before


@MAPS
@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_threads_with_mixed_sizes_and_batches(tmp_path, text, precision):
    net, source = seeded(tmp_path, text)
    engine = open_engine(source, None, "cuda", precision, calibration(source))
    assert engine.numbers == {"exact": "fp32", "fast": "fp16"}[precision]
    shapes = [(1, 3, 40, 56), (5, 3, 33, 21), (1, 3, 1, 1), (16, 3, 24, 24)] * 6
    inputs = [{"data": noise(*shape, seed=seed)} for seed, shape in enumerate(shapes)]
    with ThreadPoolExecutor(4) as pool:
        for blobs, found in zip(inputs, list(pool.map(engine, inputs)), strict=True):
            assert_same(found, layer_by_layer(net, blobs), 1e-4 if precision == "exact" else 3e-2)
    assert len(engine.replayer.recordings) == 4


def test_old_recordings_make_way(tmp_path, monkeypatch):
    monkeypatch.setattr("caffe_compat.backends.cuda_graphs._MOST_RECORDINGS", 2)
    net, source = seeded(tmp_path, RESIDUAL)
    engine = open_engine(source, device="cuda")
    for width in (20, 30, 40, 20):
        blobs = {"data": np.int8(noise(1, 3, 16, width) * 2)[..., ::-1]}
        for _ in range(4):
            assert_same(engine(blobs), layer_by_layer(net, {"data": np.float32(blobs["data"])}))
    assert len(engine.replayer.recordings) == 2


@MAPS
def test_tiles_equal_the_whole(tmp_path, text):
    net, source = seeded(tmp_path, text)
    engine, blobs = open_engine(source, device="cuda"), {"data": noise(1, 3, 301, 403)}
    engine.memory_budget = int(160 * 160 * 4 * engine.locality.values_per_pixel)
    assert_same(engine(blobs), layer_by_layer(net, blobs))


def test_masks_survive_half_precision(tmp_path):
    net, source = seeded(tmp_path, UNPOOLING)
    engine, blobs = open_engine(source, None, "cuda", "fast", calibration(source)), {"data": noise(1, 3, 200, 300)}
    assert np.abs(engine(blobs)["edges"] - layer_by_layer(net, blobs)["edges"]).mean() < 0.01


def test_a_stream_of_frames_matches_the_cpu(tmp_path):
    _, source = seeded(tmp_path, RESIDUAL)
    frames = list(np.random.default_rng(0).integers(0, 256, (40, 48, 64, 3), np.uint8))
    on_cpu = Detector(source, device="cpu")
    for frame, found in zip(frames, Detector(source, device="cuda").stream(frames), strict=True):
        np.testing.assert_allclose(found, on_cpu(frame), atol=1e-4)


def test_a_gpu_that_is_not_there_is_refused(tmp_path):
    with pytest.raises(CaffeCompatError, match="no device 'cuda:99'"):
        open_engine(seeded(tmp_path, RESIDUAL)[1], device="cuda:99")
