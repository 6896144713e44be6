"""`caffe-compat train`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from caffe_compat.cli import options
from caffe_compat.cli.training_options import FeedOptions


def command(
    *,
    solver: Annotated[str, typer.Option("--solver", "-solver", help="A solver prototxt, or a built-in recipe's name.")],
    weights: Annotated[
        list[str] | None,
        typer.Option("--weights", "-weights", help="Weights to start from. PREFIX=FILE prefixes their layer names."),
    ] = None,
    snapshot: Annotated[
        Path | None, typer.Option("--snapshot", "-snapshot", help="A solverstate to go on from.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the latest snapshot, if there is one.")] = False,
    output: Annotated[str | None, typer.Option("--output", "-o", help="Replaces snapshot_prefix.")] = None,
    iterations: Annotated[int | None, typer.Option("--iterations", "-iterations", help="Replaces max_iter.")] = None,
    feed: FeedOptions,
    test_data: Annotated[str | None, typer.Option("--test-data", help="Where the test data layers read.")] = None,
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
    """Train a network as a solver prototxt says. The result is PREFIX.caffemodel."""
    from dataclasses import replace

    from caffe_compat.cli.training_progress import progress_bar
    from caffe_compat.plugins import load_plugins
    from caffe_compat.schema.state import checked_stages
    from caffe_compat.training.curriculum import stages_of
    from caffe_compat.training.memory import keep_freed_memory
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
        settings, data=feed.data or "", test_data=test_data or "", widen=widen_from or ("" if widen else None)
    )
    if stages or level:
        checked_stages([net.proto for each in stages_of(settings) for net in definitions(each)], stages, level)
    keep_freed_memory()
    train(settings, snapshot, resume, progress_bar)
