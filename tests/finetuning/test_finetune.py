"""`finetune`, and `train` on the same folders. Small networks learn to outline red boxes and to pass over blue ones."""

import json
import os
import shlex
import shutil
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import caffe_compat
from caffe_compat.converters.weights.formats import read_weights
from caffe_compat.data.scenes import Scene
from caffe_compat.finetuning.examples import split

TRUNK = """
model_info { input { name: "data" channels: RGB mean: 128 scale: 0.02 } }
input: "data" input_shape { dim: [1, 3, 48, 64] }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
  convolution_param { num_output: 16 kernel_size: 5 pad: 2 weight_filler { type: "msra" } } }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }
layer { name: "score" type: "Convolution" bottom: "conv" top: "score"
  convolution_param { num_output: %d kernel_size: 3 pad: 1 stride: %d weight_filler { type: "xavier" }
    bias_filler { value: -2 } } }
"""
SIGMOID = 'layer { name: "map" type: "Sigmoid" bottom: "score" top: "map" }'
SOFTMAX = SIGMOID.replace("Sigmoid", "Softmax")
SMALL = "--model", "net.prototxt", "--weights", "start.caffemodel"
FOLDERS = "pictures", "masks", "-o", "mine.caffemodel"


def write_boxes(pictures, masks, count, seed, zoom=1):
    rng = np.random.default_rng(seed)
    for folder in (pictures, masks):
        Path(folder).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        picture, mask = np.full((48, 64, 3), 128, np.uint8), np.zeros((48, 64), np.uint8)
        for left, color in zip(rng.permutation([4, 36]), ((220, 90, 90), (90, 90, 220)), strict=True):
            top, (height, width) = rng.integers(4, 20), rng.integers(14, 24, 2)
            picture[top : top + height, left : left + width] = color
            mask[top : top + height, left : left + width] = 255 * (color[0] > 128)
        for folder, content in ((pictures, picture), (masks, mask)):
            Image.fromarray(content.repeat(zoom, 0).repeat(zoom, 1)).save(f"{folder}/{number}.png")


@pytest.fixture
def network(cli):
    def write(ending=SIGMOID, channels=1, stride=1):
        Path("net.prototxt").write_text(TRUNK % (channels, stride) + ending)
        assert cli("export", "--model", "net.prototxt", "--random-weights", "-o", "start.caffemodel").status == 0

    return write


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, network):
    monkeypatch.chdir(tmp_path)
    write_boxes("pictures", "masks", 10, seed=0)
    network()


def tune(**options):
    return caffe_compat.finetune("pictures", "masks", "mine.caffemodel", "net.prototxt", "start.caffemodel", **options)


def same_weights(first, second):
    first, second = read_weights(first).blobs, read_weights(second).blobs
    return first.keys() == second.keys() and all(
        all(map(np.array_equal, first[key], second[key], strict=True)) for key in first
    )


def outline_contrast(soft):
    """How much brighter the map of unseen/0.png is on the red box's outline than on the blue one's."""
    red, _, blue = np.asarray(Image.open("unseen/0.png")).transpose(2, 0, 1) > 200
    rims = (cv2.morphologyEx(np.uint8(box), cv2.MORPH_GRADIENT, np.ones((3, 3))) > 0 for box in (red, blue))
    return np.divide(*(soft[rim].mean() for rim in rims))


@pytest.mark.parametrize(
    ("ending", "channels", "stride", "options"),
    [(SIGMOID, 1, 1, []), ("", 1, 1, ["--sigmoid"]), (SOFTMAX, 2, 1, ["--channel", "1"]), (SIGMOID, 1, 2, [])],
    ids=["sigmoid", "logits", "softmax", "coarse"],
)
def test_it_learns_and_its_commands_work(cli, network, ending, channels, stride, options):
    network(ending, channels, stride)
    done = cli("finetune", *FOLDERS, *SMALL, "--iterations", 150, "--rate", 0.1, *options)
    assert done.status == 0 and "2 held-out pictures" in done.out and "no better" not in done.out
    detect, export = (shlex.split(line)[1:] for line in done.out.splitlines()[-2:])
    write_boxes("unseen", "unseen_masks", 1, seed=1)
    assert cli(*["unseen" if word == "pictures" else word for word in detect], "--format", "npy").status == 0
    assert outline_contrast(np.load("out/0.npy")) > 3
    assert cli(*export).status == 0 and Path("mine.onnx").is_file()
    assert Image.open("mine_examples.png").width > 4 * 360


def test_the_scores_are_those_of_evaluate_on_the_held_out_pictures(cli):
    result = tune(iterations=80, rate=0.1)
    Path("held").mkdir()
    for picture in result.held_out:
        shutil.copy(picture, "held")
    for weights, score in (("start.caffemodel", result.before), ("mine.caffemodel", result.after)):
        done = cli("evaluate", "held", "masks", "--skip-missing", "--json", *SMALL[:3], weights)
        assert json.loads(done.out)["ODS"] == pytest.approx(score, abs=2e-3)
    assert result.improved and result.iterations == 80


def test_held_out_labels_are_not_learned():
    first = tune(iterations=1, rate=1e-9).held_out

    def trained():
        seen = []

        @contextmanager
        def watch(solver):
            yield
            seen.append(solver.net.params[0].tensor.detach().numpy().copy())

        tune(iterations=12, overwrite=True, watch=watch)
        return seen[0]

    expected = trained()
    for picture in first:
        shutil.copy("masks/0.png", f"masks/{picture.name}")
    np.testing.assert_array_equal(trained(), expected)


def test_a_result_that_is_no_better_is_called_so(cli):
    done = cli("finetune", *FOLDERS, *SMALL, "--iterations", 3, "--rate", 1e-7)
    assert done.status == 0 and "no better" in done.out
    assert same_weights("mine.caffemodel", "start.caffemodel")


def test_it_keeps_to_its_minutes():
    tune(iterations=1)  # compiles the scorer
    began = time.monotonic()
    result = tune(minutes=0.05, overwrite=True)
    assert 2 < time.monotonic() - began < 5 and result.iterations > 1


def test_ctrl_c_keeps_the_best_so_far():
    @contextmanager
    def watch(solver):
        solver.journal.watcher = lambda record, loss: record.iteration == 99 and os.kill(os.getpid(), signal.SIGINT)
        yield

    result = tune(iterations=1000, rate=0.1, watch=watch)
    assert result.iterations == 100 and result.improved and not same_weights("mine.caffemodel", "start.caffemodel")


def test_large_pictures_are_reduced_and_the_command_says_so():
    for folder in ("pictures", "masks"):
        shutil.rmtree(folder)
    write_boxes("pictures", "masks", 2, seed=0, zoom=16)
    assert "--resolution 480" in tune(iterations=1).commands[0]


def test_the_default_is_edges_with_its_own_weights(cli):
    done = cli("finetune", *FOLDERS, "--iterations", 1, "--rate", 1e-9)
    assert done.status == 0 and same_weights("mine.caffemodel", caffe_compat.models.WEIGHTS / "edges.caffemodel")


@pytest.mark.slow
def test_heds_own_files(cli, shared):
    stock, standin = shared / "caffe/wild/s9xie+hed/examples/hed", shared / "hed/hed_standin.caffemodel"
    short = {"iterations": 40, "rate": 0.01}  # at the default rate, so few steps change a weight by 4% at most
    result = caffe_compat.finetune(*FOLDERS[:2], "mine.caffemodel", stock / "deploy.prototxt", standin, **short)
    assert result.after > result.before + 0.1
    solver = "-solver", stock / "solver.prototxt", "--set", f"net={stock}/train_val.prototxt", "--set", "iter_size=1"
    done = cli("train", *solver, "-weights", standin, "--data", *FOLDERS[:2], "-iterations", 1, "-o", "hed")
    assert done.status == 0, done.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["empty", "masks", "-o", "a.caffemodel"], "empty: this folder holds no pictures"),
        (["pictures", "empty", "-o", "a.caffemodel"], "empty: this folder holds no labels"),
        (["pictures", "fewer", "-o", "a.caffemodel"], "pictures/3.png; --skip-missing leaves them out"),
        (["pictures", "large", "-o", "a.caffemodel"], "large/0.png is 128x96, but pictures/0.png is 64x48"),
        (["pictures", "blank", "-o", "a.caffemodel", *SMALL], "mark no boundary"),
        (["pictures", "masks", "-o", "start.caffemodel"], "exists already"),
        (["pictures", "masks", "-o", "start.caffemodel", *SMALL, "--overwrite"], "would overwrite an input"),
        (["pictures", "masks", "-o", "a.onnx"], "weights are written as"),
        ([*FOLDERS, "--minutes", "0"], "minutes must be above 0"),
        ([*FOLDERS, "--model", "flowmb"], "flowmb looks at motion"),
        ([*FOLDERS, *SMALL, "--blob", "conv"], "has 16 channel(s)"),
        ([*FOLDERS, *SMALL, "--blob", "score"], "add --sigmoid"),
    ],
)
def test_faults_get_one_line_and_leave_no_file(cli, arguments, message):
    Path("empty").mkdir()
    shutil.copytree("masks", "fewer", ignore=shutil.ignore_patterns("3.png"))
    write_boxes("unused", "large", 10, seed=0, zoom=2)
    Path("blank").mkdir()
    for number in range(10):
        Image.new("L", (64, 48)).save(f"blank/{number}.png")
    files = set(Path().iterdir())
    done = cli("finetune", *arguments)
    assert done.status == 1 and done.err.splitlines()[-1].startswith("error: ") and message in done.err.splitlines()[-1]
    assert set(Path().iterdir()) == files


@pytest.mark.parametrize(("videos", "frames", "held_videos", "scored"), [(10, 3, 2, 6), (5, 40, 1, 12), (2, 10, 2, 4)])
def test_videos_are_held_out_whole_if_there_are_enough(videos, frames, held_videos, scored):
    scenes = [Scene(f"{video}/{n}", Path(f"{video}/{n}.png")) for video in range(videos) for n in range(frames)]
    learned, held = split(scenes)
    folders = {scene.image.parent for scene in held}
    assert (len(folders), len(held)) == (held_videos, scored) and not set(learned) & set(held)
    assert folders.isdisjoint(scene.image.parent for scene in learned) == (videos >= 5)


SHORT = "-iterations", 1, "-o", "run", "--workers", 0, "--precision", "exact"


def test_train_takes_the_folders_and_a_models_name(cli):
    write_boxes("more/images", "more/labels", 3, seed=1)
    small = "--set", "bsds.augment_param.crop_size=64", "--set", "bsds.scene_data_param.batch_size=2"
    data = "--data", "pictures", "masks", "--test-data", "more", "--set", "statistics_iter=1"
    done = cli("train", "-solver", "edges", "-weights", "edges", *data, *small, *SHORT)
    assert done.status == 0, done.err
    assert "edges.caffemodel" in done.err and "from scratch" not in done.err and "test net #0" in done.err


@pytest.mark.parametrize(
    "layers",
    [
        'layer { name: "in" type: "ImageLabelmapData" top: ["data", "label"] image_data_param { source: "x.lst" } }',
        """layer { name: "in" type: "SceneData" top: ["data", "label"] include { phase: TRAIN }
             scene_data_param { source: "$UNSET" split: "train" label: OBJECT_BOUNDARIES } }
           layer { name: "in" type: "SceneData" top: ["data", "label"] include { phase: TEST }
             scene_data_param { source: "$UNSET" split: "val" label: OBJECT_BOUNDARIES } }""",
    ],
    ids=["list layer", "splits"],
)
def test_train_moves_other_data_layers_to_the_folders_and_says_from_scratch(cli, layers):
    loss = 'layer { name: "loss" type: "SigmoidCrossEntropyLoss" bottom: ["score", "label"] top: "loss" }'
    trunk = "layer" + (TRUNK % (1, 1)).partition("layer")[2]
    Path("solver.prototxt").write_text(f"net_param {{ {layers} {trunk} {loss} }} base_lr: 1e-9 test_iter: 1")
    done = cli("train", "-solver", "solver.prototxt", "--data=pictures", "masks", *SHORT)
    assert done.status == 0 and "from scratch" in done.err
    assert ("a fifth is held out" in done.err) == ("split" in layers)
