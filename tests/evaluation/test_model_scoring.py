import json
from pathlib import Path

import numpy as np
import pytest

from caffe_compat import CaffeCompatError
from caffe_compat.evaluation.methods import named_models
from caffe_compat.media.flow_files import write_flow

INPUT = """
model_info {{ input {{ name: "data" channels: {channels} scale: 0.003921568 }} }}
layer {{ name: "data" type: "Input" top: "data" input_param {{ shape {{ dim: 1 dim: {count} dim: 32 dim: 32 }} }} }}
layer {{ name: "out" type: "ReLU" bottom: "data" top: "out" }}
"""


@pytest.fixture
def scores(cli, tmp_path, monkeypatch):
    """Besides running the command, this offers two models that pass their picture through."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "grey.prototxt").write_text(INPUT.format(channels="GREY", count=1))
    (tmp_path / "colors.prototxt").write_text(INPUT.format(channels="BGR", count=3))

    def run(*arguments):
        done = cli("evaluate", *arguments, "--json")
        assert done.status == 0, done.err
        return json.loads(done.out)

    return run


def test_a_picture_model_is_scored_on_the_test_split_like_its_saved_maps(save, disc, scores):
    _, outline, soft = disc
    for split, picture in (("test", soft), ("val", np.roll(soft, 20))):
        save(f"bsds/images/{split}/a.png", picture), save(f"bsds/groundTruth/{split}/a.png", outline)
    expected = scores("bsds/images/test", "bsds/groundTruth/test")
    assert scores("--model", "grey.prototxt", "bsds") == pytest.approx(expected, abs=0.01)
    assert scores("--model", "grey.prototxt", "bsds/images/test", "bsds/groundTruth/test") == pytest.approx(
        expected, abs=0.01
    )
    assert scores("--model", "grey.prototxt", "bsds", "--split", "val")["ODS"] < 0.3


def test_a_model_with_several_channels_is_scored_on_labels(save, scores):
    true = np.kron(np.array([[0, 1], [2, 11]], np.uint8), np.ones((20, 20), np.uint8))
    predicted = np.where(true == 2, 1, true % 11)
    save("camvid/test/a_1.png", 255 * np.eye(3, dtype=np.uint8)[predicted]), save("camvid/testannot/a_1.png", true)
    summary = scores("--model", "colors.prototxt", "camvid")
    assert [summary["class_IoU"][name] for name in ("Sky", "Building", "Pole", "Road")] == [1, 0.5, 0, None]
    assert "ODS" in scores("--model", "colors.prototxt", "camvid", "--channel", 0)


def test_a_motion_model_gets_the_flow_that_is_asked_for(save, disc, scores, cli, tmp_path):
    flow = np.dstack([disc[0] / 255 * 3, 0 * disc[0]])
    for frame in ("frame_0001", "frame_0002"):
        save(f"sintel/clean/cave/{frame}.png", 0 * disc[0])
    write_flow(tmp_path / "sintel/flow/cave/frame_0001.flo", flow)
    write_flow(tmp_path / "given/clean/cave/frame_0001.flo", flow)
    exact = scores("--model", "flowmb", "sintel", "--flow", "true")
    assert exact["ODS"] > 0.9 and exact["images"] == 1
    assert scores("--model", "flowmb", "sintel", "--flow", "given") == exact
    assert scores("--model", "flowmb", "sintel")["ODS"] == 0
    assert "has object boundaries" in cli("evaluate", "--model", "flowmb", "sintel", "--target", "objects").err


def test_several_models_share_a_table_and_a_plot(save, disc, scores, cli, tmp_path):
    save("pictures/a.png", disc[2]), save("truth/a.png", disc[1])
    (tmp_path / "scenes.txt").write_text("pictures/a.png truth/a.png")
    for name, scale in (("bright", "0.003921568"), ("dark", "0")):
        (tmp_path / name).mkdir()
        text = INPUT.format(channels="GREY", count=1).replace("0.003921568", scale)
        (tmp_path / name / "deploy.prototxt").write_text(text)
    models = ("--model", "bright/deploy.prototxt", "--model", "dark/deploy.prototxt")
    both = scores(*models, "scenes.txt", "-o", "both.svg")
    assert both["bright-deploy.prototxt"]["ODS"] > 0.85 and both["dark-deploy.prototxt"]["ODS"] == 0
    assert (tmp_path / "both.svg").read_text().count("[ODS") == 2
    assert scores(*models, "pictures", "truth") == both
    assert "choose with --task" in cli("evaluate", *models, "--model", "colors.prototxt", "scenes.txt").err


def test_compared_models_meet_the_same_truth(save, disc, scores, tmp_path):
    save("a.png", disc[2]), save("moving.png", disc[1]), save("still.png", np.roll(disc[1], 20))
    (tmp_path / "scenes.txt").write_text(
        "image next_image motion_boundaries object_boundaries\na.png a.png moving.png still.png\n"
        "a.png - moving.png still.png"
    )
    both = scores("--model", "grey.prototxt", "--model", "flowmb", "scenes.txt")
    assert both["grey"]["ODS"] > 0.85 and both["grey"]["images"] == both["flowmb"]["images"] == 1


def test_repeated_scales_add_up(save, disc, scores):
    save("pictures/a.png", disc[2]), save("truth/a.png", disc[1])
    run = ("--model", "grey.prototxt", "pictures", "truth", "--scales")
    assert scores(*run, "1", "--scales", "0.25") == scores(*run, "1,0.25") != scores(*run, "0.25")


@pytest.mark.parametrize(
    ("models", "weights", "expected"),
    [
        ("edges", "a.pt", {"edges": "a.pt"}),
        ("edges", "- a.pt", {"edges": None, "edges (a)": "a.pt"}),
        ("edges", "x/a.pt y/a.pt", {"edges (x-a.pt)": "x/a.pt", "edges (y-a.pt)": "y/a.pt"}),
        ("grey.prototxt forest/motion", "a.pt", {"grey (a)": "a.pt", "forest-motion": None}),
        ("hed edges", "- a.pt", {"hed": None, "edges (a)": "a.pt"}),
        ("hed edges", "a.pt", "give one for each --model"),
        ("edges edges", "", "twice"),
    ],
)
def test_weights_find_their_models(scores, models, weights, expected):
    arguments = models.split(), [Path(name) for name in weights.split()]
    if isinstance(expected, str):
        with pytest.raises(CaffeCompatError, match=expected):
            named_models(*arguments)
    else:
        assert {name: path and path.as_posix() for name, (_, path) in named_models(*arguments).items()} == expected
