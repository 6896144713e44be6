"""`caffe-compat evaluate`."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from caffe_compat.cli import frame_options as frames
from caffe_compat.cli import options
from caffe_compat.cli.groups import flat_parameters
from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import refuse_replacing
from caffe_compat.terminal import print_table

if TYPE_CHECKING:
    from caffe_compat.evaluation.folders import Scores, Settings


@dataclass
class ScoreOptions:
    """What the maps hold, and how they are scored."""

    task: Annotated[
        Literal["boundaries", "labels"] | None, typer.Option(help="What the maps hold. Default: told from them.")
    ] = None
    skip_missing: Annotated[bool, typer.Option("--skip-missing", help="Leave out truth with no prediction.")] = False
    nms: Annotated[bool, typer.Option(help="Boundaries: suppress non-maxima first.")] = True
    thin: Annotated[bool, typer.Option(help="Boundaries: thin the map at each threshold.")] = True
    thin_truth: Annotated[bool, typer.Option("--thin-truth", help="Boundaries: thin thick true lines.")] = False
    thresholds: Annotated[int, typer.Option(help="Boundaries: how many thresholds.")] = 99
    max_dist: Annotated[float, typer.Option(help="Boundaries: the tolerance, as a share of the diagonal.")] = 0.0075
    invert: Annotated[bool, typer.Option("--invert", help="Boundaries: the maps are dark on white.")] = False
    truth_kind: Annotated[
        Literal["lines", "masks"] | None, typer.Option(help="What pictures of truth hold. Default: told from them.")
    ] = None
    classes: Annotated[
        str | None, typer.Option(help="Labels: their number, or a file with a name a line. Higher labels are void.")
    ] = None
    band: Annotated[int, typer.Option(help="Labels: the band's pixels on each side of a true boundary.")] = 5
    ignore: Annotated[list[int] | None, typer.Option(help="A void label of the truth; may be repeated.")] = None

    def settings(self) -> Settings:
        from caffe_compat.evaluation import Protocol, Settings

        protocol = Protocol(self.nms, self.thin, self.thresholds, self.max_dist, self.thin_truth)
        classes = None if self.classes is None else _classes(self.classes)
        return Settings(
            self.task, protocol, self.truth_kind, self.invert, classes, self.ignore or (), self.band, self.skip_missing
        )


@dataclass(kw_only=True)
class RunOptions:
    """The options that go with --model."""

    weights: Annotated[
        list[Path] | None,
        typer.Option("--weights", "-weights", help="One for each --model (- for its own), or several for one model."),
    ] = None
    split: Annotated[str | None, typer.Option(help="Such as val or clean+final. Default: test, val or all.")] = None
    target: Annotated[
        Literal["motion", "objects"] | None, typer.Option(help="Which boundaries. Default: those the model is for.")
    ] = None
    maps: frames.MapOptions
    cues: frames.CueOptions
    network: frames.NetworkOptions
    loading: options.ModelOptions

    def score(self, runs: Iterable[tuple[str, Path | None]], places: list[Path], settings: Settings) -> list[Scores]:
        """`runs` are models with their weights."""
        from caffe_compat.inference import scoring

        true_flow = self.cues.flow == "true"
        if len(places) > 2 or (len(places) == 2 and (self.split or self.target or true_flow)):
            raise CaffeCompatError(
                "--model takes a data set, or pictures and truth without --split, --target or true flow"
            )
        keywords = self.network.keywords() | vars(self.cues) | ({"flow": None} if true_flow else {})
        sources = (self.loading.source(*run) for run in runs)
        models = [scoring.open_model(source, settings, self.maps.keywords(), **keywords) for source in sources]
        if len(places) == 2:
            return [scoring.score_model_on_folders(model, places[0], places[1], settings) for model in models]
        return scoring.score_models(
            models, places[0], settings, split=self.split, target=self.target, true_flow=true_flow
        )


def command(
    *,
    context: typer.Context,
    places: Annotated[
        list[Path],
        typer.Argument(metavar="PRED... TRUTH", help="With --model: DATASET, or PICTURES TRUTH.", show_default=False),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", help="A folder for scores.json, eval_bdry*.txt and the plot, or the plot's file."
        ),
    ] = None,
    plot: Annotated[
        Path | None, options.file_option("--plot", help="Precision-recall curves or confusion: .png, .svg or .pdf.")
    ] = None,
    compare: Annotated[
        list[Path] | None, typer.Option("--compare", help="Also plot the eval_bdry_thr.txt in this folder.")
    ] = None,
    overwrite: options.Overwrite = False,
    scoring: ScoreOptions,
    models: Annotated[
        list[str] | None, typer.Option("--model", "-model", help="Run this model and score it; repeat to compare.")
    ] = None,
    run: RunOptions,
) -> None:
    """Score boundary maps or label maps.

    Each PRED is one method's folder. TRUTH holds BSDS or VSB100 .mat files, drawn boundaries, masks, label maps or
    flow. With --model, the maps are made from a data set's pictures, and `--flow true` takes the set's own flow.

    Maps are 8-bit or 16-bit pictures, or .npy or .mat files from 0 to 1. A .mat file holds one matrix, or BSDS's ucm2.
    --thresholds may be up to 1,000, and --max-dist up to 0.05. Two single files may stand in for the folders.

    Pairing: both folders are searched with their subfolders, and suffix and letter case do not matter. Files pair when
    one's path ends with the other's. Several annotators of `a` are a_1.png and a_2.png, or a.1.png and a.2.png, or the
    files in a folder `a`. The flow names of Middlebury, FlyingChairs and FlyingThings3D find their frames. Of files
    that differ only in suffix, the most exact is used, but a .mat prediction only if there is no other. A prediction
    without truth is left out.

    Void labels are those of --ignore, those from --classes up, CamVid's 11, or else 255. A set that holds only 0 and
    255 has the classes 0 and 1. Labels are grey values or palette indices up to 65,535; colour pictures are refused.

    With --model, one that has class names, several output channels or an ArgMax is scored on labels. Several models get
    the same scenes and truth, which is motion if any of them looks at motion. --weights go in order to all the models,
    or else to the prototxt files. A --flow folder is laid out by scene name. With PICTURES TRUTH, a frame's neighbours
    are the files beside it, and TRUTH may also be LabelMe files or a COCO file.

    Reports: eval_bdry.txt has the threshold, R, P and F at ODS, then R, P and F at OIS, then AP. eval_bdry_thr.txt has
    threshold, R, P and F. eval_bdry_img.txt has each picture's number and its best threshold, R, P and F, in the order
    of eval_bdry_names.txt. confusion.txt has a row for each true class and a column for each predicted one, then one
    for void.
    """
    from caffe_compat.evaluation import evaluate, reports
    from caffe_compat.evaluation.destination import Destination
    from caffe_compat.evaluation.methods import method_names, named_models, require_one_task

    settings = scoring.settings()
    if models:
        runs = named_models(models, run.weights or ())
    else:
        need_a_model = {each.name for each in flat_parameters(RunOptions)}
        for option in context.command.params:
            if option.name in need_a_model and context.params[option.name] not in (option.default, (), []):
                raise CaffeCompatError(f"{option.opts[0]} goes with --model")
        if len(places) < 2:
            raise CaffeCompatError("give the predictions and then the truth, or a data set and --model")
    names = list(runs) if models else method_names(places[:-1])
    destination = Destination(plot, output, compare or (), places)
    refuse_replacing(destination.files(names), overwrite)
    if models:
        scores = run.score(runs.values(), places, settings)
    else:
        scores = [evaluate(place, places[-1], settings) for place in places[:-1]]
    results = dict(zip(names, scores, strict=True))
    require_one_task(results.values())
    if as_json:
        print(reports.as_json(results))
    for number, (header, rows) in enumerate(() if as_json else reports.tables(results)):
        print(end="\n" if number else "")
        print_table(header, rows, right=header[1:])
    destination.write(results)


def _classes(text: str) -> int | list[str]:
    if text.isdecimal():
        return int(text)
    from caffe_compat.inference.segmenter import read_classes

    return list(read_classes(text)[0])
