"""A scene's truth: its flow, its regions, and its boundaries as each annotator sees them."""

from collections.abc import Sequence
from pathlib import Path

from caffe_compat.data.scenes import Annotation, Scene
from caffe_compat.errors import CaffeCompatError, located
from caffe_compat.evaluation import reading
from caffe_compat.evaluation.drawings import PictureKind
from caffe_compat.evaluation.matlab import read_matlab
from caffe_compat.evaluation.truth import Truth, joined, truth_from_flow
from caffe_compat.media import Array, Flow


def annotations_of(paths: Sequence[Path]) -> dict[Path, Annotation]:
    """For files that may hold either lines or masks: their content tells, and it tells for all of them."""
    are_masks = reading.picture_kind(paths) == "masks"
    return {path: Annotation(path, "regions" if are_masks else "boundaries") for path in paths}


def read_true_flow(scene: Scene) -> Flow:
    """With NaN where it is unknown or marked as invalid."""
    if scene.flow is None:
        raise CaffeCompatError(f"{scene.image}: has no true flow")
    return reading.read_true_flow(scene.flow)


def read_regions(annotation: Annotation) -> list[Array]:
    """Each annotator's numbered regions; none if the file only draws boundaries."""
    if annotation.shapes:
        return [annotation.shapes.regions().clip(0)]
    if annotation.path.suffix.lower() == ".mat" and "matrix" not in (fields := read_matlab(annotation.path)):
        return fields.get("Segmentation", [])
    return [] if annotation.kind == "boundaries" else [reading.read_regions(annotation.path)]


def read_annotated(
    annotations: Sequence[Annotation], kind: PictureKind | None = None, ignore: Sequence[int] = ()
) -> Truth:
    """All their annotators' boundaries. `kind` overrides what the annotations say of themselves."""
    if drawn := [each.shapes for each in annotations if each.shapes]:
        with located(annotations[0].path):
            return joined([shapes.truth() for shapes in drawn])
    return reading.read_annotations(
        [(each.path, kind or ("masks" if each.kind == "regions" else "lines")) for each in annotations], ignore
    )


def read_truth(scene: Scene, motion: bool, kind: PictureKind | None = None, ignore: Sequence[int] = ()) -> Truth:
    """The boundaries to score against. Motion boundaries follow from the true flow where there is one."""
    if motion and scene.flow:
        return truth_from_flow(read_true_flow(scene))
    if not (annotations := scene.motion if motion else scene.objects):
        raise CaffeCompatError(f"{scene.image}: has no true {'motion' if motion else 'object'} boundaries")
    return read_annotated(annotations, kind, ignore)
