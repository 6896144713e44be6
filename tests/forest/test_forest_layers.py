import json

import cv2
import numpy as np
import pytest
import torch

import caffe_compat
from caffe_compat import CaffeCompatError
from caffe_compat.evaluation import score_boundaries, truth_from_mask
from caffe_compat.models import PROTOTXT

NET = """
layer {{ name: "in" type: "Input" top: ["image", "channels", "label"] input_param {{
  shape {{ dim: [1, 3, 64, 64] }} shape {{ dim: [1, 2, {side}, {side}] }} shape {{ dim: [1, 1, 64, 64] }} }} }}
layer {{ name: "forest" type: "StructuredForest" bottom: ["image", "channels", "label"] top: "out"
  structured_forest_param {{ {settings} }} }}
"""
SMALL = "trees: 2 leaves: 256 patches: 4000 features_per_node: 64"


@pytest.fixture
def build(tmp_path):
    def load(settings=SMALL, side=32):
        (tmp_path / "net.prototxt").write_text(NET.format(settings=settings, side=side))
        return caffe_compat.load(tmp_path / "net.prototxt")

    return load


def scene(seed):
    """A disc in each of two channels. Only the first one's outline is a boundary."""
    rng = np.random.default_rng(seed)
    discs = np.zeros((2, 64, 64), np.float32)
    for disc in discs:
        cv2.circle(disc, rng.integers(20, 44, 2).tolist(), int(rng.integers(10, 18)), 1, -1)
    channels = discs.reshape(2, 32, 2, 32, 2).mean(axis=(2, 4))
    blobs = np.zeros((3, 64, 64)), channels, truth_from_mask(discs[0]).annotators
    return tuple(torch.tensor(blob, dtype=torch.float32)[None] for blob in blobs)


def run(net, blobs):
    return net(dict(zip(("image", "channels", "label"), blobs, strict=True)))["out"]


@pytest.mark.parametrize("leaves", [16, 256])
def test_a_forest_learns_which_channel_marks_boundaries(build, leaves):
    net = build(SMALL.replace("256", str(leaves)))
    unseen = [scene(seed) for seed in range(100, 105)]
    assert not run(net, unseen[0]).any()
    net.layers[-1].grow(map(scene, range(30)), seed=0)
    maps = [run(net, blobs)[0, 0].numpy() for blobs in unseen]
    assert score_boundaries(maps, [blobs[2][0].numpy() for blobs in unseen], max_dist=0.025).ods > 0.9
    first, second = net.layers[-1].blobs[2]
    assert first > 3 * second


def test_the_seed_decides_the_forest(build):
    forests = [build().layers[-1] for _ in range(3)]
    for forest, seed in zip(forests, (1, 1, 2), strict=True):
        forest.grow(map(scene, range(3)), seed)
    assert all(map(torch.equal, forests[0].blobs, forests[1].blobs, strict=True))
    assert not torch.equal(forests[0].blobs[0], forests[2].blobs[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": "trees: 0"}, "trees must be from 1"),
        ({"settings": "trees: 2 trees_per_patch: 3"}, "trees_per_patch must be from 1 to 2"),
        ({"settings": "leaves: 4000000000"}, "leaves must be"),
        ({"settings": "positive_share: nan"}, "positive_share must be"),
        ({"side": 64}, "channels must have the shape 1x2x32x32, not 1x2x64x64"),
    ],
)
def test_bad_settings_name_the_layer(build, options, message):
    with pytest.raises(CaffeCompatError, match=f"'forest'.*{message}"):
        build(**options)


def test_data_that_teaches_nothing_is_refused(build):
    forest, (image, channels, label) = build().layers[-1], scene(0)
    for batches, message in (
        ([], "no picture"),
        ([(image, channels, 0 * label)], "nothing to learn"),
        ([(image, 255 * channels, label)], "between 0 and 1"),
    ):
        with pytest.raises(CaffeCompatError, match=message):
            forest.grow(batches, 0)


@pytest.mark.parametrize(
    ("kind", "size"), [("edges", (1, 1)), ("edges", (3, 50)), ("motion", (1, 1)), ("motion", (5, 2))]
)
def test_tiny_pictures_keep_their_size(kind, size):
    net = caffe_compat.load(f"forest/{kind}")
    blobs = {name: torch.rand(2, shape[1], *size) for name, shape in net.inputs.items()}
    assert net(blobs)["boundaries"].shape == (2, 1, *size)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["edges", "motion"])
def test_the_recipes_grow_forests_that_detect_and_evaluate_run(kind, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, seed in (("seen", 1), ("unseen", 2)):
        cli(
            "synthesize",
            "-o",
            name,
            "-n",
            12,
            "--width",
            192,
            "--height",
            160,
            "--previous",
            "--seed",
            seed,
            "--jobs",
            1,
        )
    text = (PROTOTXT / f"forest/{kind}_train.prototxt").read_text()
    for variable in ('"$BSDS" split: "train+val"', '"$DAVIS" split: "train"', '"$SCENES"'):
        text = text.replace(variable, '"seen"')
    (tmp_path / "train.prototxt").write_text(text)
    changes = ('net: "train.prototxt" max_iter: 12', "forest.structured_forest_param.patches=8000")
    done = cli(
        "train", "-solver", f"forest/{kind}", "--set", changes[0], "--set", changes[1], "--workers", 0, "-o", "grown"
    )
    assert done.status == 0, done.err

    model = ("--model", f"forest/{kind}", "--weights", "grown.caffemodel")
    assert json.loads(cli("evaluate", *model, "unseen", "--json").out)["ODS"] > 0.25
    assert cli("detect", "unseen/image", "-o", "maps", *model).status == 0
    assert [cv2.imread(str(path), 0).shape for path in (tmp_path / "maps").iterdir()] == [(160, 192)] * 12
    refused = cli("export", *model, "-o", "forest.onnx")
    assert refused.status == 1 and refused.err.count("\n") == 1
