"""`finetune`: from labelled pictures to better weights, within a given time."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from caffe_compat.backends.out_of_memory import out_of_memory_explained
from caffe_compat.converters.weights.fitting import apply_weights, weights_of
from caffe_compat.converters.weights.formats import WEIGHT_SUFFIXES
from caffe_compat.converters.weights.stored import Weights
from caffe_compat.data.labelled import MissingPartner, labelled_scenes
from caffe_compat.data.scenes import Scene
from caffe_compat.errors import CaffeCompatError, listing
from caffe_compat.evaluation.drawings import PictureKind
from caffe_compat.evaluation.scores import score_boundaries
from caffe_compat.exporting import export_weights
from caffe_compat.files import PathLike, explained, output_file, refuse_overwriting, refuse_replacing
from caffe_compat.finetuning import recipe, report
from caffe_compat.finetuning.examples import Example, ExampleReader, default_resolution, split, write_training_set
from caffe_compat.finetuning.network import MapNetwork
from caffe_compat.finetuning.report import FinetuneResult
from caffe_compat.inference.preprocessing import Preprocessing
from caffe_compat.loading import read_source
from caffe_compat.media import Map
from caffe_compat.media.images import write_image
from caffe_compat.models import ModelSource
from caffe_compat.training.run import Watch, stopping_on_signals
from caffe_compat.training.solver import Solver

logger = logging.getLogger(__name__)

MINUTES = 5.0
# Less than this is noise on a few pictures, and no reason to leave weights that have seen far more.
LEAST_GAIN = 0.005
_MOST_SCORINGS = 8
# Of the time: for scoring during the run, and for reading the pictures.
_SCORING_SHARE, _READING_SHARE = 0.15, 0.3


def finetune(
    pictures: PathLike,
    labels: PathLike,
    output: PathLike,
    model: PathLike | ModelSource = "edges",
    weights: PathLike | None = None,
    *,
    minutes: float | None = None,
    iterations: int | None = None,
    rate: float | None = None,
    resolution: int | None = None,
    truth_kind: PictureKind | None = None,
    ignore: Sequence[int] = (),
    skip_missing: bool = False,
    overwrite: bool = False,
    blob: str | None = None,
    channel: int | None = None,
    sigmoid: bool = False,
    preprocessing: Preprocessing | None = None,
    device: str | None = None,
    watch: Watch | None = None,
) -> FinetuneResult:
    """Teach a boundary model your own boundaries, and keep the weights that score best on held-out pictures.

    Args:
        pictures: A folder of pictures.
        labels: A COCO file, or a folder of drawn lines, masks or LabelMe files that have the pictures' names.
        output: The file of weights to write. The sheet of examples is written beside it, as NAME_examples.png.
        model: A built-in name, or a prototxt that gives a map for one picture.
        weights: The weights to start from. Default: the model's own.
        minutes: The time for the whole call. Default: 5, or no limit if `iterations` is given.
        iterations: Stop after this many steps. Without `minutes`, a run on a CPU can then be repeated exactly.
        rate: The share of their size by which weights may change in one step. Default: 0.002.
        resolution: The shorter side at which pictures are learned. Default: their own, or 480 for those over 720.
        truth_kind: Whether pictures of labels hold "lines" or "masks". Default: told from their content.
        ignore: Values in masks that mean unknown.
        skip_missing: Leave out pictures without a label, and labels without a picture.
        overwrite: Replace `output` if it exists.
        blob, channel, sigmoid, preprocessing, device: As for `Detector`.
        watch: Given the solver, a context manager to surround the training, such as a progress bar.

    Returns:
        The scores before and after, and the files that were written.

    Raises:
        CaffeCompatError: A label does not fit its picture or lacks one, the model gives no map, or `output` exists.
    """
    began = time.monotonic()
    seconds = _seconds(minutes, iterations, rate)
    source = ModelSource.of(model, weights, None)
    output, sheet = _outputs(output, source, overwrite)
    try:
        scenes = labelled_scenes(pictures, labels, skip_missing)
    except MissingPartner as error:
        raise MissingPartner(f"{error}; --skip-missing leaves them out") from None
    learned, held_out = split(scenes)

    preprocessing = preprocessing or Preprocessing()
    network = MapNetwork.open(source, blob, channel, sigmoid, preprocessing, resolution)
    if not resolution and not network.info.height and (resolution := default_resolution(scenes)):
        logger.info("The pictures are large, so they are learned with --resolution %d", resolution)
    read = ExampleReader(network.info, resolution, truth_kind, ignore)
    examples = [read(scene) for scene in held_out]
    if not any(example.truth.annotators.any() for example in examples):
        names = listing((scene.image for scene in held_out), 3)
        raise CaffeCompatError(f"the labels of the held-out pictures mark no boundary, so there is no score: {names}")
    logger.info("Learning from %d pictures and holding out %d; %s", len(learned), len(held_out), _kind(read, scenes))

    with TemporaryDirectory() as folder, out_of_memory_explained("lower --resolution"):
        data, sizes = write_training_set(Path(folder), learned, read, time.monotonic() + _READING_SHARE * seconds)
        length = {"max_iter": iterations, "max_seconds": seconds if seconds < math.inf else None}
        settings = recipe.run_settings(network, data, sizes, device, base_lr=rate or recipe.RATE, **length)
        stored = read_source(source)[1] or Weights({})
        with closing(Solver(settings, [replace(weights_of(network.net), origin=stored.origin)])) as solver:
            recipe.make_rates_relative(solver.net)

            def save() -> None:
                export_weights(network.net, stored, output)

            before, best = _train(solver, network, examples, began + seconds, save, watch)
    if best is before:
        save()
    write_image(sheet, report.example_sheet(examples, before.maps, best.maps))
    maps = {"resolution": resolution, "channel": channel, "sigmoid": sigmoid}
    commands = report.commands(source, output, Path(pictures), preprocessing, blob, **maps)
    scored = tuple(scene.image for scene in held_out)
    return FinetuneResult(output, sheet, before.ods, best.ods, scored, solver.iter, commands)


@dataclass(frozen=True)
class _Score:
    ods: float
    maps: list[Map]
    seconds: float


def _train(
    solver: Solver,
    network: MapNetwork,
    examples: Sequence[Example],
    deadline: float,
    save: Callable[[], None],
    watch: Watch | None,
) -> tuple[_Score, _Score]:
    """The scores of the starting weights and of the best, which `network` then has and `save` has been called for."""

    def score() -> _Score:
        began = time.monotonic()
        maps = [network.map_of(solver.net, example.picture, solver.device) for example in examples]
        ods = score_boundaries(maps, [example.truth for example in examples]).ods
        return _Score(ods, maps, time.monotonic() - began)

    before = best = last = score()
    logger.info("Before: ODS %.3f", before.ods)
    started, scored_at = time.monotonic(), 0.0
    with stopping_on_signals(solver), watch(solver) if watch else nullcontext():
        while scored_at < 1 and not solver.stop_requested:
            began = time.monotonic()
            solver.step()
            now = time.monotonic()
            step_seconds = now - began
            if deadline < math.inf:
                # The schedule follows the wall clock, and ends when one more step and the last scoring would not fit.
                solver.run.seconds = now - started
                solver.param.max_seconds = max(deadline - started - last.seconds - step_seconds, 1e-3)
            wait = max(1 / _MOST_SCORINGS, last.seconds / (_SCORING_SHARE * max(deadline - started, 1e-3)))
            done = solver.progress
            if done == 1 or solver.stop_requested or scored_at + wait <= done <= 1 - wait / 2:
                last, scored_at = score(), done
                is_best = last.ods > max(best.ods, before.ods + LEAST_GAIN)
                note = ", the best so far" * is_best
                logger.info("%3.0f%%, %d iterations: ODS %.3f%s", 100 * done, solver.iter, last.ods, note)
                if is_best:
                    best = last
                    apply_weights(network.net, weights_of(solver.net), partial=True)
                    save()
    return before, best


def _seconds(minutes: float | None, iterations: int | None, rate: float | None) -> float:
    for name, value, most in (("minutes", minutes, 1e6), ("iterations", iterations, 1e9), ("rate", rate, 1)):
        if value is not None and not 0 < value <= most:
            raise CaffeCompatError(f"{name} must be above 0 and at most {most:,.0f}, not {value:g}")
    return 60 * (minutes or (math.inf if iterations else MINUTES))


def _outputs(output: PathLike, source: ModelSource, overwrite: bool) -> tuple[Path, Path]:
    """The weights and the sheet. Earlier weights cannot be made again at will, so even our own are not replaced."""
    output = output_file(output)
    sheet = output.with_name(f"{output.stem}_examples.png")
    if output.suffix.lower() not in WEIGHT_SUFFIXES:
        raise CaffeCompatError(f"{output}: weights are written as {listing(WEIGHT_SUFFIXES)}")
    refuse_overwriting([output], filter(None, [source.weights]))
    if output.exists() and not overwrite:
        raise CaffeCompatError(f"{output}: exists already; choose another name, or add --overwrite")
    refuse_replacing([sheet], overwrite)
    with explained("write", output):
        TemporaryFile(dir=next(folder for folder in output.absolute().parents if folder.exists())).close()
    return output, sheet


def _kind(read: ExampleReader, scenes: Sequence[Scene]) -> str:
    """How the labels are read, which the user may want to correct."""
    first = scenes[0].objects[0]
    if first.shapes and (read.kind or read.ignore):
        raise CaffeCompatError("--truth-kind and --ignore are for pictures of labels, not for LabelMe or COCO files")
    kind = "shapes" if first.shapes else read.kind or ("masks" if first.kind == "regions" else "lines")
    if kind == "lines" and read.ignore:
        raise CaffeCompatError("--ignore is for masks, and these labels are lines; --truth-kind masks says otherwise")
    return f"the labels are {kind}"
