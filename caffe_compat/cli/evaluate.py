"""`caffe-compat evaluate`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from caffe_compat.cli import frame_options as frames
from caffe_compat.cli import options
from caffe_compat.errors import CaffeCompatError
from caffe_compat.terminal import print_table

_NEED_A_MODEL = (
    *("weights", "split", "target", "scales", "flow", "flow_weights", "boundaries", "boundary_weights", "device"),
    *("precision", "blob", "channel", "sigmoid", "mean", "input_scale", "channels", "size", "dialect", "stages"),
    *("level", "plugins", "partial", "random_weights"),
)


def command(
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
        Path | None, typer.Option("--plot", help="Precision-recall curves or confusion: .png, .svg or .pdf.")
    ] = None,
    compare: Annotated[
        list[Path] | None, typer.Option("--compare", help="Also plot the eval_bdry_thr.txt in this folder.")
    ] = None,
    task: Annotated[
        Literal["boundaries", "labels"] | None, typer.Option(help="What the maps hold. Default: told from them.")
    ] = None,
    skip_missing: Annotated[bool, typer.Option("--skip-missing", help="Leave out truth with no prediction.")] = False,
    nms: Annotated[bool, typer.Option(help="Boundaries: suppress non-maxima first.")] = True,
    thin: Annotated[bool, typer.Option(help="Boundaries: thin the map at each threshold.")] = True,
    thin_truth: Annotated[bool, typer.Option("--thin-truth", help="Boundaries: thin thick true lines.")] = False,
    thresholds: Annotated[int, typer.Option(help="Boundaries: how many thresholds.")] = 99,
    max_dist: Annotated[float, typer.Option(help="Boundaries: the tolerance, as a share of the diagonal.")] = 0.0075,
    invert: Annotated[bool, typer.Option("--invert", help="Boundaries: the maps are dark on white.")] = False,
    truth_kind: Annotated[
        Literal["lines", "masks"] | None, typer.Option(help="What pictures of truth hold. Default: told from them.")
    ] = None,
    classes: Annotated[
        str | None, typer.Option(help="Labels: their number, or a file with a name a line. Higher labels are void.")
    ] = None,
    band: Annotated[int, typer.Option(help="Labels: the band's pixels on each side of a true boundary.")] = 5,
    ignore: Annotated[list[int] | None, typer.Option(help="A void label of the truth; may be repeated.")] = None,
    models: Annotated[
        list[str] | None, typer.Option("--model", "-model", help="Run this model and score it; repeat to compare.")
    ] = None,
    weights: Annotated[
        list[Path] | None,
        typer.Option("--weights", "-weights", help="One for each --model (- for its own), or several for one model."),
    ] = None,
    split: Annotated[str | None, typer.Option(help="Such as val or clean+final. Default: test, val or all.")] = None,
    target: Annotated[
        Literal["motion", "objects"] | None, typer.Option(help="Which boundaries. Default: those the model is for.")
    ] = None,
    scales: Annotated[
        list[str] | None, typer.Option(help="Average the model over these scales, such as 0.5,1,1.5.")
    ] = None,
    flow: Annotated[str | None, typer.Option(help="As for detect, or `true` for the data set's own flow.")] = None,
    flow_weights: frames.FlowWeights = None,
    boundaries: Annotated[str | None, typer.Option(help="As for segment: the source of a boundary channel.")] = None,
    boundary_weights: Annotated[Path | None, typer.Option(help="The weights of the --boundaries model.")] = None,
    device: options.Device = None,
    precision: options.Precision = "exact",
    blob: frames.Blob = None,
    channel: Annotated[int | None, typer.Option(help="The channel of the blob that holds boundaries.")] = None,
    sigmoid: Annotated[bool, typer.Option("--sigmoid", help="The blob holds logits.")] = False,
    mean: frames.Mean = None,
    input_scale: frames.InputScale = None,
    channels: frames.Channels = None,
    size: frames.Size = None,
    dialect: options.Dialect = None,
    stages: options.Stages = None,
    level: options.Level = None,
    plugins: options.Plugins = None,
    partial: options.Partial = False,
    random_weights: options.RandomWeights = False,
) -> None:
    """Score boundary maps or label maps.

    Each PRED is one method's folder. TRUTH holds BSDS or VSB100 .mat files, drawn boundaries, masks, label maps or
    flow. With --model, the maps are made from a data set's pictures.
    """
    from caffe_compat.evaluation import Protocol, Settings, evaluate, reports
    from caffe_compat.evaluation.destination import Destination
    from caffe_compat.evaluation.methods import method_names, named_models, require_one_task

    class_list = None if classes is None else _classes(classes)
    protocol = Protocol(nms, thin, thresholds, max_dist, thin_truth)
    settings = Settings(task, protocol, truth_kind, invert, class_list, ignore or (), band, skip_missing)
    destination = Destination(plot, output, compare or (), places)
    if not models:
        for option in context.command.params:
            if option.name in _NEED_A_MODEL and context.params[option.name] not in (option.default, (), []):
                raise CaffeCompatError(f"{option.opts[0]} goes with --model")
        if len(places) < 2:
            raise CaffeCompatError("give the predictions and then the truth, or a data set and --model")
        methods = zip(method_names(places[:-1]), places[:-1], strict=True)
        results = {name: evaluate(place, places[-1], settings) for name, place in methods}
    else:
        from caffe_compat.inference import scoring
        from caffe_compat.models import ModelSource

        if len(places) > 2 or (len(places) == 2 and (split or target or flow == "true")):
            raise CaffeCompatError(
                "--model takes a data set, or pictures and truth without --split, --target or true flow"
            )
        opened = {}
        for name, (model, weights_file) in named_models(models, weights or ()).items():
            source = ModelSource.find(
                model,
                weights_file,
                dialect,
                level=level,
                stages=stages,
                plugins=plugins,
                partial=partial,
                random_weights=random_weights,
            )
            opened[name] = scoring.open_model(
                source,
                settings,
                {
                    "scales": frames.numbers("--scales", ",".join(scales) if scales else None),
                    "channel": channel,
                    "sigmoid": sigmoid,
                },
                device=device,
                precision=precision,
                blob=blob,
                preprocessing=frames.preprocessing(mean, input_scale, channels, size),
                flow=None if flow == "true" else flow,
                flow_weights=flow_weights,
                boundaries=boundaries,
                boundary_weights=boundary_weights,
            )
        compared = list(opened.values())
        if len(places) == 2:
            scores = [scoring.score_model_on_folders(each, places[0], places[1], settings) for each in compared]
        else:
            scores = scoring.score_models(
                compared, places[0], settings, split=split, target=target, true_flow=flow == "true"
            )
        results = dict(zip(opened, scores, strict=True))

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
