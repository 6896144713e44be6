"""The included edge model: where its lines lie, what it leaves blank, and what its card says."""

import json
import re
import runpy

import numpy as np
import pytest
import torch

import caffe_compat
from caffe_compat.converters.weights.formats import read_weights
from caffe_compat.evaluation.suppression import suppress
from caffe_compat.layers.registry import LAYER_TYPES
from caffe_compat.models import PROTOTXT, WEIGHTS
from caffe_compat.prototxt.edges import trunk

CARD = (WEIGHTS / "edges.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def detector():
    return caffe_compat.Detector("edges", device="cpu")


@pytest.mark.parametrize("extra", range(32))
def test_a_blank_picture_gets_no_frame_or_grid(detector, extra):
    """Each of the five strides can leave a remainder at the border, so there are 32 cases."""
    for grey in (0, 128, 255):
        edges = detector(np.full((128 + extra, 191 - extra, 3), grey, np.uint8))
        assert max(np.median(edges, axis).max() for axis in (0, 1)) < 0.1
        assert edges.max() < 0.5
        assert np.ptp(edges[48:-48, 48:-48]) < 0.01


@pytest.mark.parametrize("column", [90, 91, 101])
def test_a_step_is_found_where_it_is(detector, column):
    picture = np.full((161, 200, 3), 40, np.uint8)
    picture[:, column:] = 210
    for row in (detector(picture)[80], detector(picture.swapaxes(0, 1))[:, 80]):
        assert row.max() > 0.8
        assert np.flatnonzero(row > 0.5).mean() == pytest.approx(column - 0.5, abs=1)


def test_lines_are_at_most_three_pixels_wide(detector, shared):
    maps = map(detector, sorted(shared.glob("data/BSDS500/data/images/test/*.jpg"))[::20])
    assert np.median([each.sum() / suppress(each).sum() for each in maps]) <= 3


@pytest.mark.parametrize("slope", [0, 0.5, 1])
def test_the_thin_label_keeps_a_lines_place_and_rank(slope, monkeypatch):
    monkeypatch.setattr("caffe_compat.layers.registry.LAYER_TYPES", dict(LAYER_TYPES))
    thin_lines = runpy.run_path(PROTOTXT / "edges/thin_lines.py")["ThinLines"]()
    rows, columns = np.mgrid[-20:21, -30:31]
    line = np.exp(-np.square((columns - slope * rows) / np.hypot(1, slope) / 2) / 2)  # five pixels wide
    soft = torch.tensor(np.array([0.1 * line, 0.4 * line])[:, None] + 1e-3, dtype=torch.float32)
    faint, strong = thin_lines(soft.logit(), soft)[:, 0, 20].numpy()
    assert faint.argmax() == strong.argmax() == 30
    assert faint.max() < strong.max()
    assert not thin_lines(soft.logit(), 0 * soft).any()
    assert max(row.sum() / row.max() for row in (faint, strong)) < 2.5 * np.hypot(1, slope)


@pytest.mark.slow
def test_the_score_is_the_cards(cli, shared):
    scores = json.loads(cli("evaluate", "--model", "edges", shared / "data/BSDS500", "--json").out)
    (stated,) = re.findall(r"^\| `edges` \| ([\d.]+) ", CARD, re.MULTILINE)
    assert scores["ODS"] == pytest.approx(float(stated), abs=0.001)
    assert scores["ODS"] > 0.790  # HED's published score


@pytest.mark.slow
def test_its_solver_trains_the_included_weights_further(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BSDS", "scenes")
    cli("synthesize", "-o", "scenes", "-n", 2, "--width", 96, "--height", 96, "--jobs", 1)
    changes = ("bsds.scene_data_param.split=", "bsds.scene_data_param.batch_size=2", "bsds.augment_param.crop_size=64")
    toy = ["-iterations", 3, "--workers", 0, "--precision", "exact"]
    toy += [part for change in changes for part in ("--set", change)]
    done = cli("train", "-solver", "edges", "-weights", WEIGHTS / "edges.caffemodel", "-o", "tuned", *toy)
    assert done.status == 0, done.err
    before, after = (read_weights(path).blobs["up2"][0] for path in (WEIGHTS / "edges.caffemodel", "tuned.caffemodel"))
    assert 0 < np.abs(after - before).max() < 0.02


@pytest.mark.slow
def test_the_refitted_trunk_is_nearer_to_imagenets_on_other_pictures(shared, tmp_path):
    photos = shared / "data/BSDS500/data/images"
    trunk.main(photos / "train", tmp_path / "trunk.caffemodel")
    imagenet = trunk.imagenet_weights(tmp_path)
    pictures = trunk.picture_batch(sorted(photos.glob("val/*.jpg"))[:4])

    def features(weights, activation):
        with torch.no_grad():
            (found,) = trunk.trunk_net(weights, activation)(pictures).values()
        return found

    wanted, refitted = features(imagenet, "ReLU6"), read_weights(tmp_path / "trunk.caffemodel")
    plain, fitted = ((features(each, "ReLU") - wanted).norm() for each in (imagenet, refitted))
    assert fitted < 0.75 * plain
    assert min(blobs[1].min() for name, blobs in refitted.blobs.items() if name.endswith("bn1")) >= 1e-4
