"""`caffe-compat finetune`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from caffe_compat.cli import frame_options as frames
from caffe_compat.cli import options


def command(
    *,
    pictures: Annotated[Path, typer.Argument(metavar="PICTURES", help="A folder of pictures.", show_default=False)],
    labels: Annotated[
        Path,
        typer.Argument(
            metavar="LABELS",
            help="A folder of drawn lines, masks or LabelMe files, or a COCO file.",
            show_default=False,
        ),
    ],
    output: Annotated[Path, options.file_option("--output", "-o", help="The weights to write: mine.caffemodel.")],
    model: Annotated[
        str, typer.Option("--model", "-model", help="A built-in name, or a .prototxt that gives a map.")
    ] = "edges",
    weights: options.Weights = None,
    minutes: Annotated[float | None, typer.Option(help="The time for the whole run. Default: 5.")] = None,
    iterations: Annotated[int | None, typer.Option(help="Stop after this many steps, in place of 5 minutes.")] = None,
    rate: Annotated[
        float | None, typer.Option(help="The share of its size by which a blob may change in a step. Default: 0.002.")
    ] = None,
    resolution: Annotated[
        int | None, typer.Option(metavar="N", help="Learn with the shorter side at N. Default: 480 if it is over 720.")
    ] = None,
    truth_kind: Annotated[
        Literal["lines", "masks"] | None, typer.Option(help="What pictures of labels hold. Default: told from them.")
    ] = None,
    ignore: Annotated[list[int] | None, typer.Option(help="A mask value that means unknown; may be repeated.")] = None,
    skip_missing: Annotated[bool, typer.Option("--skip-missing", help="Leave out files without a partner.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")] = False,
    blob: frames.Blob = None,
    channel: frames.Channel = None,
    sigmoid: frames.Sigmoid = False,
    colours: frames.ColourOptions,
    device: options.Device = None,
    loading: options.FitOptions,
) -> None:
    """Teach a boundary model your own boundaries.

    Some pictures are held out, and the weights that score best on them are kept. The run ends with the score before
    and after, a sheet of examples, and the commands that use the result.
    """
    from caffe_compat.allocation import keep_between_iterations
    from caffe_compat.cli.training_progress import progress_bar
    from caffe_compat.finetuning.run import finetune

    keep_between_iterations()
    result = finetune(
        pictures,
        labels,
        output,
        loading.source(model, weights),
        minutes=minutes,
        iterations=iterations,
        rate=rate,
        resolution=resolution,
        truth_kind=truth_kind,
        ignore=ignore or (),
        skip_missing=skip_missing,
        overwrite=overwrite,
        blob=blob,
        channel=channel,
        sigmoid=sigmoid,
        preprocessing=colours.preprocessing(),
        device=device,
        watch=progress_bar,
    )
    print(result)
