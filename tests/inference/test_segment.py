import json

import cv2
import numpy as np
import pytest
from PIL import Image

from caffe_compat import CaffeCompatError, Detector
from caffe_compat.inference.segmenter import Segmenter
from caffe_compat.media.video import Video

# The class is the strongest of blue, green and red.
STRONGEST = """
input: "data" input_shape { dim: [1, 3, 8, 8] }
layer { name: "score" type: "Power" bottom: "data" top: "score" }
"""
ARGMAX = 'layer { name: "best" type: "ArgMax" bottom: "score" top: "best" argmax_param { axis: 1 } }'
HALF = 'layer { name: "half" type: "Pooling" bottom: "score" top: "half" pooling_param { kernel_size: 2 stride: 2 } }'


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def picture(noise):
    return noise(0, 12, 16) // 4 * 4 + np.uint8([0, 1, 2])  # no ties


@pytest.mark.parametrize("ending", ["", ARGMAX])
def test_label_maps_from_scores_or_an_argmax(cli, prototxt, picture, save, tmp_path, ending):
    assert (
        cli("segment", save(tmp_path / "a.png", picture), "-o", "out", "--model", prototxt(STRONGEST + ending)).status
        == 0
    )
    assert np.array_equal(Image.open("out/a.png"), picture[..., ::-1].argmax(2))


def test_regions_under_the_models_smallest_are_cleared(prototxt):
    picture = np.full((10, 20, 3), (0, 0, 200), np.uint8)
    picture[1:3, 1:6] = picture[7, 1:10] = (0, 255, 0)
    picture[3:6, 1:4] = (255, 0, 0)  # it touches the ten green pixels, but is of another class
    expected = np.zeros((10, 20), int)
    expected[1:3, 1:6] = 1
    assert np.array_equal(Segmenter(prototxt("model_info { smallest_region: 0.048 }" + STRONGEST))(picture), expected)


def test_json_has_a_box_for_each_region_but_specks_and_the_background(cli, prototxt, save, tmp_path):
    picture = np.full((100, 120, 3), (0, 0, 200), np.uint8)
    picture[10:30, 5:45] = picture[60:70, 100:120] = picture[90, 2] = (0, 255, 0)
    picture[40:60, 50:70] = (255, 0, 0)
    (tmp_path / "names.txt").write_text("Background\ngreen\nred\n")
    options = "--model", prototxt(STRONGEST), "--classes", "names.txt", "--json"
    found = json.loads(cli("segment", save(tmp_path / "a.png", picture), "-o", "out", *options).out)
    assert [entry["file"] for entry in found] == [str(tmp_path / "a.png")]
    assert found[0]["predictions"] == [
        {"class": 1, "label": "green", "pixels": 800, "box": [5, 10, 45, 30]},
        {"class": 2, "label": "red", "pixels": 400, "box": [50, 40, 70, 60]},
        {"class": 1, "label": "green", "pixels": 200, "box": [100, 60, 120, 70]},
    ]


def test_coarse_scores_are_resized_before_they_are_compared(prototxt, picture):
    pooled = picture[..., ::-1].reshape(6, 2, 8, 2, 3).max((1, 3)).astype(np.float32)
    assert np.array_equal(Segmenter(prototxt(STRONGEST + HALF))(picture), cv2.resize(pooled, (16, 12)).argmax(2))


def test_one_probability_is_two_classes(green, picture):
    assert np.array_equal(Segmenter(green)(picture), picture[..., 1] > 127)


def test_colours_overlay_and_legend(cli, prototxt, picture, save, tmp_path):
    (tmp_path / "classes.txt").write_bytes("\ufeffblue sky\t#0000ff\r\n\r\n草, #00FF00\r\n$red$ #ff0000\r\n".encode())
    common = ["segment", save(tmp_path / "a.png", picture), "--model", prototxt(STRONGEST), "--classes", "classes.txt"]
    expected = 255 * np.eye(3)[picture.argmax(2)]
    assert cli(*common, "-o", "color.png", "--color", "--legend", "legend.png").status == 0
    assert np.array_equal(Image.open("color.png"), expected)
    assert {(0, 0, 255), (0, 255, 0), (255, 0, 0)} <= {color for _, color in Image.open("legend.png").getcolors(9999)}
    assert cli(*common, "-o", "over.png", "--overlay").status == 0
    np.testing.assert_allclose(Image.open("over.png"), (expected + picture) / 2, atol=0.5)
    assert "overwrite" in cli(*common, "-o", "out", "--legend", "a.png").err
    assert "results goes there" in cli(*common, "-o", "out", "--legend", "out/a.png").err
    (tmp_path / "classes.txt").write_text("one\ntwo\n")
    assert "2 classes are named, but there are 3" in cli(*common, "-o", "out").err


def test_video_comes_in_colour(cli, prototxt, frames):
    pytest.importorskip("av")
    assert cli("segment", frames, "-o", "out.mp4", "--model", prototxt(STRONGEST)).status == 0
    pictures = [frame.image for frame in Video("out.mp4")]
    assert len(pictures) == 4 and np.ptp(pictures[0], axis=2).mean() > 50


def test_the_motion_boundary_channel_comes_from_a_model_or_its_files(cli, passing, frames):
    model = passing("MOTION_BOUNDARY", 1, 'model: "flowmb"')
    assert cli("detect", frames, "-o", "maps", "--model", "flowmb", "--format", "npy").status == 0
    for name, options in (("own", []), ("files", ["--boundaries", "maps"])):
        assert cli("segment", frames, "-o", name, "--model", model, *options).status == 0
        for path in frames.iterdir():
            assert np.array_equal(Image.open(f"{name}/{path.name}"), np.load(f"maps/{path.stem}.npy") > 0.5)


@pytest.mark.parametrize(("channel", "places"), [(0, [22, 20, 22, 24]), (1, [20, 22, 24, 26]), (2, [22, 24, 26, 24])])
def test_three_edges_are_the_previous_this_and_the_next(cli, passing, green, frames, scene, channel, places):
    assert cli("detect", frames, "-o", "maps", "--model", green).status == 0
    for source in (green, "maps"):
        detector = Detector(passing("THREE_EDGES", 3), channel=channel, boundaries=source)
        for result, x in zip(detector.stream(frames), places, strict=True):
            np.testing.assert_allclose(result, scene(x)[..., 1] / 255, atol=1e-6)


def test_boundaries_for_a_model_without_that_input_are_refused(green):
    with pytest.raises(CaffeCompatError, match="0 inputs for boundary maps"):
        Segmenter(green, boundaries="flowmb")


def test_a_segnet_fork_model_runs_as_it_is(shared):
    folder = shared / "caffe/wild/manoj2312+deepLearning/Models"
    recorded = np.load(folder / "Inference/test_weights.expected.npz")
    picture = recorded["in/data"][0, ::-1].transpose(1, 2, 0).astype(np.uint8)
    model = folder / "manoj_basic_inference.prototxt", folder / "Inference/test_weights.caffemodel"
    np.testing.assert_allclose(Detector(*model, channel=1)(picture), recorded["out/prob"][0, 1], atol=1e-4)
    segmenter = Segmenter(*model)
    assert np.array_equal(segmenter(picture), recorded["out/prob"][0].argmax(0))
    assert segmenter(picture[:37, :51]).shape == (37, 51)
