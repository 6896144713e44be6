"""`caffe-compat test`."""

from typing import Annotated

import typer

from caffe_compat.cli import options
from caffe_compat.cli.training_options import Changes, Data, Gpu, Iterations, device_of
from caffe_compat.terminal import plain


def command(
    model: options.Model,
    weights: options.Weights = None,
    iterations: Iterations = 50,
    data: Data = None,
    changes: Changes = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    device: options.Device = None,
    gpu: Gpu = None,
    precision: options.Precision = "exact",
    stages: options.Stages = None,
    level: options.Level = None,
    dialect: options.Dialect = None,
    plugins: options.Plugins = None,
    partial: options.Partial = False,
    random_weights: options.RandomWeights = False,
) -> None:
    """Score a network on its TEST data layers: the mean of each output, and the loss."""
    import json
    from dataclasses import asdict

    from caffe_compat.backends.out_of_memory import out_of_memory_explained
    from caffe_compat.models import ModelSource
    from caffe_compat.training.alone import open_fed_net
    from caffe_compat.training.checks import require_data
    from caffe_compat.training.testing import score

    source = ModelSource.find(
        model,
        weights,
        dialect,
        level=level,
        stages=stages,
        plugins=plugins,
        partial=partial,
        random_weights=random_weights,
    )
    with out_of_memory_explained("lower batch_size and raise -iterations, or use --precision fast"):
        fed = open_fed_net(source, "test", device_of(device, gpu), data, changes or ())
        require_data(fed)
        scores = score(fed, iterations, precision)
    lines = [f"{plain(name)} = {value:.6g}" for name, value in scores.outputs.items()]
    print(json.dumps(asdict(scores)) if as_json else "\n".join([*lines, f"Loss: {scores.loss:.6g}"]))
