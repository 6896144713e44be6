import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image

from caffe_compat import CaffeCompatError, Detector
from caffe_compat.inference.batching import Batcher
from caffe_compat.inference.preprocessing import Preprocessing
from caffe_compat.schema.messages import pb
from caffe_compat.threads import in_threads

PLAIN = """
input: "data" input_shape { dim: [1, 3, 8, 8] }
layer { name: "copy" type: "Power" bottom: "data" top: "copy" }
"""
DATA_LAYER = """
layer {{ name: "data" type: "ImageData" top: "data" top: "label" image_data_param {{ source: "none" batch_size: 4 }}
  transform_param {{ {} }} }}
layer {{ name: "copy" type: "Power" bottom: "data" top: "copy" }}
"""


def test_paths_pil_images_and_arrays_give_one_result(green, noise, save, tmp_path):
    detector, picture = Detector(green), noise()
    for source in (picture, Image.fromarray(picture), save(tmp_path / "a.png", picture), str(tmp_path / "a.png")):
        result = detector(source)
        assert result.dtype == np.float32
        np.testing.assert_allclose(result, picture[..., 1] / 255, atol=1e-6)
    assert detector(noise(0, 1, 1)).shape == (1, 1)


@pytest.mark.parametrize(
    ("text", "options", "colour", "mean", "scale"),
    [
        (PLAIN, {}, 2, 0, 1),
        (PLAIN, {"dialect": "hed"}, 2, 104.00699, 1),
        (PLAIN, {"dialect": "hed", "preprocessing": Preprocessing(channels="rgb")}, 0, 122.67892, 1),
        (PLAIN, {"dialect": "hed", "preprocessing": Preprocessing(mean=[5], scale=[2, 3, 4])}, 2, 5, 2),
        (DATA_LAYER.format("mean_value: [7, 8, 9] scale: 0.5"), {"dialect": "hed"}, 2, 7, 0.5),
    ],
)
def test_preprocessing_of_the_first_channel(prototxt, noise, text, options, colour, mean, scale):
    result = Detector(prototxt(text), channel=0, **options)(noise())
    np.testing.assert_allclose(result, (noise()[..., colour] - float(mean)) * scale, atol=1e-4)


def test_a_mean_file_counts_by_its_average_and_must_be_there(prototxt, noise):
    model = prototxt(DATA_LAYER.format('mean_file: "mean.binaryproto"'))
    with pytest.raises(CaffeCompatError, match=r"mean\.binaryproto.*--mean"):
        Detector(model, channel=0)
    mean = pb.BlobProto(num=1, channels=3, height=1, width=2, data=[1, 3, 10, 30, 0, 0])
    model.with_name("mean.binaryproto").write_bytes(mean.SerializeToString())
    np.testing.assert_allclose(Detector(model, channel=1)(noise()), noise()[..., 1] - 20.0)


def test_scales_are_averaged_and_size_is_undone(green, noise):
    picture = noise(0, 12, 16)
    halved = cv2.resize(cv2.resize(picture, (8, 6), interpolation=cv2.INTER_AREA)[..., 1] / 255, (16, 12))
    np.testing.assert_allclose(
        Detector(green, scales=[0.5, 1])(picture), (halved + picture[..., 1] / 255) / 2, atol=1e-5
    )
    np.testing.assert_allclose(Detector(green, preprocessing=Preprocessing(size=(6, 8)))(picture), halved, atol=1e-5)


def test_nms_and_threshold_leave_one_line(green):
    ridge = np.tile(np.uint8(255 * np.exp(-(((np.arange(21) - 10) / 3) ** 2))), (15, 1))
    assert Detector(green, threshold=0.5)(ridge).sum(axis=1).tolist() == [5] * 15
    assert np.array_equal(Detector(green, nms=True, threshold=0.5)(ridge), ridge == 255)


def test_logits_get_their_sigmoid(prototxt, noise):
    loss = 'layer { name: "loss" type: "SigmoidCrossEntropyLoss" bottom: "copy" bottom: "data" top: "loss" }'
    options = {"channel": 1, "preprocessing": Preprocessing(mean=[128], scale=[0.1])}
    expected = 1 / (1 + np.exp((128.0 - noise()[..., 1]) / 10))
    np.testing.assert_allclose(Detector(prototxt(PLAIN), sigmoid=True, **options)(noise()), expected, atol=1e-6)
    np.testing.assert_allclose(Detector(prototxt(PLAIN + loss), **options)(noise()), expected, atol=1e-6)
    lacking = 'layer { name: "other" type: "OwnLoss" bottom: "copy" bottom: "data" top: "other" }'
    np.testing.assert_allclose(Detector(prototxt(PLAIN + loss + lacking), **options)(noise()), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("", "3 channel.*--channel"),
        ('layer { name: "f" type: "Flatten" bottom: "copy" top: "f" }', "no map"),
        ('layer { name: "p" type: "Pooling" bottom: "copy" top: "p" pooling_param { kernel_size: 5 } }', "line up"),
        (
            'input: "v" input_shape { dim: [1, 5] } layer { name: "w" type: "Power" bottom: "v" top: "w" }',
            "feed to 'v'",
        ),
    ],
)
def test_what_is_no_map_is_refused(prototxt, noise, layer, message):
    with pytest.raises(CaffeCompatError, match=message):
        Detector(prototxt(PLAIN + layer))(noise(0, 40, 40))


def test_one_detector_serves_several_threads(green, noise):
    detector, pictures = Detector(green), [noise(seed, 9 + seed % 3, 11) for seed in range(60)]
    with ThreadPoolExecutor(6) as pool:
        for picture, result in zip(pictures, pool.map(detector, pictures), strict=True):
            np.testing.assert_allclose(result, picture[..., 1] / 255, atol=1e-6)


def test_waiting_requests_of_one_size_share_a_run():
    runs, release = [], threading.Event()

    class Doubler:
        takes_turns = False
        signature = SimpleNamespace(inputs={"x": (1, 1)}, outputs={"y": (1, 1)}, free_axes={"x": (0, 1)})

        def batch_size(self, shape):
            return 4

        def __call__(self, blobs):
            release.wait()
            runs.append(blobs["x"].shape)
            if blobs["x"].shape[1] == 3:
                raise CaffeCompatError("too long")
            return {"y": 2 * blobs["x"]}

    batcher = Batcher(Doubler())
    samples = [np.full(size, index) for index, size in enumerate([5, 1, 2, 1, 3, 1, 2, 1, 3, 1])]
    with ThreadPoolExecutor(len(samples)) as pool:
        futures = [pool.submit(batcher, {"x": samples[0]})]
        while not batcher._running:
            time.sleep(0.001)
        futures += [pool.submit(batcher, {"x": sample}) for sample in samples[1:]]
        while sum(map(len, list(batcher._waiting.values()))) < 9:
            time.sleep(0.001)
        release.set()
    assert sorted(runs) == [(1, 1), (1, 5), (2, 2), (2, 3), (4, 1)]
    for sample, future in zip(samples, futures, strict=True):
        assert future.exception() if len(sample) == 3 else np.array_equal(future.result(), 2 * sample)


def test_large_items_wait_for_their_share_of_memory():
    drawn = []

    def slowly(item):
        time.sleep(0.002)
        return item

    results = in_threads(slowly, (drawn.append(item) or item for item in range(20)), workers=4, share=lambda item: 0.4)
    assert max(len(drawn) - result for result in results) <= 3


def test_a_stream_reads_only_a_little_ahead_and_copies_a_reused_buffer(green):
    drawn, buffer = [], np.zeros((4, 4, 3), np.uint8)

    def camera():
        for level in range(200):
            drawn.append(level)
            buffer[:] = level
            yield buffer

    for level, result in enumerate(Detector(green, device="cpu").stream(camera())):
        assert round(result[0, 0] * 255) == level and len(drawn) - level < 20
    assert level == 199


@pytest.mark.slow
@pytest.mark.parametrize("model", ["hed", "caffe/wild/s9xie+hed/examples/hed/deploy.prototxt"])
@pytest.mark.parametrize("blob", [None, *(f"sigmoid-dsn{side}" for side in range(1, 6))])
def test_hed_matches_its_fork(shared, cli, tmp_path, model, blob):
    options = ["--model", model if model == "hed" else shared / model, *(["--blob", blob] if blob else [])]
    weights, expected = shared / "hed/hed_standin.caffemodel", shared / "hed/expected"
    assert cli("detect", expected, "-o", tmp_path, "--format", "npy", "--weights", weights, *options).status == 0
    for name in ("landscape", "small", "tiny"):
        truth = np.load(expected / f"{name}.npz")[blob or "sigmoid-fuse"].squeeze()
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), truth, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_warm_start_imports_nothing_heavy(green, noise, save, tmp_path):
    arguments = [
        "detect",
        save(tmp_path / "a.png", noise()),
        "-o",
        tmp_path / "out",
        "--model",
        green,
        "--device",
        "cpu",
    ]
    for _ in range(2):
        command = [sys.executable, "-X", "importtime", "-m", "caffe_compat", *arguments]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "cv2" in imported and not imported & {"torch", "numba", "scipy", "av", "matplotlib", "rich.progress"}


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_results_for_a_folder_of_mixed_sizes(green, noise):
    pictures = [noise(seed, 30 + seed % 3, 40) for seed in range(100)]
    detector = Detector(green, device="cuda")
    assert detector.device.startswith("cuda")
    for picture, result in zip(pictures, detector.stream(pictures), strict=True):
        np.testing.assert_allclose(result, picture[..., 1] / 255, atol=1e-6)


def test_model_info_may_describe_other_stages_inputs_but_no_misspelt_one(prototxt, noise):
    other = 'layer { name: "f" type: "Input" top: "flow" include { stage: "s" } input_param { shape { dim: 1 } } }'
    info = 'model_info { input { name: "data" mean: 1 } input { name: "flow" role: FLOW } }'
    detector = Detector(prototxt(info + PLAIN + other), channel=1)
    assert not detector.needs_motion and np.array_equal(detector(noise()), noise()[..., 1] - 1.0)
    with pytest.raises(CaffeCompatError, match=r"'dta', which is no input\. Did you mean 'data'"):
        Detector(prototxt(info.replace("data", "dta") + PLAIN + other))
