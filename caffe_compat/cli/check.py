"""`caffe-compat check`."""

from caffe_compat.cli import options
from caffe_compat.terminal import plain, print_table


def command(
    *,
    model: options.Model = "edges",
    weights: options.Weights = None,
    shapes: options.Shapes = None,
    phase: options.Phase = "test",
    loading: options.FitOptions,
) -> None:
    """Show each layer's shape, parameters and operations, the dialect, the preprocessing, and how the weights fit.

    Fails if the network cannot be built, or if the weights do not cover it and --partial is not given.
    """
    from caffe_compat.inference.engine import open_engine
    from caffe_compat.summary import COLUMNS, summarise, summarise_exported

    source = loading.source(model, weights)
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
