"""The labels of the SceneData layer: from annotators' votes to what a loss is given."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from caffe_compat.data.augment import Draw
from caffe_compat.data.scenes import Annotation, Scene
from caffe_compat.data.truth import read_annotated, read_true_flow
from caffe_compat.disk_cache import cached_array
from caffe_compat.evaluation.reading import invalid_marks
from caffe_compat.evaluation.truth import FLOW_LEVELS, Truth, truth_from_flow
from caffe_compat.media import Array
from caffe_compat.schema.messages import Message

# A map of votes is uint8. UNANIMOUS divides evenly among up to six annotators.
UNANIMOUS, UNKNOWN = 240, 255
_READER_VERSION = 2  # raise it when the same files give other votes, so that cached ones are made again


def read_votes(scene: Scene, motion: bool, settings: Message) -> tuple[Array, Path]:
    """The scene's votes as (K, H, W), with a map for each annotator only for `one_annotator`, and a file of theirs."""
    annotations, levels = scene.motion if motion else scene.objects, sorted(settings.flow_level)
    each, spread = settings.one_annotator or settings.spread_each, settings.spread_each and settings.spread
    if motion and scene.flow and (levels or not annotations):
        files = list(filter(None, (scene.flow, invalid_marks(scene.flow))))
        count = partial(_flow_votes, scene, levels or FLOW_LEVELS)
    else:
        files, count = [annotation.path for annotation in annotations], partial(_annotated_votes, annotations)
    recipe = (_READER_VERSION, motion, each, spread, levels, [one.shapes or one.kind for one in annotations])
    votes = cached_array("labels", recipe, files, lambda: _mean_spread(count(each), spread) if spread else count(each))
    return votes, files[0]


def _annotated_votes(annotations: Sequence[Annotation], each: bool) -> Array:
    truth = read_annotated(annotations)
    shares = truth.strengths if each else truth.strengths.mean(0)[None]
    return _with_unknown(np.ceil(shares * np.float64(UNANIMOUS) - 1e-3), truth)


def _flow_votes(scene: Scene, levels: Sequence[float], each: bool) -> Array:
    """Each level of the true flow's gradient is an annotator."""
    truth = truth_from_flow(read_true_flow(scene), levels)
    if each:
        votes = truth.annotators * np.uint8(UNANIMOUS)
    else:  # thinning may put two levels' lines a pixel apart, so a pixel gets its neighbours' votes too
        spread = [cv2.dilate(level.view(np.uint8), np.ones((3, 3), np.uint8)) for level in truth.annotators]
        near = np.sum(spread, axis=0, dtype=np.intp)
        shares = np.rint(np.linspace(0, UNANIMOUS, len(levels) + 1)).astype(np.uint8)
        votes = (shares[near] * truth.annotators.any(0))[None]
    return _with_unknown(votes, truth)


def _with_unknown(votes: Array, truth: Truth) -> Array:
    return np.asarray(votes if truth.known is None else np.where(truth.known, votes, UNKNOWN), np.uint8)


def _mean_spread(votes: Array, deviation: float) -> Array:
    """The mean of the annotators' votes after each is spread."""
    unknown = votes == UNKNOWN
    mean = np.mean([spread_lines(each, deviation) for each in votes * ~unknown], 0)
    return np.where(unknown.any(0), UNKNOWN, np.rint(mean)).astype(np.uint8)[None]


def boundary_label(votes: Array, draw: Draw, settings: Message, ignore_label: int) -> Array:
    """The float32 (H, W) label of an augmented sample."""
    unknown = (votes == UNKNOWN).view(np.uint8)
    ignored = draw.classes(unknown, outside=1) > 0
    votes = (draw.soft if settings.spread_each else draw.lines)(votes * (1 - unknown))
    if settings.consensus and not settings.spread_each:
        agreed = votes >= max(settings.consensus * UNANIMOUS - 0.5, 1)
        ignored |= (votes > 0) & ~agreed
        votes = agreed.view(np.uint8) * np.uint8(UNANIMOUS)
    if settings.spread and not settings.spread_each:
        votes = spread_lines(votes, settings.spread)
    if settings.ignore_band:
        disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * settings.ignore_band + 1,) * 2)
        ignored |= (cv2.dilate(votes, disc) > 0) & (votes == 0)
    label = np.divide(votes, UNANIMOUS, dtype=np.float32)
    np.putmask(label, ignored, ignore_label)
    return label


def spread_lines(votes: Array, deviation: float) -> Array:
    """The largest of the Gaussians around the marked pixels. Unlike a blur, it keeps their peaks and their gaps."""
    reach = int(2.5 * deviation)
    for _ in range(2):  # rows, then columns
        padded, spread = cv2.copyMakeBorder(votes, reach, reach, 0, 0, cv2.BORDER_CONSTANT, value=0), votes
        for distance in range(1, reach + 1):
            either = cv2.max(*(padded[reach + offset :][: len(votes)] for offset in (-distance, distance)))
            spread = cv2.max(spread, cv2.convertScaleAbs(either, alpha=np.exp(-((distance / deviation) ** 2) / 2)))
        votes = cv2.transpose(spread)
    return votes
