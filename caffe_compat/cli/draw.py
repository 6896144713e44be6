"""`caffe-compat draw`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from caffe_compat.cli import options


def command(
    *,
    output: Annotated[Path, options.file_option("--output", "-o", help="A .png, .svg, .pdf or Graphviz .dot file.")],
    model: options.Model = "edges",
    weights: options.Weights = None,
    direction: Annotated[
        Literal["TB", "LR", "BT", "RL"],
        typer.Option(
            "--direction", "--rankdir", case_sensitive=False, help="Top to bottom, left to right, or reversed."
        ),
    ] = "TB",
    shapes: options.Shapes = None,
    phase: options.Phase = "test",
    overwrite: options.Overwrite = False,
    loading: options.NetOptions,
) -> None:
    """Draw a network's graph, with each layer's settings and shape.

    Graphviz is not needed. Layers that work in place share the box of the layer before them. A network that cannot be
    built is drawn without shapes. One too large to read in 60 megapixels needs .svg, .pdf or .dot.
    """
    from caffe_compat.files import refuse_replacing
    from caffe_compat.pycaffe.draw import draw_model

    source = loading.source(model, weights)
    refuse_replacing([output], overwrite)
    draw_model(source, output, phase, direction, shapes or ())
