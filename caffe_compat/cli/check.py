"""`caffe-compat check`."""

from pathlib import Path
from typing import Annotated

import typer

from caffe_compat.cli import options
from caffe_compat.terminal import plain, print_table


def command(
    *,
    model: options.Model = "edges",
    weights: Annotated[
        list[str] | None,
        typer.Option("--weights", "-weights", help="A weight file; or, as for train, several or PREFIX=FILE."),
    ] = None,
    shapes: options.Shapes = None,
    phase: options.Phase = "test",
    loading: options.FitOptions,
) -> None:
    """Show each layer's shape, parameters and operations, the dialect, the preprocessing, and how the weights fit.

    Fails if the network cannot be built, or if the weights do not cover it and --partial is not given.

    It computes and downloads nothing. A multiply-add counts as one operation in convolutions and inner products. Layers
    that only move values count nothing, and others one for each value read. For an ONNX file it shows the inputs, the
    outputs and the free axes.
    """
    from caffe_compat.inference.engine import open_engine
    from caffe_compat.summary import COLUMNS, summarise, summarise_exported
    from caffe_compat.training.start import read_start

    entries = weights or []
    is_one_file = len(entries) == 1 and (Path(entries[0]).is_file() or not {"=", ","} & set(entries[0]))
    source = loading.source(model, Path(entries[0]) if is_one_file else None)
    start = [] if is_one_file else read_start(entries, source.path)
    if source.is_onnx and not (shapes or start) and phase == "test":
        summary = summarise_exported(open_engine(source, device="cpu").signature)
    else:
        summary = summarise(source, phase, shapes or (), start)
    if summary.rows:
        print_table(COLUMNS, summary.rows, right=("parameters", "operations"))
        print()
    for name, fact in summary.facts:
        print(f"{name + ':':16}{plain(fact)}")
    if summary.misfit:
        raise summary.misfit
