"""`caffe-compat time`."""

from typing import Annotated

import typer

from caffe_compat.cli import options
from caffe_compat.cli.training_options import FeedOptions, Iterations
from caffe_compat.terminal import print_table


def command(
    *,
    model: options.Model,
    weights: options.Weights = None,
    iterations: Iterations = 50,
    phase: Annotated[str, typer.Option("--phase", "-phase", help="TRAIN or TEST.")] = "TRAIN",
    feed: FeedOptions,
    precision: options.Precision = "exact",
    loading: options.FitOptions,
) -> None:
    """Time each layer's forward and backward pass, as training runs them."""
    from caffe_compat.allocation import keep_between_iterations
    from caffe_compat.backends.out_of_memory import out_of_memory_explained
    from caffe_compat.training.timing import time_layers
    from caffe_compat.training.without_solver import open_fed_net

    keep_between_iterations()
    source = loading.source(model, weights)
    with out_of_memory_explained("lower batch_size, crop, or use --precision fast"):
        fed = open_fed_net(source, phase, feed.device, feed.place, feed.changes or (), needs_weights=False)
        times = time_layers(fed, iterations, precision)
    header = ("layer", "type", "forward ms", "backward ms")
    print_table(
        header, [(row.name, row.type, f"{row.forward:.3f}", f"{row.backward:.3f}") for row in times], header[2:]
    )
    forward, backward = sum(row.forward for row in times), sum(row.backward for row in times)
    print(f"Average Forward pass: {forward:.3f} ms.\nAverage Backward pass: {backward:.3f} ms.")
    print(f"Average Forward-Backward: {forward + backward:.3f} ms.")
