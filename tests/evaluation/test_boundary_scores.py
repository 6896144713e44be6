import csv
import json

import cv2
import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from caffe_compat import CaffeCompatError
from caffe_compat.evaluation import Protocol, Settings, evaluate, score_boundaries, suppress
from caffe_compat.evaluation.scores import Curve


@pytest.fixture
def benchmark(shared):
    return shared / "benchmark"


def test_scores_are_within_half_a_thousandth_of_the_berkeley_benchmark(benchmark, cli):
    reference = json.loads((benchmark / "summary.json").read_text())["99_thresholds"]["reference"]
    first, second = (cli("evaluate", benchmark / "soft", benchmark / "groundTruth", "--json") for _ in range(2))
    assert first.out == second.out and not first.err
    for name in ("ODS", "OIS", "AP", "R50"):
        assert json.loads(first.out)[name] == pytest.approx(reference[name], abs=5e-4)


def test_counts_equal_those_of_an_exact_matcher(benchmark):
    scores = evaluate(benchmark / "nms", benchmark / "groundTruth", Settings(protocol=Protocol(nms=False)))
    with (benchmark / "exact_counts.csv").open() as file:
        rows = list(csv.reader(file))[1:]
    for name, counts in zip(scores.names, scores.counts, strict=True):
        expected = np.array([row[2:] for row in rows if row[0] == name], int)
        assert np.array_equal(counts.table[:, [0, 1, 3]], expected[:, [0, 1, 3]])
        assert np.abs(counts.correct - expected[:, 2]).max() <= 15  # ties between equally good matchings


def test_text_files_equal_those_published_with_bsds(benchmark, cli, tmp_path):
    sample = benchmark / "bsds_sample"
    cli("evaluate", sample / "png", sample / "groundTruth", "--no-nms", "--thresholds", 5, "-o", tmp_path)
    for name in ("eval_bdry.txt", "eval_bdry_thr.txt", "eval_bdry_img.txt"):
        np.testing.assert_allclose(np.loadtxt(tmp_path / name), np.loadtxt(sample / "expected" / name), atol=2e-3)
    assert (tmp_path / "eval_bdry_names.txt").read_text().split() == ["2018", "3063", "5096", "6046", "8068"]


def test_suppression_equals_the_structured_edges_toolbox(benchmark):
    for path in (benchmark / "soft").iterdir():
        ours = np.floor(255 * suppress(cv2.imread(str(path), 0), benchmark=True) + 0.5)
        theirs = cv2.imread(str(benchmark / "nms" / path.name), 0)
        assert (ours != theirs).sum() <= 40
        assert ((ours > 0) != (theirs > 0)).sum() <= 12


@pytest.mark.parametrize("turn", [np.asarray, np.transpose])
def test_a_level_ridge_becomes_one_line_up_to_the_border(turn):
    ridge = np.tile(np.exp(-((np.arange(31) - 15) ** 2) / 8)[:, None], 40)
    kept = turn(suppress(turn(ridge))) > 0.05
    assert kept[15].all() and kept.sum() == 40


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (2, 2), (3, 40)])
def test_tiny_maps_are_scored(shape):
    soft = np.random.default_rng(0).random(shape)
    assert suppress(soft).shape == shape
    assert 0 <= score_boundaries([soft], [soft > 0.5]).ods <= 1


def test_annotator_map_is_the_mean_of_each_annotators_average_precision():
    rng = np.random.default_rng(0)
    maps = (rng.integers(1, 100, (3, 20, 20)) + 0.5) / 100
    truths = rng.random((3, 2, 20, 20)) < np.stack([maps, maps**3], axis=1)
    scores = score_boundaries(maps, truths, nms=False, thin=False, max_dist=0)
    expected = [average_precision_score(truths[:, k].ravel(), maps.ravel()) for k in range(2)]
    assert scores.annotator_map == pytest.approx(np.mean(expected))


def test_empty_maps_score_zero_and_have_no_r50(disc):
    summary = score_boundaries([np.zeros(disc[1].shape)], [disc[1]]).summary()
    assert [summary[name] for name in ("ODS", "OIS", "AP", "annotator_mAP", "R50")] == [0, 0, 0, 0, None]


@pytest.mark.parametrize(
    ("maps", "truths", "options", "message"),
    [
        ([np.ones((4, 5))], [np.ones((5, 4))], {}, "5x4, but the truth's is 4x5"),
        ([np.full((4, 4), 255.0)], [np.ones((4, 4))], {}, "between 0 and 1"),
        ([np.full((4, 4), np.nan)], [np.ones((4, 4))], {}, "between 0 and 1"),
        ([np.ones((4, 4, 3))], [np.ones((4, 4))], {}, "shape"),
        ([np.ones((4, 4))], [np.ones((4, 4))] * 2, {}, "picture 2 has no prediction"),
        ([np.ones((4, 4))], [[]], {}, "one or more"),
        ([], [], {}, "no maps"),
        ([], [], {"thresholds": 0}, "thresholds"),
        ([], [], {"max_dist": 4}, "share of the diagonal"),
    ],
)
def test_bad_input_is_refused(maps, truths, options, message):
    with pytest.raises(CaffeCompatError, match=message):
        score_boundaries(maps, truths, **options)


def test_recall_that_thinning_loses_does_not_count_against_annotator_map():
    """At low thresholds the line drowns in a block, whose skeleton lies elsewhere."""
    soft, line = np.zeros((60, 200), np.float32), np.zeros((60, 200), bool)
    soft[10:50, 10:190], soft[10, 10:190], line[10, 10:190] = 0.3, 0.8, True
    soft[55, 10:190] = 0.8
    scores = score_boundaries([soft], [line], nms=False)
    assert scores.curve.recall[0] < 0.1 and scores.annotator_map == pytest.approx(0.5)
    falling = Curve(np.array([0.3, 0.6]), recall=np.array([0.2, 1.0]), precision=np.array([0.9, 0.1]))
    assert falling.stepwise_precision() == pytest.approx(0.1)
