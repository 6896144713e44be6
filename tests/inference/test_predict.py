"""`predict` and `Predictor`, on networks whose results can be worked out by hand."""

import json
import pickle
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from scipy.special import expit, softmax

from caffe_compat import CaffeCompatError, Predictor
from caffe_compat.inference.label_files import read_label_file
from caffe_compat.inference.preprocessing import Preprocessing
from caffe_compat.media.video import Video
from caffe_compat.schema.messages import pb

INPUT = 'input: "data" input_shape { dim: [1, 3, 4, 4] }\n'
COLOURS = INPUT + 'layer { name: "p" type: "Pooling" bottom: "data" top: "p" pooling_param { global_pooling: true } }\n'
# One prior, the middle half of the picture. The classes' scores are blue, green and red.
DETECTOR = (
    COLOURS
    + """
layer { name: "scores" type: "Flatten" bottom: "p" top: "scores" }
layer { name: "offsets" type: "InnerProduct" bottom: "p" top: "offsets" blobs { data: [0,0,0,0,0,0,0,0,0,0,0,0] }
        inner_product_param { num_output: 4 bias_term: false } }
layer { name: "priors" type: "PriorBox" bottom: "p" bottom: "data" top: "priors" prior_box_param { min_size: 2 } }
layer { name: "out" type: "DetectionOutput" bottom: "offsets" bottom: "scores" bottom: "priors" top: "out"
        detection_output_param { num_classes: 3 confidence_threshold: 0.1 } }
"""
)
RGB = np.full((60, 100, 3), (3, 1, 2), np.uint8)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CAFFE_COMPAT_BACKEND", "torch")
    Path("colours.prototxt").write_text(COLOURS)
    Path("boxes.prototxt").write_text(DETECTOR)
    Path("in").mkdir()
    Image.fromarray(RGB).save("in/a2.png")
    Image.fromarray(RGB * 0).save("in/a10.png")


def scores(predictions):
    return [each["score"] for each in sorted(predictions, key=lambda each: each["class"])]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("", softmax([2, 1, 3])),
        ('layer { name: "s" type: "Softmax" bottom: "p" top: "s" }', softmax([2, 1, 3])),
        ('layer { name: "s" type: "Sigmoid" bottom: "p" top: "s" }', expit([2, 1, 3])),
        ("model_info { output: 'p' logits: true }", expit([2, 1, 3])),
        ('layer { name: "s" type: "Reduction" bottom: "p" top: "s" reduction_param { axis: 1 } }', expit([-6, 6])),
    ],
)
def test_scores_are_probabilities(ending, expected):
    Path("net.prototxt").write_text(COLOURS + ending)
    assert scores(Predictor("net.prototxt")(RGB)) == pytest.approx(expected, abs=1e-5)


def test_classes_as_json_and_as_a_table(cli):
    Path("names.txt").write_text("blue\ngreen\nred\n")
    line = ["predict", "in", "--model", "colours.prototxt", "--labels", "names.txt", "--top", "2"]
    first, second = json.loads(cli(*line, "--json").out)
    assert first == {
        "file": "in/a2.png",
        "predictions": [
            {"class": 2, "label": "red", "score": pytest.approx(0.665241)},
            {"class": 0, "label": "blue", "score": pytest.approx(0.244728)},
        ],
    }
    assert second["file"] == "in/a10.png"
    assert [row.split() for row in cli(*line, "--threshold", "0.5").out.splitlines()] == [
        ["file", "class", "label", "score"],
        ["in/a2.png", "2", "red", "0.6652"],
        ["in/a10.png", "(nothing)"],
    ]


@pytest.mark.parametrize("names", [["nothing", "green", "red"], ["green", "red"]])
def test_boxes_are_in_the_pictures_pixels(names):
    predictor = Predictor("boxes.prototxt", labels=names, preprocessing=Preprocessing(scale=[0.25]))
    assert predictor(RGB) == [{"class": 2, "label": "red", "score": 0.75, "box": [25, 15, 75, 45]}]
    assert pickle.loads(pickle.dumps(predictor))(RGB * 0) == []


def test_drawings_and_video(cli):
    line = ["--model", "boxes.prototxt", "--input-scale", "1/4", "--json"]
    assert cli("predict", "in", "-o", "out", *line).status == 0
    changed = (np.array(Image.open("out/a2.png")) != RGB).any(2)
    assert changed[45, 25:75].all() and changed[15:45, 75].all() and not changed[20:40, 30:70].any()
    assert not np.array(Image.open("out/a10.png")).any()
    cli("predict", "in", "-o", "out.mp4", *line)
    assert len(list(Video(Path("out.mp4")))) == 2
    entries = json.loads(cli("predict", "out.mp4", *line).out)
    assert [(each["file"], each["frame"]) for each in entries] == [("out.mp4", 0), ("out.mp4", 1)]


@pytest.mark.parametrize("drawn", [[], ["-o", "out"]])
def test_a_damaged_picture_costs_only_itself(cli, drawn):
    Path("in/a3.png").write_text("no picture")
    done = cli("predict", "in", "--model", "colours.prototxt", "--json", *drawn)
    assert (done.status, len(json.loads(done.out))) == (1, 2) and "a3.png" in done.err


@pytest.mark.parametrize("form", ["binaryproto", "chw", "hwc", "numbers"])
def test_mean_files(cli, form):
    mean = np.float32([1, 0, 3])[:, None, None] + np.zeros((3, 8, 8), np.float32)
    name = "mean.binaryproto" if form == "binaryproto" else "mean.npy"
    blob = pb.BlobProto(num=1, channels=3, height=8, width=8, data=mean.ravel().tolist())
    Path("mean.binaryproto").write_bytes(blob.SerializeToString())
    np.save("mean.npy", {"hwc": mean.transpose(1, 2, 0), "numbers": mean[:, 0, 0]}.get(form, mean))
    (entry,) = json.loads(cli("predict", "in/a2.png", "--model", "colours.prototxt", "--mean", name, "--json").out)
    assert scores(entry["predictions"]) == pytest.approx(softmax([1, 1, 0]), abs=1e-5)
    Path("copy.prototxt").write_text(INPUT + 'layer { name: "c" type: "Power" bottom: "data" top: "c" }')
    cli("detect", "in/a2.png", "--model", "copy.prototxt", "--channel", "0", "--mean", name, "-o", "blue.npy")
    assert np.unique(np.load("blue.npy")).tolist() == [1]


def test_a_mean_of_the_networks_size_counts_pixel_by_pixel():
    mean = np.random.default_rng(0).uniform(0, 3, (3, 4, 4))
    np.save("mean.npy", mean)
    predictor = Predictor("colours.prototxt", preprocessing=Preprocessing("mean.npy", [2]))
    assert scores(predictor(RGB)) == pytest.approx(softmax(2 * ([2, 1, 3] - mean.min((1, 2)))), abs=1e-5)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\ufeffcat\r\n\r\nsea lion, seal \r\n", ["cat", "sea lion, seal"]),
        ("n01440764 tench, Tinca tinca\nn01443537\tgoldfish", ["tench, Tinca tinca", "goldfish"]),
        ("1 person\n2: bicycle\n13,stop sign", {1: "person", 2: "bicycle", 13: "stop sign"}),
        ("0 to 2\n4 to 6", ["0 to 2", "4 to 6"]),
        ("0\n1\n2", ["0", "1", "2"]),
        ("[0-2]\n[4-6]", ["[0-2]", "[4-6]"]),
        ('["cat", "dog"]', ["cat", "dog"]),
        ("{0: 'cat, tabby',\n 1: \"dog's\"}", {0: "cat, tabby", 1: "dog's"}),
        (
            '# VOC\nitem { name: "a" label: 0 display_name: "bg}" }\nitem {\n label: 7 name: \'#b\' }',
            {0: "bg}", 7: "#b"},
        ),
    ],
)
def test_label_files(text, expected):
    Path("labels").write_bytes(text.encode())
    assert read_label_file("labels") == expected


def test_refusals_name_the_cause(cli):
    with pytest.raises(CaffeCompatError, match=r"2 classes are named, but colours\.prototxt has 3"):
        Predictor("colours.prototxt", labels=["a", "b"])
    with pytest.raises(CaffeCompatError, match="neither class scores nor"):
        Predictor("colours.prototxt", blob="data")
    for model in ("colours.prototxt", "boxes.prototxt"):
        assert "`predict`" in cli("detect", "in/a2.png", "-o", "out", "--model", model).err


def test_a_trained_detector_finds_a_qr_code(shared):
    folder, picture = shared / "caffe/wild/WeChatCV+opencv_3rdparty", np.full((400, 600), 255, np.uint8)
    code = cv2.QRCodeEncoder.create().encode("caffe")[2:-2, 2:-2]
    picture[100:268, 300:468] = cv2.resize(code, (168, 168), interpolation=cv2.INTER_NEAREST)
    files = folder / "detect.prototxt", folder / "detect.caffemodel"
    (found,) = Predictor(*files, preprocessing=Preprocessing(scale=[1 / 255]))(picture)
    assert found["box"] == pytest.approx([300, 100, 468, 268], abs=15)
