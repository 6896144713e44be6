"""Reads a scene's truth: its flow, its regions, and its boundaries as each annotator sees them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from caffe_compat.data.scenes import Annotation, Scene
from caffe_compat.errors import CaffeCompatError
from caffe_compat.evaluation import reading
from caffe_compat.evaluation.matlab import read_annotators
from caffe_compat.evaluation.truth import FLOW_LEVELS, Truth, truth_from_flow, truth_from_mask
from caffe_compat.media import Array, Flow, size_text
from caffe_compat.media.flow_files import read_flow
from caffe_compat.media.images import read_map


def require_size(array: Array, path: Path, like: Array, other: Path) -> Array:
    if array.shape[:2] != like.shape[:2]:
        raise CaffeCompatError(f"{path} is {size_text(array)}, but {other} is {size_text(like)}; they must match")
    return array


def read_true_flow(scene: Scene) -> Flow:
    """With NaN where it is unknown or marked as invalid."""
    if scene.flow is None:
        raise CaffeCompatError(f"{scene.image}: has no true flow")
    flow = read_flow(scene.flow)
    if scene.invalid:
        invalid = require_size(read_map(scene.invalid), scene.invalid, flow, scene.flow)
        flow = np.where(invalid[..., None] > 0, np.float32(np.nan), flow)
    return flow


def read_regions(annotation: Annotation) -> list[Array]:
    """Each annotator's numbered regions; none if the file only draws boundaries."""
    if annotation.path.suffix.lower() == ".mat":
        return list(read_annotators(annotation.path, "Segmentation"))
    return [] if annotation.kind == "boundaries" else [reading.read_regions(annotation.path)]


def read_boundaries(annotation: Annotation) -> list[Array]:
    """Each annotator's boundaries, from 0 to 1."""
    path, suffix = annotation.path, annotation.path.suffix.lower()
    if annotation.kind == "regions":
        return [truth_from_mask(regions).annotators[0] for regions in read_regions(annotation)]
    if suffix == ".mat":
        return [np.asarray(drawn) != 0 for drawn in read_annotators(path, "Boundaries")]
    if suffix == ".pfm":
        return [reading.read_regions(path) > 0]
    drawn = read_map(path)
    if np.count_nonzero(drawn > 0.5) > drawn.size / 2:  # dark lines on white
        drawn = 1 - drawn
    if suffix in reading.JPEG_SUFFIXES:  # its faint values are compression, not votes
        return [drawn >= 0.5]
    return [drawn > 0 if drawn.max() < 1.5 / 255 else drawn.clip(0, 1)]  # labels are saved as 0/1 as often as 0/255


def read_annotations(annotations: Sequence[Annotation]) -> Array:
    """All their annotators' boundaries, as (K, H, W)."""
    found = [(drawn, annotation.path) for annotation in annotations for drawn in read_boundaries(annotation)]
    return np.stack([require_size(drawn, path, *found[0]) for drawn, path in found])


def read_truth(scene: Scene, motion: bool) -> Truth:
    """The boundaries to score against. Motion boundaries follow from the true flow where there is one."""
    if motion and scene.flow:
        return truth_from_flow(read_true_flow(scene), FLOW_LEVELS)
    if not (annotations := scene.motion if motion else scene.objects):
        raise CaffeCompatError(f"{scene.image}: has no true {'motion' if motion else 'object'} boundaries")
    return Truth(read_annotations(annotations) > 0)
