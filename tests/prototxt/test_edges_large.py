"""The large edge model. Its trunk is downloaded, so most of these tests are slow."""

import json
import re

import numpy as np
import pytest

import caffe_compat
from caffe_compat.converters.weights.formats import read_weights
from caffe_compat.inference.engine import open_engine
from caffe_compat.models import WEIGHTS, ModelSource
from caffe_compat.prototxt.edges import label
from caffe_compat.prototxt.edges_large import recipe
from tests.converters.onnx.runtimes import assert_same_in_every_runtime
from tests.networks import noise

CARD = (WEIGHTS / "edges-large.md").read_text(encoding="utf-8")
# Six evenly spaced values of each blob for noise(1, 3, 160, 288), from the Sam2Model of Hugging Face's transformers.
RECORDED = {
    "stride2": [-0.16902, -0.12456, -0.05664, -0.34718, 0.02588, -0.15086],
    "stride4": [-0.14816, 0.03023, -0.23706, -0.08173, -0.21113, -0.5516],
    "stride16": [0.05909, -0.09094, -0.03592, -0.32329, 0.06083, 0.03635],
}


def test_check_downloads_nothing_and_says_what_is_lacking(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("CAFFE_COMPAT_CACHE", str(tmp_path))
    monkeypatch.delattr("caffe_compat.models.fetch")
    done = cli("check", "--model", "edges-large")
    assert done.status == 0, done.err
    assert "downloaded when" in done.out


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "onnxruntime", "torch"])
def test_the_trunk_is_sams(cli, tmp_path, backend):
    """The copy of the prototxt leaves out the doubling, and takes the weights as one file."""
    assert cli("export", "--model", "edges-large", "-o", tmp_path / "whole.caffemodel").status == 0
    text = ModelSource.find("edges-large").path.read_text().replace('bottom: "doubled"', 'bottom: "data"')
    (tmp_path / "trunk.prototxt").write_text(text.partition("# Head, stride 16")[0].replace('output: "edges"', ""))
    source = ModelSource.find(tmp_path / "trunk.prototxt", tmp_path / "whole.caffemodel", partial=True)
    for name, blob in open_engine(source, list(RECORDED), "cpu", backend=backend)(
        {"data": noise(1, 3, 160, 288)}
    ).items():
        np.testing.assert_allclose(blob.ravel()[:: blob.size // 5 - 1], RECORDED[name], atol=5e-5)


@pytest.mark.slow
def test_it_takes_any_size_and_finds_a_step_where_it_is():
    detector = caffe_compat.Detector("edges-large", device="cpu")
    for size in ((1, 1), (2, 37), (530, 33)):
        assert detector(np.zeros((*size, 3), np.uint8)).shape == size
    for side in (160, 167, 168):
        assert detector(np.full((side, side + 3, 3), 128, np.uint8)).max() < 0.1
    for column in (90, 101):
        picture = np.full((161, 200, 3), 40, np.uint8)
        picture[:, column:] = 210
        for row in (detector(picture)[80], detector(picture.swapaxes(0, 1))[:, 80]):
            assert np.flatnonzero(row > 0.5).mean() == pytest.approx(column - 0.5, abs=1)


@pytest.mark.slow
def test_its_export_runs_in_every_runtime(peers_python, tmp_path):
    cases = [{"data": noise(*shape)} for shape in ((1, 3, 37, 53), (2, 3, 530, 40))]
    assert_same_in_every_runtime(caffe_compat.load("edges-large"), tmp_path, peers_python, cases)


@pytest.mark.slow
def test_the_score_is_the_cards(cli, shared, tmp_path):
    for kind, pattern in (("images", "*.jpg"), ("groundTruth", "*.mat")):
        (folder := tmp_path / "data" / kind / "test").mkdir(parents=True)
        for path in sorted((shared / "data/BSDS500/data" / kind / "test").glob(pattern))[:40]:
            (folder / path.name).symlink_to(path)
    done = cli("evaluate", "--model", "edges-large", tmp_path, "--precision", "fast", "--json")
    (stated,) = re.findall(r"^\| The first 40 pictures by name \| ([\d.]+) ", CARD, re.MULTILINE)
    assert json.loads(done.out)["ODS"] == pytest.approx(float(stated), abs=0.001)


@pytest.mark.slow
def test_both_recipes_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("synthesize", "-o", "scenes", "-n", 1, "--width", 256, "--height", 240, "--jobs", 1)
    recipe.main(tmp_path / "scenes", tmp_path, split="", views=3, iterations=4)
    head, shipped = (read_weights(folder / "edges-large.caffemodel").blobs for folder in (tmp_path, WEIGHTS))
    assert {name: blobs[0].shape for name, blobs in head.items()} == {
        name: blobs[0].shape for name, blobs in shipped.items()
    }

    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/cup.jpg").write_bytes((WEIGHTS.parent / "caffe_compat/sample.jpg").read_bytes())
    monkeypatch.setattr(label, "DRAWINGS", 2)
    monkeypatch.setattr(label, "PAGES", 1)
    label.main(tmp_path / "scenes", tmp_path / "labelled", [tmp_path / "photos"], split="")
    assert len(list(tmp_path.glob("labelled/maps/*.png"))) == 5
    monkeypatch.setenv("LABELLED", "labelled")
    thin = ["--plugin", ModelSource.find("edges").path.with_name("thin_lines.py")]
    toy = ["-iterations", 2, "--workers", 0, "--precision", "exact", "--set", "labelled.scene_data_param.batch_size=2"]
    done = cli("train", "-solver", "edges/distil", "-weights", WEIGHTS / "edges.caffemodel", "-o", "thin", *thin, *toy)
    assert done.status == 0, done.err
