"""`caffe-compat check`."""

from caffe_compat.cli import graph_options as graph
from caffe_compat.cli import options
from caffe_compat.terminal import plain, print_table


def command(
    model: options.Model = "edges",
    weights: options.Weights = None,
    shapes: graph.Shapes = None,
    phase: graph.Phase = "test",
    dialect: options.Dialect = None,
    stages: options.Stages = None,
    level: options.Level = None,
    plugins: options.Plugins = None,
    partial: options.Partial = False,
) -> None:
    """Show each layer's shape, parameters and operations, the dialect, the preprocessing, and how the weights fit.

    Fails if the network cannot be built, or if the weights do not cover it and --partial is not given.
    """
    from caffe_compat.inference.engine import open_engine
    from caffe_compat.models import ModelSource
    from caffe_compat.summary import COLUMNS, summarise, summarise_exported

    source = ModelSource.find(model, weights, dialect, level=level, stages=stages, plugins=plugins, partial=partial)
    if source.is_onnx and not shapes and phase == "test":
        summary = summarise_exported(open_engine(source, device="cpu").signature)
    else:
        summary = summarise(source, phase, shapes or ())
    if summary.rows:
        print_table(COLUMNS, summary.rows, right=("parameters", "operations"))
        print()
    for name, fact in summary.facts:
        print(f"{name + ':':16}{plain(fact)}")
    if summary.misfit:
        raise summary.misfit
