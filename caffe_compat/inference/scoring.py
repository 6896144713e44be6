"""From a model and a data set to scores, with no maps written on the way."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from caffe_compat.data.labelled import holds_shapes, labelled_scenes
from caffe_compat.data.layouts import default_split, find_splits, read_scenes
from caffe_compat.data.scenes import Scene
from caffe_compat.data.truth import read_true_flow, read_truth
from caffe_compat.errors import CaffeCompatError, located
from caffe_compat.evaluation.counting import Counts, count_matches
from caffe_compat.evaluation.drawings import line_width
from caffe_compat.evaluation.folders import Scores, Settings, Task, evaluate, known_classes, warn_of_thick_truth
from caffe_compat.evaluation.labels import LabelScores, Tally, sum_tallies, tally_labels
from caffe_compat.evaluation.methods import require_one_task
from caffe_compat.evaluation.reading import read_regions
from caffe_compat.evaluation.scores import BoundaryScores
from caffe_compat.files import PathLike, visible_files
from caffe_compat.inference.clips import Frame
from caffe_compat.inference.detector import Detector
from caffe_compat.inference.frame_model import FrameModel
from caffe_compat.inference.segmenter import Segmenter
from caffe_compat.inference.shots import Shot
from caffe_compat.media import Array
from caffe_compat.media.images import IMAGE_SUFFIXES
from caffe_compat.models import ModelSource
from caffe_compat.threads import in_threads

logger = logging.getLogger(__name__)

Target = Literal["motion", "objects"]


def open_model(
    source: ModelSource, settings: Settings, detector_options: Mapping[str, Any], **options: Any
) -> Detector | Segmenter:
    """A Segmenter if the settings ask for label maps or the network's output looks like one, and else a Detector."""
    if settings.choose_task("boundaries") == "boundaries":
        detector = Detector(source, **detector_options, **options)
        if (
            detector_options
            or settings.choose_task("labels" if _gives_labels(detector) else "boundaries") == "boundaries"
        ):
            return detector
    elif detector_options:
        raise CaffeCompatError(f"--{next(iter(detector_options))} is for boundary maps, not label maps")
    return Segmenter(source, **options)


def score_model(model: FrameModel, data: PathLike, settings: Settings | None = None, **options: Any) -> Scores:
    """Score a model on a data set, as `evaluate --model` does.

    Args:
        model: A `Detector` or a `Segmenter`.
        data: A data set's folder or a list file.
        settings: An `evaluation.Settings`.
        options: Those of `score_models`.

    Returns:
        `evaluation.BoundaryScores` or `evaluation.LabelScores`.

    Raises:
        CaffeCompatError: The data set cannot be read, or lacks the truth that the model needs.
    """
    return score_models([model], data, settings, **options)[0]


def score_models(
    models: Sequence[FrameModel],
    data: PathLike,
    settings: Settings | None = None,
    *,
    split: str | None = None,
    target: Target | None = None,
    true_flow: bool = False,
) -> list[Scores]:
    """Score several models on the same scenes and truth.

    The default `split` is test, else val, else the whole set. The default `target` is motion boundaries if any model
    looks at motion and object boundaries otherwise, as far as the set has them.
    """
    settings = settings or Settings()
    splits = (find_splits(Path(data)) if Path(data).is_dir() else None) or {}
    split = split or default_split(splits, "test", "val")
    scenes = read_scenes(data, split)

    def predict(model: FrameModel, scene: Scene) -> Array:
        if true_flow and (model.needs_motion or not needs_motion):
            return model(scene.image, scene.next_image, scene.previous_image, flow=read_true_flow(scene))
        return _predict(model, scene)

    if needs_motion := any(model.needs_motion for model in models):
        scenes = _having(scenes, lambda scene: scene.next_image or scene.previous_image, "a neighbouring frame", data)
    scores: list[Scores]
    if segmenters := [model for model in models if isinstance(model, Segmenter)]:
        require_one_task(models)
        if target:
            raise CaffeCompatError("--target is for boundary maps, not label maps")
        what, scenes = "labels", _having(scenes, _label_file, "a label map", data)
        scores = [_score_labels(model, partial(predict, model), scenes, settings) for model in segmenters]
    else:
        order: list[Target] = ["motion", "objects"] if needs_motion else ["objects", "motion"]
        target = target or next((each for each in order if any(map(_TRUTH_FILES[each], scenes))), order[0])
        what = f"{target.removesuffix('s')} boundaries"
        scenes = _having(scenes, _TRUTH_FILES[target], what, data)
        scores = [_score_boundaries(partial(predict, model), scenes, settings, target) for model in models]
    logger.info("Scored %s on %s%s", what, data, f", split {split}" if split else "")
    return scores


def score_model_on_folders(model: FrameModel, pictures: Path, truth: Path, settings: Settings) -> Scores:
    """Score on a folder of pictures and a folder of truth. A frame's neighbours are the files beside it."""
    if isinstance(model, Detector) and holds_shapes(truth):
        scenes = labelled_scenes(pictures, truth, settings.skip_missing)
        return _score_boundaries(partial(_predict, model), scenes, settings, "objects")

    @cache
    def neighbours(folder: Path) -> dict[Path, tuple[Path | None, Path | None]]:
        frames = visible_files(folder, IMAGE_SUFFIXES)
        return dict(zip(frames, zip([*frames[1:], None], [None, *frames], strict=False), strict=True))

    def predict(image: Path) -> Array:
        name = image.stem if image == pictures else image.relative_to(pictures).with_suffix("").as_posix()
        return _predict(model, Scene(name, image, *neighbours(image.parent).get(image, (None, None))))

    task: Task = "labels" if isinstance(model, Segmenter) else "boundaries"
    return evaluate(pictures, truth, replace(settings, task=task), predict)


_TRUTH_FILES: dict[Target, Callable[[Scene], object]] = {
    "motion": lambda scene: scene.flow or scene.motion,
    "objects": lambda scene: scene.objects,
}


def _gives_labels(detector: Detector) -> bool:
    network = detector.network
    signature = network.engine.signature
    makers = [layer.type for layer in signature.net.layer if network.output in layer.top] if signature.net else []
    return bool(network.info.class_name) or "ArgMax" in makers or max(signature.outputs[network.output][1:2] or [1]) > 1


def _predict(model: FrameModel, scene: Scene) -> Array:
    """Frames carry the scene's name, by which folders of flow or maps are laid out."""

    def neighbour(path: Path | None) -> tuple[Frame, ...]:
        if path is None or not model.needs_motion:
            return ()
        frame = Frame(str(PurePosixPath(scene.name).with_name(path.stem)), str(path), path)
        frame.image  # noqa: B018 (`process` would take a damaged neighbour for a missing one, and change the score)
        return (frame,)

    frame = Frame(scene.name, str(scene.image), scene.image)
    return model.process(
        Shot(frame, neighbour(scene.previous_image), neighbour(scene.next_image), keeps_neighbours=True)
    )


def _having(scenes: Sequence[Scene], has: Callable[[Scene], object], what: str, data: PathLike) -> list[Scene]:
    kept = [scene for scene in scenes if has(scene)]
    if not kept:
        raise CaffeCompatError(f"{data}: none of its {len(scenes)} scenes has {what}")
    if len(kept) < len(scenes):
        logger.info("%d of %d scenes have %s", len(kept), len(scenes), what)
    return kept


def _label_file(scene: Scene) -> Path | None:
    masks = (each.path for each in scene.objects if each.kind == "regions" and each.path.suffix.lower() != ".mat")
    return scene.classes or next(masks, None)


def _score_labels(
    model: Segmenter, predict: Callable[[Scene], Array], scenes: Sequence[Scene], settings: Settings
) -> LabelScores:
    files = {scene: path for scene in scenes if (path := _label_file(scene))}

    def tally(scene: Scene) -> Tally:
        predicted, true = predict(scene), read_regions(files[scene])
        with located(files[scene]):
            return tally_labels(predicted, true, settings.band)

    classes = settings.classes
    if classes is None:
        known, named = known_classes(list(files.values())), model.names if all(model.names) else None
        classes = named if named and (not known or len(known) == len(named)) else known
    return sum_tallies(in_threads(tally, scenes), classes, settings.ignore, settings.band)


def _score_boundaries(
    predict: Callable[[Scene], Array], scenes: Sequence[Scene], settings: Settings, target: Target
) -> BoundaryScores:
    def count(scene: Scene) -> tuple[Counts, float]:
        soft, truth = predict(scene), read_truth(scene, target == "motion", settings.truth_kind, settings.ignore)
        with located(scene.image):
            return count_matches(settings.bright(soft), truth, settings.protocol), line_width(truth.annotators[0])

    annotated = [each for scene in scenes for each in (scene.objects if target == "objects" else scene.motion)]
    if target == "motion" and all(scene.flow for scene in scenes) and (settings.ignore or settings.truth_kind):
        raise CaffeCompatError("--ignore and --truth-kind are for pictures of truth, and this truth comes from flow")
    if settings.ignore and settings.truth_kind != "masks" and all(each.kind != "regions" for each in annotated):
        raise CaffeCompatError("--ignore is for masks and label maps, and this data set holds neither")
    scenes = sorted(scenes, key=lambda scene: scene.name)  # the benchmark numbers its pictures in this order
    counts, widths = zip(*in_threads(count, scenes), strict=True)
    warn_of_thick_truth(widths, settings.protocol)
    return BoundaryScores(counts, settings.protocol, [scene.name for scene in scenes])
