"""`caffe-compat draw`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from caffe_compat.cli import graph_options as graph
from caffe_compat.cli import options


def command(
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A .png, .svg, .pdf or Graphviz .dot file.", show_default=False)
    ],
    model: options.Model = "edges",
    weights: options.Weights = None,
    direction: Annotated[
        Literal["TB", "LR", "BT", "RL"],
        typer.Option(
            "--direction", "--rankdir", case_sensitive=False, help="Top to bottom, left to right, or reversed."
        ),
    ] = "TB",
    shapes: graph.Shapes = None,
    phase: graph.Phase = "test",
    dialect: options.Dialect = None,
    stages: options.Stages = None,
    level: options.Level = None,
    plugins: options.Plugins = None,
) -> None:
    """Draw a network's graph, with each layer's settings and shape."""
    from caffe_compat.files import refuse_replacing
    from caffe_compat.models import ModelSource
    from caffe_compat.pycaffe.draw import draw_model

    source = ModelSource.find(model, weights, dialect, level=level, stages=stages, plugins=plugins)
    refuse_replacing([output])
    draw_model(source, output, phase, direction, shapes or ())
