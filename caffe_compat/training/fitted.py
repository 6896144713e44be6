"""Layers that are fitted in one go, not by gradients, such as a forest."""

import logging

import torch

from caffe_compat.errors import CaffeCompatError
from caffe_compat.training.nets import frozen_names
from caffe_compat.training.progress import with_progress
from caffe_compat.training.solver import Solver

logger = logging.getLogger(__name__)


@torch.no_grad()
def fit_layers(solver: Solver) -> bool:
    """Fit each such layer that is not frozen, in order, and say whether there was one."""
    net, param = solver.net, solver.param
    frozen = frozen_names(net.definition, param.freeze)
    steps = [step for step in net.steps if step.layer.is_grown and step.layer.spec.name not in frozen]
    batches = param.fit_iter or param.max_iter
    if steps and (not batches or solver.group.size > 1):
        raise CaffeCompatError(f"fitting {steps[0].layer.spec.name!r} needs fit_iter or max_iter, and a single process")
    for step in steps:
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
