"""From files to a network with its weights."""

import logging
from collections.abc import Iterable, Mapping, Sequence

from caffe_compat.converters.fitting import Fit, apply_weights
from caffe_compat.converters.formats import read_weights
from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import PathLike
from caffe_compat.models import ModelSource
from caffe_compat.net import Net
from caffe_compat.schema.definition import read_definition
from caffe_compat.schema.text import read_prototxt

logger = logging.getLogger(__name__)


def load(
    model: PathLike,
    weights: PathLike | None = None,
    phase: str | None = "test",
    dialect: str | None = None,
    *,
    level: int | None = None,
    stages: Iterable[str] = (),
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    partial: bool = False,
) -> Net:
    """A prototxt, or the name of a built-in model, as a torch.nn.Module.

    `weights` must cover the network exactly unless `partial`, which logs what was left out. With none, a built-in model
    gets its own and a prototxt those of its fillers. A `phase` of None is the one in the prototxt's `state`.
    """
    source = ModelSource.find(model, weights, dialect, level=level, stages=stages, partial=partial)
    return build_net(source, phase, input_shapes, needs_weights=False)[0]


def build_net(
    source: ModelSource,
    phase: str | None = "test",
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    needs_weights: bool = True,
) -> tuple[Net, Fit | None]:
    """The network, and how its weights fitted. If it `needs_weights`, it gets random ones only on request."""
    if source.is_onnx:
        raise CaffeCompatError(f"{source.path}: an ONNX file can only be run; this needs the prototxt")
    read_prototxt(source.path)  # swapped arguments are best explained from this side
    path = source.weights_file()
    weights = None if path is None else read_weights(path)
    definition = read_definition(source.path, source.dialect, weights.types.values() if weights else ())
    net = Net(definition, phase, source.level, source.stages, input_shapes, fill=False)
    if weights is None:
        if needs_weights and net.params and not source.random_weights:
            raise CaffeCompatError(f"{source.path}: give its weights with --weights, or ask for --random-weights")
        net.fill(seed=0 if source.random_weights else None)
        return net, None
    fit = apply_weights(net, weights, source.partial)
    net.fill(fit.unset, seed=0)
    if fit.problems:
        logger.warning("%s: %s", weights.origin, fit)
    return net, fit
