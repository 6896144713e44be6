import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn import metrics

from caffe_compat import CaffeCompatError
from caffe_compat.evaluation import score_labels


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("seed", range(6))
def test_scores_equal_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    void = int(rng.integers(4, 12))
    true = rng.integers(seed % 2, void + 1, (3, 17, 23))  # at odd seeds class 0 is only predicted
    predicted = np.where(rng.random(true.shape) < 0.6, true, rng.integers(0, void + 1, true.shape))
    y, guess, labels = true[true != void], predicted[true != void], range(void)

    for options in ({"classes": void}, {"ignore": [void]}):
        scores = score_labels(predicted, true, **options).whole
        assert scores.global_average == pytest.approx(metrics.accuracy_score(y, guess))
        assert scores.class_average == pytest.approx(metrics.balanced_accuracy_score(y, guess))
        assert scores.mean_iou == pytest.approx(metrics.jaccard_score(y, guess, labels=labels, average="macro"))
        assert scores.iou == pytest.approx(metrics.jaccard_score(y, guess, labels=labels, average=None))
        assert np.array_equal(scores.matrix[:, :-1], metrics.confusion_matrix(y, guess, labels=labels))


@pytest.mark.parametrize("width", [1, 2, 5])
def test_the_band_holds_the_pixels_near_a_change_of_label(width):
    rng = np.random.default_rng(width)
    true = np.kron(rng.integers(0, 3, (3, 3)), np.ones((13, 15), int))
    predicted = np.where(rng.random(true.shape) < 0.7, true, 0)
    changes = np.zeros(true.shape, bool)
    for y, x in np.ndindex(true.shape):
        around = [*true[max(y - 1, 0) : y + 2, x], *true[y, max(x - 1, 0) : x + 2]]
        changes[y, x] = len(set(around)) > 1
    near = (cdist(np.argwhere(true >= 0), np.argwhere(changes)).min(1) < width).reshape(true.shape)
    band = score_labels([predicted], [true], band=width).band
    assert np.array_equal(band.matrix[:, :-1], metrics.confusion_matrix(true[near], predicted[near]))


def test_255_is_the_object_of_a_mask_but_void_among_classes():
    assert score_labels([[[0, 1, 1, 1]]], [[[0, 0, 255, 255]]]).whole.matrix[:, :2].tolist() == [[1, 1], [0, 2]]
    assert score_labels([[[0, 1, 1, 1]]], [[[0, 1, 255, 255]]]).whole.matrix[:, :2].tolist() == [[1, 0], [0, 1]]


def test_scores_that_are_not_defined_are_none():
    summary = score_labels([np.zeros((4, 4))], [np.zeros((4, 4))], classes=["sky", "sky"]).summary()
    assert summary["class_IoU"] == {"sky (0)": 1, "sky (1)": None}
    assert (summary["mean_IoU"], summary["band_accuracy"]) == (1, None)


@pytest.mark.parametrize(
    ("predicted", "true", "options", "message"),
    [
        ([[0.5]], [[0]], {}, "whole class numbers"),
        ([[0]], [[-1]], {}, "whole class numbers"),
        ([[0, 0]], [[0]], {}, "size"),
        ([[0]], [[3]], {"classes": 3}, "void"),
        ([[0]], [[0]], {"classes": 10**9}, "number of classes"),
        ([[0]], [[0]], {"band": 0}, "band"),
    ],
)
def test_bad_labels_are_refused(predicted, true, options, message):
    with pytest.raises(CaffeCompatError, match=message):
        score_labels([predicted], [true], **options)


@pytest.mark.parametrize("white", [1, 255])
def test_j_is_the_mean_of_each_pictures_overlap(white):
    truths = np.array([[[1, 1, 1, 1, 0, 0]], [[0, 0, 0, 0, 0, 1]], [[0] * 6], [[0] * 6]]) * white
    found = np.array([[[0, 1, 1, 1, 1, 0]], [[0, 0, 0, 0, 1, 1]], [[0] * 6], [[1, 0, 0, 0, 0, 0]]])
    assert score_labels(found, truths).summary()["J"] == pytest.approx((3 / 5 + 1 / 2 + 1 + 0) / 4)
    assert "J" not in score_labels([np.array([[0, 1, 2]])], [np.array([[0, 1, 2]])]).summary()
