import json
import subprocess
import sys
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest

from caffe_compat import CaffeCompatError
from caffe_compat.evaluation.pairing import pair_files


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def scores(cli):
    def run(*arguments):
        done = cli("evaluate", *arguments, "--json")
        assert done.status == 0, done.err
        return json.loads(done.out)

    return run


@pytest.fixture
def paired(tmp_path):
    """Pair empty files with the given names."""

    def pair(predictions, truths, **options):
        for folder, names in (("pred", predictions), ("truth", truths)):
            for name in names.split():
                (tmp_path / folder / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / folder / name).touch()
        pairs = pair_files(tmp_path / "pred", tmp_path / "truth", **options)
        return [
            " ".join("/".join(path.relative_to(tmp_path).parts[1:]) for path in (pair.prediction, *pair.truths))
            for pair in pairs
        ]

    return pair


@pytest.mark.parametrize(
    ("predictions", "truths", "expected"),
    [
        ("Äb.PNG .hidden.png spare.png", "äB.mat Thumbs.db ._x.mat", ["Äb.PNG äB.mat"]),
        ("a.png a.npy", "a.png a.mat", ["a.npy a.mat"]),
        (
            "bear/1.png bus/1.png",
            "480p/bear/1.png 480p/bus/1.png",
            ["bear/1.png 480p/bear/1.png", "bus/1.png 480p/bus/1.png"],
        ),
        (
            "clean/cave/f.png final/cave/f.png",
            "cave/f.flo",
            ["clean/cave/f.png cave/f.flo", "final/cave/f.png cave/f.flo"],
        ),
        ("a.png", "a_1.png a_2.png", ["a.png a_1.png a_2.png"]),
        ("a.png", "a/ann.png a/bo.png", ["a.png a/ann.png a/bo.png"]),
        ("f_1.png f_2.png", "f_1.png f_2.png", ["f_1.png f_1.png", "f_2.png f_2.png"]),
        ("w/frame10.png w/frame11.png", "w/flow10.flo", ["w/frame10.png w/flow10.flo"]),
        ("01_img1.png", "01_flow.flo", ["01_img1.png 01_flow.flo"]),
    ],
)
def test_files_pair_as_data_sets_lay_them_out(paired, predictions, truths, expected):
    assert paired(predictions, truths) == expected


@pytest.mark.parametrize(
    ("predictions", "truths", "message"),
    [
        ("a.png", "a.mat b.mat", "no prediction for 1 of 2 truths: b.mat"),
        ("bear/1.png", "bear/1.png bus/1.png", "no prediction for 1 of 2"),
        ("1.png", "bear/1.png bus/1.png", "could go with"),
        ("bear/1.png bus/1.png", "1.png", "could go with"),
        ("a.txt", "a.mat", "found no"),
        ("", "a.mat", "no such file"),
    ],
)
def test_missing_and_doubtful_files_are_errors(paired, predictions, truths, message):
    with pytest.raises(CaffeCompatError, match=message):
        paired(predictions, truths)


def test_missing_predictions_are_skipped_only_on_request(paired):
    assert paired("a.png", "a.mat b.mat", skip_missing=True) == ["a.png a.mat"]


def test_boundary_maps_are_scored_against_masks_and_lines_alike(save, disc, scores):
    mask, outline, soft = disc
    save("masks/bear/0.png", mask), save("lines/bear/0.png", outline)
    save("soft/bear/0.png", soft), save("floats/bear/0.npy", soft / 255), save("binary/bear/0.png", outline)
    for method in ("soft", "floats", "binary"):
        assert scores(method, "masks")["ODS"] > 0.95
        assert scores(method, "lines")["ODS"] > 0.85
    assert scores("soft/bear/0.png", "masks/bear/0.png") == scores("soft", "masks")


def test_masks_are_scored_as_labels_unless_boundaries_are_asked_for(save, disc, scores):
    mask = disc[0]
    moved = np.roll(mask, 5, axis=1)
    save("truth/0.png", mask), save("ones/0.png", moved // 255), save("white/0.png", moved)
    for method in ("ones", "white"):
        assert scores(method, "truth")["class_IoU"]["1"] == pytest.approx((mask & moved).sum() / (mask | moved).sum())
    assert "ODS" in scores("white", "truth", "--task", "boundaries")


def test_camvids_void_is_left_out(save, scores, cli):
    true = np.kron(np.arange(12, dtype=np.uint8).reshape(3, 4), np.ones((20, 20), np.uint8))
    save("testannot/a.png", true), save("other/a.png", true), save("pred/a.png", true % 11)
    summary = scores("pred", "testannot", "-o", "out", "--plot", "confusion.png")
    assert summary["mean_IoU"] == summary["class_IoU"]["Bicyclist"] == 1
    assert np.array_equal(np.loadtxt("out/confusion.txt"), 400 * np.eye(11, 12))
    assert cv2.imread("confusion.png").std() > 0
    assert "--ignore 11" in cli("evaluate", "pred", "other").err
    assert (
        scores("pred", "other", "--ignore", 11)["mean_IoU"] == scores("pred", "other", "--classes", 11)["mean_IoU"] == 1
    )


def test_odd_maps_are_pointed_out(save, disc, cli, scores):
    _, outline, soft = disc
    save("truth/a.png", outline), save("bright/a.png", soft), save("dark/a.png", 255 - soft)
    save("thin/a.png", outline), save("faint/a.png", outline // 255)
    assert not cli("evaluate", "bright", "truth").err
    assert "look inverted" in cli("evaluate", "dark", "truth").err
    assert "--no-nms" in cli("evaluate", "thin", "truth").err
    assert "below the lowest threshold" in cli("evaluate", "faint", "truth").err
    assert scores("dark", "truth", "--invert") == scores("bright", "truth")


def test_several_methods_share_a_table_and_a_plot_with_their_names_as_plain_text(save, disc, cli, scores, tmp_path):
    _, outline, soft = disc
    odd = "_$\\frac$ <b>\x1b"
    save("truth/a.png", outline), save("good/a.png", soft), save(f"{odd}/a.png", np.roll(soft, 9))
    scores("good", "truth", "-o", "before")
    done = cli("evaluate", "good", odd, "truth", "-o", "out", "--plot", "pr.svg", "--compare", "before")
    assert done.status == 0 and "\x1b" not in done.out
    assert [line.split()[0] for line in done.out.splitlines()] == ["Method", "good", "_$\\frac$"]
    written = json.loads((tmp_path / "out/scores.json").read_text())
    assert written["good"]["ODS"] > written[odd]["ODS"]
    assert (tmp_path / "out/good/eval_bdry.txt").read_text() == (tmp_path / "before/eval_bdry.txt").read_text()
    assert ElementTree.parse(tmp_path / "pr.svg").getroot().tag.endswith("svg")
    assert (tmp_path / "pr.svg").read_text().count("[ODS") == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["small", "truth"], "small/a.png against truth/a.png: the prediction's size is 160x50"),
        (["pred"], "then the truth"),
        (["pred", "truth", "--weights", "w"], "--weights goes with --model"),
        (["pred", "truth", "--classes", 3, "--no-nms"], "mix"),
        (["pred", "truth", "--ignore", 3], "--ignore is for masks"),
        (["pred", "truth", "--plot", "pred/a.png"], "choose another place"),
        (["pred", "truth", "--plot", "a.doc"], ".png, .svg or .pdf"),
        (["pred", "truth", "--plot", "a.png", "--compare", "notes.txt"], "threshold, recall and precision"),
        (["pred", "pred", "truth"], "twice"),
    ],
)
def test_mistakes_get_one_line(save, disc, cli, tmp_path, arguments, message):
    save("truth/a.png", disc[1]), save("pred/a.png", disc[2]), save("small/a.png", disc[2][:50])
    (tmp_path / "notes.txt").write_text("no numbers")
    done = cli("evaluate", *arguments)
    assert done.status == 1 and message in done.err and done.err.count("\n") == 1


def test_scoring_needs_no_torch(save, disc):
    save("truth/a.png", disc[1]), save("pred/a.png", disc[2])
    program = "import sys; sys.modules['torch'] = None; from caffe_compat.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "evaluate", "pred", "truth"], capture_output=True, text=True)
    assert done.returncode == 0 and "ODS" in done.stdout, done.stderr


def test_speckled_label_maps_and_faint_boundary_maps_are_told_apart(save, disc, scores):
    true, predicted = np.random.default_rng(0).integers(0, 5, (2, 30, 30), np.uint8)
    save("classes/a.png", true), save("labels/a.png", predicted)
    assert scores("labels", "classes")["global_average"] == pytest.approx((true == predicted).mean())
    save("masks/a.png", disc[0]), save("faint/a.png", disc[2] // 8 + 1)
    assert "ODS" in scores("faint", "masks")


def test_thick_truth_is_pointed_out_and_can_be_thinned(save, disc, cli, scores):
    _, outline, soft = disc
    save("pred/a.png", soft)
    for width in (3, 7):
        save(f"{width}/a.png", cv2.dilate(outline, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (width, width))))
        assert f"about {width} pixels wide" in cli("evaluate", "pred", width).err
        assert scores("pred", width)["ODS"] < 0.55 and scores("pred", width, "--thin-truth")["ODS"] > 0.9
        assert not cli("evaluate", "pred", width, "--thin-truth").err
    assert scores(7, 7)["mean_IoU"] == 1  # strokes on both sides are masks of something thin


def test_an_output_that_is_named_like_a_file_makes_no_folder(save, disc, cli, tmp_path):
    save("truth/a.png", disc[1]), save("pred/a.png", disc[2])
    for name in ("-", "scores.csv", "scores.JSON", "plot.jpg", "truth/a.png/report"):
        done = cli("evaluate", "pred", "truth", "-o", name)
        assert done.status == 1 and not done.out and not (tmp_path / name).exists()
    assert cli("evaluate", "pred", "truth", "-o", "a.pdf", "--plot", "b.pdf").status == 1
    assert cli("evaluate", "pred", "truth", "-o", "plot.pdf").status == 0
    assert (tmp_path / "plot.pdf").read_bytes().startswith(b"%PDF")
