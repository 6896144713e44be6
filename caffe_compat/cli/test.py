"""`caffe-compat test`."""

from typing import Annotated

import typer

from caffe_compat.cli import options
from caffe_compat.cli.training_options import FeedOptions, Iterations
from caffe_compat.terminal import plain


def command(
    *,
    model: options.Model,
    weights: options.Weights = None,
    iterations: Iterations = 50,
    feed: FeedOptions,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    precision: options.Precision = "exact",
    loading: options.ModelOptions,
) -> None:
    """Score a network on its TEST data layers: the mean of each output, and the loss.

    As in Caffe, the outputs are the blobs that no layer reads. A list, such as accuracies by class, is given value by
    value.
    """
    import json
    from dataclasses import asdict

    from caffe_compat.backends.out_of_memory import out_of_memory_explained
    from caffe_compat.training.checks import require_data
    from caffe_compat.training.testing import score
    from caffe_compat.training.without_solver import open_fed_net

    source = loading.source(model, weights)
    with out_of_memory_explained("lower batch_size and raise -iterations, or use --precision fast"):
        fed = open_fed_net(source, "test", feed.device, feed.place, feed.changes or ())
        require_data(fed)
        scores = score(fed, iterations, precision)
    lines = [f"{plain(name)} = {value:.6g}" for name, value in scores.outputs.items()]
    print(json.dumps(asdict(scores)) if as_json else "\n".join([*lines, f"Loss: {scores.loss:.6g}"]))
