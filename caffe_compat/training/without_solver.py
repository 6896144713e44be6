"""A network with its data but no solver, as `test` and `time` need it."""

import logging
from collections.abc import Sequence

from caffe_compat.converters.weights.fitting import apply_weights
from caffe_compat.data.loader import Feed
from caffe_compat.data.locations import Place
from caffe_compat.errors import CaffeCompatError
from caffe_compat.loading import read_source
from caffe_compat.models import ModelSource
from caffe_compat.schema.messages import pb
from caffe_compat.schema.state import net_state
from caffe_compat.training import nets
from caffe_compat.training.processes import training_device, worker_count
from caffe_compat.training.settings import split_stages

logger = logging.getLogger(__name__)


def open_fed_net(
    source: ModelSource,
    phase: str,
    device: str | None = None,
    data: Place | None = None,
    changes: Sequence[str] = (),
    needs_weights: bool = True,
) -> nets.FedNet:
    """`data` moves the data layers, and each of `changes` is "LAYER.field=value"."""
    definition, weights = read_source(source, download=needs_weights)
    state = net_state(definition.proto, phase, source.level, split_stages(source.stages))
    definition.proto.state.CopyFrom(state)
    nets.apply_changes([definition], changes)
    if data:
        nets.relocate(nets.data_layers(definition), data)
    chosen = training_device(defaults := pb.SolverParameter(), device)
    fed = nets.build(definition, Feed(definition, state, chosen, workers=worker_count(defaults, chosen)))
    if weights is None and needs_weights and fed.net.params and not source.random_weights:
        raise CaffeCompatError(f"{source.path}: give its weights with -weights, or ask for --random-weights")
    fit = None if weights is None else apply_weights(fed.net, weights, source.partial)
    fed.net.fill(fit.unset if fit else None, seed=0)
    if weights is not None and fit and fit.problems:
        logger.warning("%s: %s", weights.origin, fit)
    nets.move(fed.net, chosen)
    return fed
