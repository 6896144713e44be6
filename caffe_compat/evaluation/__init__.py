"""Scoring boundary maps and label maps. Nothing here needs torch."""

from caffe_compat.evaluation.counting import Protocol
from caffe_compat.evaluation.folders import Settings, evaluate
from caffe_compat.evaluation.labels import LabelScores, score_labels
from caffe_compat.evaluation.reading import read_truth
from caffe_compat.evaluation.scores import BoundaryScores, score_boundaries
from caffe_compat.evaluation.suppression import suppress
from caffe_compat.evaluation.thinning import thin
from caffe_compat.evaluation.truth import Truth, truth_from_flow, truth_from_mask

__all__ = [
    "BoundaryScores",
    "LabelScores",
    "Protocol",
    "Settings",
    "Truth",
    "evaluate",
    "read_truth",
    "score_boundaries",
    "score_labels",
    "suppress",
    "thin",
    "truth_from_flow",
    "truth_from_mask",
]
