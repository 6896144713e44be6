"""`caffe-compat train`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from caffe_compat.cli import options
from caffe_compat.cli.gflags import PLACES
from caffe_compat.cli.training_options import FeedOptions, place


def command(
    *,
    solver: Annotated[str, typer.Option("--solver", "-solver", help="A solver prototxt, or a built-in recipe's name.")],
    weights: Annotated[
        list[str] | None,
        typer.Option(
            "--weights",
            "-weights",
            help="A file or a built-in model to start from. PREFIX=FILE prefixes its layer names.",
        ),
    ] = None,
    snapshot: Annotated[
        Path | None, typer.Option("--snapshot", "-snapshot", help="A solverstate to go on from.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the latest snapshot, if there is one.")] = False,
    output: Annotated[str | None, typer.Option("--output", "-o", help="Replaces snapshot_prefix.")] = None,
    iterations: Annotated[int | None, typer.Option("--iterations", "-iterations", help="Replaces max_iter.")] = None,
    feed: FeedOptions,
    test_data: Annotated[
        list[str] | None,
        typer.Option("--test-data", metavar=PLACES, help="Where the tests read. A solver without tests gets some."),
    ] = None,
    freeze: Annotated[list[str] | None, typer.Option("--freeze", help="A pattern of layers to leave alone.")] = None,
    widen: Annotated[bool, typer.Option("--widen", help="Let the first convolution gain input channels.")] = False,
    widen_from: Annotated[
        str | None,
        typer.Option("--widen-from", help="As --widen, with the added channels' filters from these weights."),
    ] = None,
    precision: Annotated[
        Literal["exact", "fast"] | None, typer.Option("--precision", help="fast computes in bf16. Default: exact.")
    ] = None,
    workers: Annotated[int | None, typer.Option("--workers", min=0, help="Processes that read data.")] = None,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Also log to PREFIX_tensorboard/.")] = False,
    loading: options.FitOptions,
) -> None:
    """Train a network as a solver prototxt says. The result is PREFIX.caffemodel.

    Snapshots are PREFIX_iter_N.caffemodel and .solverstate. PREFIX.csv has the time, rate, loss and scalar outputs
    every `display` iterations, and each test's scores. PREFIX_loss.png plots the losses.

    --solver NAME is prototxt/NAME/solver.prototxt, and NAME/KIND is KIND_solver.prototxt there. Of several --weights,
    later ones win. --set also takes solver text, such as 'max_seconds: 60 display: 5'; a layer's name may be a pattern,
    and an empty value clears a field. --data also moves the test layers that shared the training layers' source. By
    default there is a worker for every four cores, up to 4, or with a GPU for every core but one, up to 12.

    A relative path in a solver or a data layer is looked for in the working folder, as in Caffe, and then beside the
    file that names it. $NAME and ~ are expanded. snapshot_prefix is always relative to the working folder.

    These stop a run before its first step: a missing or unreadable file; a label of another size than its picture;
    labels saved as 0 and 1 where 0 and 255 are read; no positive label; a class that the loss neither knows nor
    ignores; no loss; nothing that learns; two all-zero layers in a row; and starting weights that share no layer with
    the network or would be overwritten. Of a list, every header and up to 2,000 labels are read for this, and class
    numbers are checked in 16 samples.
    """
    from dataclasses import replace

    from caffe_compat.allocation import keep_between_iterations
    from caffe_compat.cli.training_progress import progress_bar
    from caffe_compat.plugins import load_plugins
    from caffe_compat.schema.state import checked_stages
    from caffe_compat.training.curriculum import stages_of
    from caffe_compat.training.nets import definitions
    from caffe_compat.training.run import train
    from caffe_compat.training.settings import overridden, read_settings

    stages, level = loading.stages or (), loading.level
    load_plugins(loading.plugins or ())
    settings = overridden(
        read_settings(solver, feed.changes or ()),
        stages,
        level,
        freeze or (),
        weights=weights or None,
        snapshot_prefix=output and output.removesuffix(".caffemodel"),
        max_iter=iterations,
        precision=precision,
        workers=workers,
        tensorboard=tensorboard or None,
    )
    settings = replace(settings, dialect=loading.dialect, device=feed.device, partial=loading.partial)
    settings = replace(
        settings,
        data=feed.place,
        test_data=place("--test-data", test_data),
        widen=widen_from or ("" if widen else None),
    )
    if stages or level:
        checked_stages([net.proto for each in stages_of(settings) for net in definitions(each)], stages, level)
    keep_between_iterations()
    train(settings, snapshot, resume, progress_bar)
