"""Layers that are fitted in one go, not by gradients, such as a forest."""

import logging
from collections.abc import Iterable
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.training.nets import matching
from caffe_compat.training.progress import with_progress
from caffe_compat.training.solver import Solver

logger = logging.getLogger(__name__)


@runtime_checkable
class Fitted(Protocol):
    def grow(self, batches: Iterable[tuple[Tensor, ...]], seed: int) -> None:
        """Set the layer's blobs. `batches` yields its bottoms, once."""


@torch.no_grad()
def fit_layers(solver: Solver) -> bool:
    """Fit each such layer that is not frozen, in order, and say whether there was one."""
    net, param = solver.net, solver.param
    frozen = matching(param.freeze, {layer.name for layer in net.definition.proto.layer}, "layer to freeze")
    steps = [step for step in net.steps if isinstance(step.layer, Fitted) and step.layer.spec.name not in frozen]
    batches = param.fit_iter or param.max_iter
    if steps and (not batches or solver.team.size > 1):
        raise CaffeCompatError(f"fitting {steps[0].layer.spec.name!r} needs fit_iter or max_iter, and a single process")
    for step in steps:
        assert isinstance(step.layer, Fitted)
        solver.prepare()
        logger.info("Fitting %r to %d batches", step.layer.spec.name, batches)
        runs = (
            net.run(batch, step.bottoms) for batch in with_progress(solver.batches(batches), batches, "Reading batches")
        )
        with net.blaming(step.layer.spec):
            step.layer.grow((tuple(blobs[name] for name in step.bottoms) for blobs in runs), solver.run.seed)
        solver.run.batches += batches
        solver.feed.seek(solver.run.batches)
    return bool(steps)
